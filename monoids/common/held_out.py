"""Separation of a boosted model's validation rows from its training rows."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from foldwise.backends.columnar.batch import Batch, stack
from foldwise.backends.columnar.columns import Array
from foldwise.backends.columnar.lookup import UNKNOWN
from foldwise.backends.errors import DataError
from foldwise.monoids.common.targets import encode_labels
from foldwise.monoids.requests import AggregateRequest, FitGenerator, FitRuntime
from foldwise.monoids.summaries.counts import Sum, ValueCounts, count_labels
from foldwise.monoids.validation import Validation


@dataclass(frozen=True)
class RowSplit:
    """The training rows and the validation rows of one fit, and their counts."""

    validation: Validation | None
    training_count: int
    validation_count: int = 0
    #: The distinct target values of the training rows, if the operator requested them.
    labels: ValueCounts | None = None
    #: The sorted labels of a classifier.
    classes: Array | None = None
    #: The classes that are never held out, because `validation` would select all of their rows.
    retained_classes: Array | None = None

    def get_mask(self, batch: Batch) -> Array:
        """Return which rows of a training batch are held out."""
        assert self.validation
        mask = self.validation.get_mask(batch)
        if self.retained_classes is not None:
            mask &= encode_labels(batch, self.retained_classes) == UNKNOWN
        return mask

    def select_training(self, batches: Iterable[Batch]) -> Iterable[Batch]:
        if not (self.validation and self.validation.fraction):
            return batches
        return _SelectedRows(batches, lambda batch: ~self.get_mask(batch))

    def select_validation(self, batches: Iterable[Batch], runtime: FitRuntime) -> Iterable[Batch]:
        if self.validation and self.validation.fraction:
            return _SelectedRows(batches, self.get_mask)
        return _SelectedRows(runtime.validation_batches, self._check_labels)

    def collect_rows(
        self, batches: Iterable[Batch], runtime: FitRuntime
    ) -> tuple[Batch, Batch | None]:
        """Return all training rows, and all validation rows if there are any."""
        batches = list(batches)
        held_out = list(self.select_validation(batches, runtime))
        return stack(list(self.select_training(batches))), stack(held_out) if held_out else None

    def _check_labels(self, batch: Batch) -> Array:
        """Select all rows, or raise DataError if one has a label that is not in `classes`."""
        if self.classes is not None and batch.target.shape[1] == 1:
            rows = np.flatnonzero(encode_labels(batch, self.classes) == UNKNOWN)
            for label in batch.labels.get_dictionary()[batch.labels.codes[rows[:1]]].tolist():
                raise DataError(
                    f"validation= has the label {label!r}, which no training row has. Remove those "
                    "rows, or pass a fraction."
                )
        return np.ones(len(batch), bool)


@dataclass(frozen=True)
class _SelectedRows:
    """Unlike a generator, this can be iterated as often as `batches` can."""

    batches: Iterable[Batch]
    get_mask: Callable[[Batch], Array]

    def __iter__(self) -> Iterator[Batch]:
        for batch in self.batches:
            if (mask := self.get_mask(batch)).any():
                yield batch if mask.all() else batch.take(np.flatnonzero(mask))


def request_split(split: RowSplit) -> FitGenerator[RowSplit]:
    """Return `split`, which counts all rows as training rows, with its validation rows counted."""
    if not (validation := split.validation):
        return split
    if not validation.fraction:
        return replace(split, validation_count=validation.row_count)
    row_count = split.training_count
    count, *labels = yield _make_count_request(split)
    if count.value and split.classes is not None:
        absent = np.setdiff1d(split.classes, labels[0].to_sorted()[0])
        if len(absent):
            split = replace(split, retained_classes=absent)
            count, *labels = yield _make_count_request(split)
    if not 0 < count.value < row_count:
        unit = "rows" if validation.groups is None else f"groups of {validation.groups!r}"
        raise DataError(
            f"validation={validation.fraction} holds out {row_count - count.value:,} of the "
            f"{row_count:,} rows. Use more {unit} or another fraction, or pass data."
        )
    return replace(
        split,
        training_count=count.value,
        validation_count=row_count - count.value,
        labels=labels[0] if labels else None,
    )


def _make_count_request(split: RowSplit) -> AggregateRequest:
    # Without the totals, the key of a batch's summary does not depend on the other batches.
    selection = RowSplit(split.validation, 0, retained_classes=split.retained_classes)
    options = {"split": selection, "has_labels": split.labels is not None}
    return AggregateRequest(_count_training_rows, options, "source", positional=True)


def _count_training_rows(
    batch: Batch, split: RowSplit, has_labels: bool
) -> tuple[Sum | ValueCounts, ...]:
    batch = batch.take(np.flatnonzero(~split.get_mask(batch)))
    return (Sum(len(batch)), count_labels(batch)) if has_labels else (Sum(len(batch)),)
