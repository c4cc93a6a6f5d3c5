"""The bins of each feature, and the blocks of binned rows.

A block has the "targets", "sample_weights" and "bundles" of its training rows. Its parts
"validation" and "scored" are dictionaries of the same for those rows, with plain "bins".
"""

from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from foldwise.backends.columnar.batch import Batch
from foldwise.backends.columnar.columns import Array
from foldwise.monoids.blocks import Block, BlockEncoder, Blocks, Piece, get_row_limit
from foldwise.monoids.compat import sklearn as compat
from foldwise.monoids.requests import FitRuntime
from foldwise.monoids.summaries.counts import ListMonoid
from foldwise.monoids.trees.histogram.bundles import Bundles
from foldwise.monoids.trees.histogram.row_roles import BIN_SAMPLE_ROWS, DrawnRoles, HashedRoles
from foldwise.monoids.trees.inputs import InputFormat, get_row_weights

_COLUMNS_PER_PASS = 16
# A pass has a fixed cost per node and block, so only half of a class's state counts as its size.
_ROW_BYTES, _SCORE_BYTES = 16, 8


@dataclass(frozen=True)
class Binner:
    """All that determines the blocks, which candidates with other parameters can share."""

    input_format: InputFormat
    roles: DrawnRoles | HashedRoles
    #: The input column of each feature. scikit-learn moves the categorical ones to the front.
    columns: Array
    max_bins: int
    row_count: int
    #: Whether the bins are weighted quantiles. A sample that was drawn by weight needs no weights.
    uses_weights: bool
    class_weights: list[Array]

    def find_thresholds(self, runtime: FitRuntime) -> list[Array]:
        """Return `bin_thresholds_`. The sample is read a few columns at a time."""
        row_size = 8 * len(self.columns) * min(BIN_SAMPLE_ROWS / self.row_count, 1) + _ROW_BYTES
        encoder = BlockEncoder(self._encode_sample, self.row_count, get_row_limit(row_size))
        blocks, categories = runtime.create_blocks(encoder), self.input_format.categories.values()
        thresholds = [np.arange((values == values).sum(), dtype=float) for values in categories]
        draws, weights = (_collect_part(blocks, name, slice(None)) for name in ("draws", "weights"))
        for start in range(len(thresholds), len(self.columns), _COLUMNS_PER_PASS):
            sample = _collect_part(
                blocks, "sample", self.columns[start : start + _COLUMNS_PER_PASS]
            )
            thresholds += [
                compat.find_thresholds(
                    column.repeat(draws), self.max_bins, weights if self.uses_weights else None
                )
                for column in sample.T
            ]
        return thresholds

    def create_encoder(self, mapper: Any, score_count: int, is_validation: bool) -> BlockEncoder:
        """Return the encoder for the input, or for separate validation data."""
        encode = partial(self._encode_bins, mapper.bin_thresholds_, is_validation)
        finish = partial(_finish_block, mapper.n_bins_non_missing_, self.max_bins)
        row_limit = get_row_limit(len(self.columns) + _ROW_BYTES + _SCORE_BYTES * score_count)
        return BlockEncoder(encode, self.row_count, row_limit, finish)

    def _encode_sample(self, batch: Batch) -> Piece:
        draws = self.roles.assign(batch)["draws"]
        rows = np.flatnonzero(draws)
        weights = get_row_weights(self.input_format.encode_targets(batch), self.class_weights)
        sample = np.asfortranarray(self.input_format.to_matrix(batch.take(rows), np.float64))
        return {"sample": sample, "draws": draws[rows], "weights": weights[rows]}

    def _encode_bins(self, thresholds: list[Array], is_validation: bool, batch: Batch) -> Piece:
        X = self.input_format.to_matrix(batch, np.float64)
        bins = np.empty(X.shape, np.uint8, order="F")
        X = X[:, self.columns] if self.input_format.categories else X
        compat.map_to_bins(X, thresholds, self.max_bins, 1, bins)
        if is_validation:
            roles = dict.fromkeys(("is_training", "is_scored"), np.zeros(len(batch), bool))
        else:
            roles = self.roles.assign(batch)
            del roles["draws"]
        return {"bins": bins} | roles | self.input_format.encode_targets(batch)


def _collect_part(blocks: Blocks, name: str, selection: Any) -> Array:
    return np.concatenate(blocks.aggregate(partial(_copy_part, name, selection)).items)


def _copy_part(name: str, selection: Any, block: Block) -> ListMonoid:
    return ListMonoid((np.array(block[name][..., selection]),))


def _finish_block(bin_counts: Array, missing_bin: int, block: Block) -> None:
    is_training, is_scored = block.pop("is_training"), block.pop("is_scored")
    parts = {name: block.pop(name) for name in list(block) if name != "index"}
    for name, mask in (("validation", ~is_training), ("scored", is_scored)):
        block[name] = {key: np.ascontiguousarray(values[mask]) for key, values in parts.items()}
    bins = parts.pop("bins").T.compress(is_training, axis=1).T
    block.update({key: values[is_training] for key, values in parts.items()})
    block["has_missing"] = (bins == missing_bin).any(axis=0)
    block["bundles"] = Bundles.from_bins(bins, bin_counts, missing_bin)
