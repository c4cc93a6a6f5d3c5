"""The rows that are held out for early stopping, that determine the bins, and that a scorer sees.

scikit-learn draws them from permutations of all rows. Those are reproduced in a few bytes per row
if that fits the budget. Otherwise hashes of the row IDs give the same distribution.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from sklearn.base import is_classifier

from foldwise.backends.columnar.batch import PARTITION_SHIFT, Batch
from foldwise.backends.columnar.columns import Array
from foldwise.monoids.blocks import Piece
from foldwise.monoids.compat import sklearn as compat
from foldwise.monoids.summaries.counts import ListMonoid, Sum
from foldwise.monoids.trees.inputs import InputFormat, get_row_weights
from foldwise.monoids.validation import Validation, hash_row_ids

#: scikit-learn's sample sizes, for the bins and for a scorer's training score.
BIN_SAMPLE_ROWS, SCORED_ROWS = 200_000, 10_000
#: The bytes per row of `draw_roles`, and more if rows have weights or a scorer is used.
ROW_BYTES, EXTRA_ROW_BYTES = 8, 48
_OFFSET_MASK = (1 << PARTITION_SHIFT) - 1


@dataclass(frozen=True)
class DrawnRoles:
    """Roles by row ID. Without `sample_ids`, each training row is in the bin sample once."""

    #: For each partition, one bit per row that is set for training rows.
    training_bits: dict[int, Array]
    sample_ids: Array | None
    scored_ids: Array

    def assign(self, batch: Batch) -> Piece:
        """Return each row's "is_training", "is_scored", and number of "draws" for the bins."""
        row_ids = batch.row_ids
        bits = self.training_bits[int(row_ids[0]) >> PARTITION_SHIFT]
        is_training = np.unpackbits(bits).take(row_ids & _OFFSET_MASK).astype(bool)
        draws = is_training if self.sample_ids is None else _count_ids(self.sample_ids, row_ids)
        is_scored = _count_ids(self.scored_ids, row_ids) > 0
        return {"is_training": is_training, "is_scored": is_scored, "draws": draws.astype(np.int32)}


def _count_ids(sorted_ids: Array, row_ids: Array) -> Array:
    first, stop = row_ids.min(), row_ids.max() + 1
    offsets = sorted_ids[slice(*sorted_ids.searchsorted([first, stop]))] - first
    counts: Array = np.bincount(offsets, minlength=stop - first).take(row_ids - first)
    return counts


@dataclass(frozen=True)
class HashedRoles:
    """The rates are the expected draws per unit of weight, and the chance that a row is scored."""

    validation: Validation
    input_format: InputFormat
    class_weights: list[Array]
    sample_rate: float
    scored_rate: float

    def assign(self, batch: Batch) -> Piece:
        is_training = ~self.validation.get_mask(batch)
        weights = get_row_weights(self.input_format.encode_targets(batch), self.class_weights)
        draws = (self.sample_rate * weights + hash_row_ids(batch.row_ids, 1)) * is_training
        is_scored = (hash_row_ids(batch.row_ids, 2) < self.scored_rate) & is_training
        return {"is_training": is_training, "is_scored": is_scored, "draws": draws.astype(np.int32)}


def count_training_rows(batch: Batch, input_format: InputFormat, validation: Validation) -> Sum:
    """Return the count and the weight of each class's rows that `validation` does not hold out."""
    piece, is_training = input_format.encode_targets(batch), ~validation.get_mask(batch)
    labels, class_count = _get_labels(piece, input_format), sum(map(len, input_format.classes))
    terms = is_training, is_training * get_row_weights(piece, [])
    return Sum(np.array([np.bincount(labels, values, class_count) for values in terms]))


def list_training_rows(
    batch: Batch, input_format: InputFormat, validation: Validation
) -> ListMonoid:
    """Return the partition, a bit per row, and the labels and weights of the rows not held out."""
    piece, is_training = input_format.encode_targets(batch), ~validation.get_mask(batch)
    offsets = batch.row_ids & _OFFSET_MASK
    bits = np.zeros(offsets.max() + 1, bool)
    bits[offsets] = is_training
    weights = piece["sample_weights"][is_training] if input_format.is_weighted else None
    labels, partition = _get_labels(piece, input_format), int(batch.row_ids[0]) >> PARTITION_SHIFT
    return ListMonoid(((partition, np.packbits(bits), labels[is_training], weights),))


