"""The executor side of a stage: configuration, and the capture of warnings and errors."""

import pickle
import traceback
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import sklearn
from pyspark import Broadcast

from foldwise.backends.errors import ClusterError
from foldwise.backends.runtime import allocator
from foldwise.backends.runtime.thread_limits import limit_blas_threads
from foldwise.backends.spark.serialization import SerializedPayload

#: Maps a Spark partition's index and items to new items.
type Stage = Callable[[int, Iterator[Any]], Iterable[Any]]


@dataclass(frozen=True)
class CapturedFailure:
    """An exception as an item. Spark would retry and log a raised one, and return only its text."""

    error: Exception
    trace: str

    @classmethod
    def from_exception(cls, error: Exception) -> CapturedFailure:
        return cls(error, "".join(traceback.format_exception(error)))

    def __reduce__(self) -> tuple[Any, ...]:
        """Handle exceptions whose constructor does not accept their `args`, as pickle assumes."""
        error, trace = self.error, self.trace
        with suppress(Exception):
            if str(pickle.loads(pickle.dumps(error))) == str(error):
                return CapturedFailure, (error, trace)
        state = {"__notes__": error.__notes__} if hasattr(error, "__notes__") else {}
        with suppress(Exception):
            arguments = type(error), str(error), state, trace
            if str(_restore_failure(*arguments).error) == str(error):
                return _restore_failure, arguments
        return _restore_failure, (ClusterError, f"{type(error).__name__}: {error}", state, trace)


@dataclass(frozen=True)
class CapturedWarning:
    """A warning as an item, which the driver issues again."""

    category: type[Warning]
    message: str


def run_stage(
    broadcasts: Sequence[Broadcast[SerializedPayload]], index: int, items: Iterator[Any]
) -> Iterator[Any]:
    """Yield the output of the stage in `broadcasts[0]`, then the captured warnings and error."""
    captured: dict[CapturedFailure | CapturedWarning, None] = {}

    def iter_inputs() -> Iterator[Any]:
        for item in items:
            if isinstance(item, CapturedFailure | CapturedWarning):
                captured[item] = None
            else:
                yield item
            if isinstance(item, CapturedFailure):
                raise item.error

    def record_warning(message: Warning | str, category: type[Warning], *_: Any, **__: Any) -> None:
        captured[CapturedWarning(category, str(message))] = None

    allocator.raise_mmap_threshold()
    try:
        stage, *arguments = (broadcast.value.value for broadcast in broadcasts)
        config, inputs = broadcasts[0].value.sklearn_config, iter_inputs()
        with sklearn.config_context(**config), limit_blas_threads(), warnings.catch_warnings():
            warnings.showwarning = record_warning
            yield from stage(*arguments, index, inputs)
        deque(inputs, 0)
    except Exception as error:
        if not any(isinstance(item, CapturedFailure) for item in captured):
            captured[CapturedFailure.from_exception(error)] = None
        deque(items, 0)  # Spark replaces a worker that leaves some of its input unread
    yield from captured


def route_items(partition_count: int, items: Iterator[Any]) -> Iterator[tuple[int, Any]]:
    """Yield `(partition index, item)` pairs. A failure goes to all partitions, a warning to one."""
    for item in items:
        if isinstance(item, CapturedFailure):
            yield from ((index, item) for index in range(partition_count))
        else:
            yield (0, item) if isinstance(item, CapturedWarning) else item


def _restore_failure(
    error_class: type[Exception], message: str, state: dict[str, Any], trace: str
) -> CapturedFailure:
    error = error_class.__new__(error_class)
    error.args = (message,)
    vars(error).update(state)
    return CapturedFailure(error, trace)
