"""The training rows of a tree in one block, grouped by their node.

Besides the parts of `Codebook.encode`, a block has "y" and "weights" for each row, and:

- "sample": the indices of the tree's rows, in ascending order. A row may repeat.
- "rows": the same indices, where those of each node are adjacent.
- "spans": for each node ID, the start of the node in "rows" and its length, as two rows.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np

from foldwise.backends.columnar.columns import Array
from foldwise.monoids.blocks import Block, Piece
from foldwise.monoids.trees.codes import take_rows
from foldwise.monoids.trees.config import TreeConfig

# Reading a column is several times slower once a node's rows are this far apart on average.
_MAX_STRIDE = 12


def set_sample(block: Block, y: Array, weights: Array, rows: Array | None = None) -> None:
    """Train the next tree on `rows`, or on all with a weight. `y` and `weights` cover the block."""
    rows = np.flatnonzero(weights != 0) if rows is None else rows
    block["sample"] = block["rows"] = rows.astype(np.int32)
    block["y"], block["weights"] = y.copy(), weights.astype(float)
    block["spans"] = np.array([[0], [len(block["rows"])]])


def expand_spans(starts: Array, lengths: Array) -> Array:
    """Return the concatenated ranges of `lengths` indices from `starts`."""
    indices: Array = (starts - np.cumsum(lengths) + lengths).repeat(lengths)
    indices += np.arange(len(indices))
    return indices


def _to_slices(starts: Array, lengths: Array) -> Iterator[slice]:
    return map(slice, starts.tolist(), (starts + lengths).tolist(), strict=True)


def get_rows(block: Block, node_ids: Array) -> tuple[Array, Array]:
    """Return the rows of each of `node_ids` in turn, and their number for each."""
    rows, (starts, lengths) = block["rows"], block["spans"].take(node_ids, axis=1)
    parts = [rows[span] for span in _to_slices(starts, lengths)]
    return np.concatenate([rows[:0], *parts], dtype=np.intp), lengths


def iter_chunks(block: Block, node_ids: Array, size: int) -> Iterator[tuple[Array, slice, Array]]:
    """Yield `get_rows` in chunks of `size` rows, with the slice of `node_ids` of each chunk."""
    rows, lengths = get_rows(block, node_ids)
    edges = np.append(0, np.cumsum(lengths))
    for start in range(0, len(rows), size):
        first, stop = edges.searchsorted([start + 1, min(start + size, len(rows))])
        counts = np.diff(edges[first - 1 : stop + 1].clip(start, start + size))
        yield rows[start : start + size], slice(first - 1, stop), counts


def gather_cells(
    block: Block, rows: Array, lengths: Array, columns: Array, offsets: Array
) -> Array:
    """Return the codes of `rows` plus `offsets`, with a column per row.

    `rows` are those of nodes with `lengths`, and `columns` and `offsets` have a row for each node.
    """
    indices = (columns.T * len(block["codes"])).repeat(lengths, axis=1)
    indices += rows
    cells: Array = offsets.T.repeat(lengths, axis=1)
    np.add(cells, block["codes"].T.take(indices, mode="wrap"), out=cells, casting="unsafe")
    return cells


def find_left_rows(
    config: TreeConfig, records: Array, block: Block, rows: Array, lengths: Array
) -> Array:
    """Return which of the `rows` of nodes with `lengths` go left, apart from their categories."""
    columns = config.columns.take(records["feature"]).repeat(lengths)
    values = config.codebook.get_values(block, rows, columns)
    is_left: Array = values <= records["threshold"].repeat(lengths)
    is_left |= np.isnan(values) & records["missing_go_to_left"].astype(bool).repeat(lengths)
    return is_left


def split_nodes(block: Block, node_ids: Array, rows: Array, is_left: Array) -> None:
    """Add a left and a right child for each of `node_ids`, whose `rows` are those of `get_rows`."""
    starts, lengths = block["spans"].take(node_ids, axis=1)
    sides = np.flatnonzero(is_left), np.flatnonzero(~is_left)
    left_lengths = np.diff(sides[0].searchsorted(np.cumsum(lengths)), prepend=0)
    children = np.array([[starts, starts + left_lengths], [left_lengths, lengths - left_lengths]])
    grouped = block["rows"].copy()
    for side, indices in enumerate(sides):
        side_rows, start = rows.take(indices), 0
        for span in _to_slices(*children[:, side]):
            grouped[span] = side_rows[start : (start := start + span.stop - span.start)]
    block["rows"] = grouped
    block["spans"] = np.hstack([block["spans"], children.swapaxes(1, 2).reshape(2, -1)])


def copy_rows(block: Block, rows: Array) -> Piece:
    return {name: take_rows(block[name], rows) for name in ("codes", "values", "y", "weights")}


def group_rows(block: Block, labels: Any, node_count: int) -> None:
    """Make all rows of `block` training rows, where row `i` is in the node `labels[i]`."""
    lengths = np.bincount(labels, minlength=node_count)
    block["rows"] = labels.argsort(kind="stable")
    block["spans"] = np.array([np.cumsum(lengths) - lengths, lengths])


def compact_rows(block: Block, node_ids: Array) -> None:
    """Store the rows of each node adjacently, if those of `node_ids` have become scattered."""
    starts, lengths = block["spans"].take(node_ids, axis=1)
    extents = block["rows"].take(starts + lengths - 1) - block["rows"].take(starts)
    if extents.sum() > max(_MAX_STRIDE * lengths.sum(), len(block["rows"]) * 2):
        block.update(copy_rows(block, block["rows"]))
        block["rows"] = np.arange(len(block["rows"]))
