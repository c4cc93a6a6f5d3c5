"""Masks a batch's weights or extra columns for a step or metric that must not use them."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

from foldwise.backends.columnar.batch import Batch
from foldwise.monoids import requests
from foldwise.monoids.requests import (
    AggregateRequest,
    EpochRequest,
    FitGenerator,
    NestedFitRequest,
    Request,
)

type BatchField = Literal["weights", "extras"]
type _Fields = tuple[BatchField, ...]


def mask_batch(batch: Batch, fields: _Fields) -> Batch:
    """Return the batch with these `fields` set to None."""
    changes: dict[str, Any] = dict.fromkeys(fields)
    return replace(batch, **changes)


def mask_requests[T](generator: FitGenerator[T], fields: _Fields) -> FitGenerator[T]:
    """Run `generator` on batches whose `fields` are None. Its requests get distinct cache keys."""
    if not fields:
        return (yield from generator)
    for yielded in (driver := requests.GeneratorDriver(generator)):
        driver.response = yield requests.map_requests(partial(_mask_request, fields), yielded)
    return driver.result


def _mask_request(fields: _Fields, request: Request) -> Request:
    if isinstance(request, NestedFitRequest):  # each part is masked as a step of its own
        return request
    if isinstance(request, AggregateRequest):
        return replace(request, lift=partial(_call_masked, request.lift, fields, 0))
    if isinstance(request, EpochRequest):
        return replace(request, update=partial(_call_masked, request.update, fields, 1))
    return replace(request, function=partial(_call_masked, request.function, fields, 0))


def _call_masked(
    function: Callable[..., Any], fields: _Fields, index: int, /, *arguments: Any, **options: Any
) -> Any:
    """Call `function` with `arguments[index]`, a batch or an iterable of batches, masked."""
    data = arguments[index]
    masked = mask_batch(data, fields) if isinstance(data, Batch) else _MaskedBatches(data, fields)
    return function(*arguments[:index], masked, *arguments[index + 1 :], **options)


@dataclass(frozen=True)
class _MaskedBatches:
    """Unlike a generator, this can be iterated as often as `batches` can."""

    batches: Iterable[Batch]
    fields: _Fields

    def __iter__(self) -> Iterator[Batch]:
        return (mask_batch(batch, self.fields) for batch in self.batches)
