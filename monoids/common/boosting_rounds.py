"""Cancellation, memory checks and checkpoints after each boosting round."""

import time
from collections.abc import Callable

from foldwise.backends.runtime.cancellation import check_cancelled
from foldwise.monoids.requests import FitRuntime

_MIN_CHECKPOINT_SECONDS = 1.0
_MAX_CHECKPOINT_TIME_FRACTION = 0.05
# Serializing a model makes this many copies, in the library and on the way to the store.
_SERIALIZATION_COPIES = 4


class RoundMonitor:
    """Saves checkpoints at time intervals, which is safe because resuming gives the same model.

    Without a `runtime`, as in a child process, it does nothing.
    """

    def __init__(self, runtime: FitRuntime | None) -> None:
        self.runtime = runtime
        self._bytes_per_round = 0.0
        self._next_checkpoint_time = time.monotonic() + _MIN_CHECKPOINT_SECONDS

    def load_checkpoint(self) -> bytes | None:
        """Return the serialized model that an earlier run saved last, if there is one."""
        checkpoint = self.runtime and self.runtime.checkpoints.load("model")
        return checkpoint if isinstance(checkpoint, bytes) else None

    def finish_round(
        self, round_count: int, serialize: Callable[[], bytes], is_resumable: bool
    ) -> None:
        """`serialize` returns the model of `round_count` rounds; it is saved if `is_resumable`."""
        if not self.runtime:
            return
        check_cancelled()
        self.runtime.check_memory(int(_SERIALIZATION_COPIES * self._bytes_per_round * round_count))
        start = time.monotonic()
        is_due = is_resumable and start >= self._next_checkpoint_time
        # The model's size is measured whenever `round_count` has doubled, at a linear total cost.
        if is_due or not self._bytes_per_round or round_count.bit_count() == 1:
            self._bytes_per_round = len(model := serialize()) / round_count
        if is_due:
            self.runtime.checkpoints.save("model", model)
            interval = (time.monotonic() - start) / _MAX_CHECKPOINT_TIME_FRACTION
            self._next_checkpoint_time = start + max(interval, _MIN_CHECKPOINT_SECONDS)