def _get_labels(piece: Piece, input_format: InputFormat) -> Array:
    targets: Array = piece["targets"][:, 0]
    return targets if input_format.classes else np.zeros(len(targets), np.uint8)


def draw_roles(
    model: Any, parts: Sequence[Any], class_weights: list[Array], test_size: float | None
) -> DrawnRoles:
    """Draw what `model.fit` would from the rows of `list_training_rows`, holding out `test_size`."""
    labels, seed = np.concatenate([part[2] for part in parts]), model._random_seed
    is_training = np.ones(len(labels), bool)
    if test_size is None:
        order = np.arange(len(labels), dtype=np.min_scalar_type(len(labels)))
    else:
        order = _split_rows(labels, test_size, is_classifier(model), seed, is_training)
    sample, scored = None, order[:0]
    if len(order) > BIN_SAMPLE_ROWS:
        weights = (
            None if parts[0][3] is None else np.concatenate([part[3] for part in parts])[order]
        )
        for table in class_weights:
            weights = table[labels[order]] * (1 if weights is None else weights)
        chances = None if weights is None else weights / weights.sum()
        sample = order[np.random.RandomState(seed).choice(len(order), BIN_SAMPLE_ROWS, p=chances)]
    if model.do_early_stopping_ and model.scoring != "loss":
        scored = model._get_small_trainset(order[:, None], labels[order], None, seed)[0][:, 0]
    del order
    return _locate_rows(
        parts, is_training, None if sample is None else np.sort(sample), np.sort(scored)
    )


def _split_rows(
    labels: Array, test_size: float, is_stratified: bool, seed: int, is_training: Array
) -> Array:
    """Return the training rows of `train_test_split` in its order, and clear the others' flags."""
    train_count, test_count = compat.count_split_rows(len(labels), test_size, None)
    rng, dtype = np.random.RandomState(seed), np.min_scalar_type(len(labels))
    if not is_stratified:
        rng.shuffle(order := np.arange(len(labels), dtype=dtype))
        is_training[order[:test_count]] = False
        return order[test_count:]
    chunks = [
        slice(start, start + BIN_SAMPLE_ROWS) for start in range(0, len(labels), BIN_SAMPLE_ROWS)
    ]
    counts = np.sum(
        [np.bincount(labels[chunk], minlength=int(labels.max()) + 1) for chunk in chunks], 0
    )
    if counts.min() < 2 or min(train_count, test_count) < len(counts):
        raise ValueError(
            f"Early stopping cannot stratify validation_fraction={test_size} over {len(counts)} "
            f"classes, the least populated of which has {counts.min()} of {len(labels):,} rows. Pass "
            "validation=, or set early_stopping=False."
        )
    train_counts = compat.approximate_mode(counts, train_count, rng)
    compat.approximate_mode(counts - train_counts, test_count, rng)  # it may advance `rng`
    order, start = np.empty(len(labels), dtype), 0
    for label, kept_count in enumerate(train_counts):
        stop = start
        for chunk in chunks:
            rows = np.flatnonzero(labels[chunk] == label) + chunk.start
            order[stop : (stop := stop + len(rows))] = rows
        rng.shuffle(order[start:stop])
        start += kept_count  # the next class overwrites the rows that are held out
        is_training[order[start:stop]] = False
    rng.shuffle(order[:train_count])
    return order[:train_count]


def _locate_rows(
    parts: Sequence[Any], is_training: Array, sample: Array | None, scored: Array
) -> DrawnRoles:
    """Translate positions among the rows of `parts` to row IDs."""
    sample_ids: list[Array] = []
    scored_ids: list[Array] = []
    training_bits, start = {}, 0
    for partition, packed_bits, labels, _ in parts:
        offsets, stop = np.flatnonzero(bits := np.unpackbits(packed_bits)), start + len(labels)
        bits[offsets] = is_training[start:stop]
        training_bits[partition] = np.packbits(bits)
        for positions, row_ids in ((sample, sample_ids), (scored, scored_ids)):
            if positions is not None:
                selected = positions[slice(*positions.searchsorted([start, stop]))].astype(np.intp)
                row_ids.append(offsets[selected - start] + (partition << PARTITION_SHIFT))
        start = stop
    all_sample_ids = np.concatenate(sample_ids) if sample_ids else None
    return DrawnRoles(training_bits, all_sample_ids, np.concatenate(scored_ids))
