"""An external shuffle, whose time and memory are linear in the size of the dataset.

Every batch is permuted and split into chunks. A shuffled batch takes one chunk from each of up to
`_FAN_IN` evenly spaced batches, so that even a file that is sorted by label is shuffled well.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from foldwise.backends.columnar import columns
from foldwise.backends.columnar.batch import Batch, make_row_ids
from foldwise.backends.columnar.table import Table, concatenate
from foldwise.flows.data.dataset import ColumnNames, Dataset
from foldwise.flows.data.manifest import Manifest
from foldwise.flows.runtime.scheduler import Node
from foldwise.flows.runtime.tracker import NodeResult
from foldwise.storage.hashing.keys import combine_keys
from foldwise.storage.sources.source import Partition
from foldwise.storage.store.store import StoreNamespace

_FAN_IN = 32
_ID_NAMES = ("foldwise", "row"), ("foldwise", "fold group")


class ShuffledDataset(Dataset):
    """The rows of `original`, with their row IDs and folds, in as many shuffled batches."""

    symbol = "m"

    def __init__(self, original: Dataset, spills: StoreNamespace) -> None:
        batch_count, roles = len(original.manifest.partitions), original.roles
        self._original, self._spills, self._batch_count = original, spills, batch_count
        self._key = combine_keys("mixed", original.key, original.base_key, original.folds.identity)
        self._names = list(dict.fromkeys([*original.required_features, *roles.auxiliary_columns]))
        size = max(partition.size for partition in original.manifest.partitions)
        manifest = Manifest(self._create_partition(index, size) for index in range(batch_count))
        manifest.has_partition(batch_count)
        super().__init__(original.source, manifest, roles, original._cache, original._results)
        self.folds, self.view = original.folds, original.view
        self.require_features(original.required_features)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_spills": None}

    def iter_nodes(self, memory: int) -> Iterator[Node]:
        """Yield the nodes that scatter each original batch to the store, in `memory` bytes each."""
        for index in range(self._batch_count):
            function = partial(self._store_chunks, index)
            yield Node(f"shuffle INP(d{index})", function, batch=index, memory=memory)

    def is_empty(self, index: int, fold: int | None) -> bool:
        return False

    def scan_batch(self, index: int, names: ColumnNames, keep: bool = True) -> Batch:
        """Return shuffled batch `index`. It is always cached, since gathering it is expensive."""
        names = [name for name in self.features if name in names]
        all_names = dict.fromkeys([*names, *self.roles.auxiliary_columns, *_ID_NAMES])
        table = self.read_table(index, list(all_names))
        row_ids, group_ids = (columns.to_numpy(table[name]) for name in _ID_NAMES)
        batch = replace(self._to_batch(table, index, names), row_ids=row_ids, fold=group_ids)
        return self.view.map_batch(batch)

    def scatter_rows(self, original: Dataset, index: int) -> dict[int, Table]:
        """Split batch `index` of `original` into chunks, keyed by their shuffled batch."""
        batch = original.scan_batch(index, ())
        raw = original.read_table(index, self._names).take(batch.row_ids - make_row_ids(index, 1))
        group_ids = np.zeros(len(batch), np.int8) if batch.fold is None else batch.fold
        raw = Table((*raw.columns, batch.row_ids, group_ids), (*raw.names, *_ID_NAMES), len(batch))
        peers = self._get_peers(index)
        order = np.random.default_rng([0, index]).permutation(len(batch))
        # Each batch has its own rotation, or all longer chunks would go to the same destinations.
        destinations = np.roll(peers, peers.index(index))
        chunks = (raw.take(np.sort(rows)).compact() for rows in np.array_split(order, len(peers)))
        return dict(zip(destinations.tolist(), chunks, strict=True))

    def gather_rows(self, index: int, get_chunk: Callable[[int], Table]) -> Table:
        """Return shuffled batch `index`, where `get_chunk(peer)` is its chunk from batch `peer`."""
        table = concatenate(list(map(get_chunk, self._get_peers(index))))
        return table.take(np.random.default_rng([1, index]).permutation(table.row_count))

    def _get_peers(self, index: int) -> range:
        """Return the indices of the batches that exchange rows with batch `index`."""
        stride = -(-self._batch_count // _FAN_IN)
        return range(index % stride, self._batch_count, stride)

    def _get_chunks_key(self, index: int) -> str:
        return combine_keys(self._key, self.get_schema_key(self._names), index)

    def _store_chunks(self, index: int) -> NodeResult:
        if self._spills.get_parts(key := self._get_chunks_key(index), []) is not None:
            return NodeResult(cached=True)
        chunks = self.scatter_rows(self._original, index)
        parts = {str(peer): chunk for peer, chunk in chunks.items()}
        return NodeResult((self._spills.put_parts(key, parts),))

    def _create_partition(self, index: int, size: int) -> Partition:
        read = partial(self._load_batch, index)
        return Partition(combine_keys(self._key, index), read, size, is_expensive=True)

    def _load_batch(self, index: int, names: ColumnNames) -> Table:
        def load_chunk(peer: int) -> Table:
            parts = self._spills.get_parts(self._get_chunks_key(peer), [str(index)])
            chunk = parts[str(index)] if parts else self.scatter_rows(self._original, peer)[index]
            return chunk.select(names)

        return self.gather_rows(index, load_chunk)
