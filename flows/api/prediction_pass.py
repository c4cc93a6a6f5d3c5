"""One pass that applies a fitted model, and returns or writes its output in order."""

import threading
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from functools import partial
from itertools import islice
from os import PathLike
from typing import Any

import numpy as np

from foldwise.backends.columnar import features
from foldwise.backends.columnar.batch import MAX_MATERIALIZED_ELEMENTS, Batch
from foldwise.backends.columnar.features import Features
from foldwise.backends.columnar.output_buffer import OutputBuffer, gather_outputs
from foldwise.backends.columnar.table import Table
from foldwise.backends.errors import BudgetError, FoldwiseError, MemoryLimitError
from foldwise.backends.runtime.sizes import format_size
from foldwise.flows.planning.tasks import Task
from foldwise.flows.runtime.memory_guard import check_memory
from foldwise.flows.runtime.scheduler import Node
from foldwise.flows.runtime.tracker import NodeResult
from foldwise.flows.training.batch_evaluator import evaluate_task
from foldwise.flows.training.trainer import Trainer
from foldwise.storage.hashing.keys import combine_keys
from foldwise.storage.output.writers import open_writer
from foldwise.storage.sources.frames import FrameSource
lazy from foldwise.flows.spark.outputs import apply_on_executors

_OUTPUT_PREFIXES = {
    "predict": "prediction",
    "predict_proba": "probability",
    "predict_log_proba": "log_probability",
}
# What a writer may allocate for each column of a table, however few rows it has.
_WRITER_BYTES_PER_COLUMN = 8_000


class PredictionPass:
    """One pass of `task`, which gives the output of the `method` of `model`.

    Outputs are cached, so a resumed job can reuse them.
    """

    def __init__(self, trainer: Trainer, task: Task, model: Any, method: str) -> None:
        self.trainer, self._job, self._task = trainer, trainer.job, task
        self._model, self._method = model, method
        self._chunk_counts: dict[int, int] = {}
        self._output_size = 0
        self._lock = threading.Lock()
        #: Row offset of each batch in `_buffer`. Empty once an output cannot be written there.
        self._offsets: Sequence[int] = ()
        self._buffer: OutputBuffer | None = None

    def run(self, output: str | PathLike[str] | None) -> Any:
        """Write the `keep` columns and the outputs to `output`, or return the outputs if it is None."""
        if self._job.options.backend == "spark":
            to_tables = partial(iter_output_tables, self._model, self._method)
            return apply_on_executors(self.trainer, self._task, to_tables, output)
        if output is None:
            return self._collect()
        with open_writer(output) as append:
            self._run_pass(self._iter_write_nodes(append))
        return None

    def _collect(self) -> Any:
        """Return what the model's method would return for all rows."""
        if isinstance(self._job.source, FrameSource):
            self._offsets = self._job.source.get_partition_offsets()
        self._run_pass(map(self._create_node, self._job.manifest))
        self._check_output_size(self._output_size)
        is_response = self._method != "transform"
        if self._offsets and self._buffer:
            return self._buffer.to_native(is_response)
        self._buffer = None
        self._job.cache.trim(self._job.budget.step_limit - 2 * self._output_size)
        chunks = (chunk for index in self._job.manifest for chunk in self._iter_chunks(index))
        return gather_outputs([chunk.X for chunk in chunks], is_response)

    def _iter_write_nodes(self, append: Callable[[Table], int]) -> Iterator[Node]:
        """Yield each batch's node, and one that writes it in order while later batches are computed."""
        previous: list[Node] = []
        for index in self._job.manifest:
            yield (node := self._create_node(index))
            name, function = f"write(d{index})", partial(self._write_batch, append, index)
            previous = [Node(name, function, [node, *previous], batch=index, memory=node.memory)]
            yield from previous

    def _run_pass(self, nodes: Iterable[Node]) -> None:
        title = f"{self._method} {self._task.step.label}"
        self._job.runner.run_pass(title, nodes, self.trainer.dataset.symbol)

    def _create_node(self, index: int) -> Node:
        name, function = self._task._replace(batch=index).name, partial(self._predict_batch, index)
        memory, partition = self._job.budget.per_worker, self._job.manifest.partitions[index]
        size = partition.buffered_bytes
        return Node(name, function, batch=index, memory=memory, buffered_bytes=size)

    def _get_chunk_key(self, index: int, chunk_index: int | None = None) -> str:
        # Include the index, because a randomized model gives equal batches different outputs.
        batch = self.trainer.dataset.get_batch_key(index)
        return combine_keys(self.trainer.models.get_task_key(self._task), batch, index, chunk_index)

    def _predict_batch(self, index: int) -> NodeResult:
        job, dataset = self._job, self.trainer.dataset
        is_expensive = job.manifest.partitions[index].is_expensive
        is_durable = is_expensive and job.manifest.estimate_count(job.source) != 1
        sizes = job.spills.get(self._get_chunk_key(index)) if is_durable else None
        if not (is_cached := sizes is not None):
            sizes, row_offset = [], 0
            for chunk in self._compute_chunks(index):
                if not self._write_to_buffer(index, row_offset, chunk.X):
                    key = self._get_chunk_key(index, len(sizes))
                    job.cache.put(key, {"": chunk}, spill=True, write_through=is_durable)
                sizes.append(_estimate_output_size(chunk.X))
                row_offset += len(chunk)
        must_store = is_durable and not is_cached
        refs = (job.spills.put(self._get_chunk_key(index), sizes),) if must_store else ()
        dataset.release_partition(index)
        with self._lock:
            self._chunk_counts[index] = len(sizes)
            self._output_size += sum(sizes)
        return NodeResult(refs, is_cached)

    def _write_batch(self, append: Callable[[Table], int], index: int) -> NodeResult:
        for chunk_index, chunk in enumerate(self._iter_chunks(index)):
            self._job.cache.unload(self._get_chunk_key(index, chunk_index))
            for table in iter_output_tables(self._model, self._method, chunk):
                self._check_writer_memory(len(table.columns))
                self._job.stats.record_escaped_cells(append(table))
        return NodeResult()

    def _check_writer_memory(self, column_count: int) -> None:
        """Raise BudgetError before a write. Parquet keeps metadata per column and row group."""
        budget = self._job.budget
        try:
            check_memory(budget, self._job.cache, _WRITER_BYTES_PER_COLUMN * column_count)
        except MemoryLimitError:
            raise BudgetError(
                f"Writing {column_count:,} columns to output= takes more than "
                f"memory={format_size(budget.total)}. Raise memory=, or omit output= to get a "
                "sparse result as a sparse matrix."
            ) from None

    def _write_to_buffer(self, index: int, row_offset: int, output: Features) -> bool:
        """Write `output` to the buffer if possible. After a False, buffered chunks are recomputed."""
        with self._lock:
            if (offsets := self._offsets) and not (self._buffer or features.is_sparse(output)):
                row_count = self._job.source.estimate_rows() or 0
                self._check_output_size(8 * row_count * output.shape[1])
                self._buffer = OutputBuffer(output, row_count)
            if not (offsets and self._buffer and self._buffer.accepts(output)):
                self._offsets = ()
                return False
        self._buffer.write(offsets[index] + row_offset, output)
        return True

    def _check_output_size(self, size: int) -> None:
        if 2 * size > self._job.budget.step_limit:
            reason = f"The result takes {format_size(size)}, too much for the memory budget"
            raise BudgetError(f"{reason}; write it to a file with output=.")

    def _compute_chunks(self, index: int) -> Iterator[Batch]:
        return evaluate_task(self._task._replace(batch=index), self.trainer.models).iter_slices()

    def _iter_chunks(self, index: int) -> Iterator[Batch]:
        for chunk_index in range(self._chunk_counts[index]):
            key = self._get_chunk_key(index, chunk_index)
            if parts := self._job.cache.get(key, [""], search_store=True):
                yield parts[""]
            else:
                yield next(islice(self._compute_chunks(index), chunk_index, None))


def iter_output_tables(model: Any, method: str, batch: Batch) -> Iterator[Table]:
    """Yield tables of the `keep` columns and named outputs of `batch`. Also runs on Spark executors."""
    width = max(batch.X.shape[1], 1)  # sparse rows are written densely
    chunk_rows = max(MAX_MATERIALIZED_ELEMENTS // 2 // width, 1)
    for start in range(0, max(len(batch), 1), chunk_rows):
        chunk = batch.take(slice(start, start + chunk_rows))
        output, extras = features.to_table(chunk.X), chunk.extras or Table((), (), 0)
        output_names = _get_output_names(model, method, output)
        for name in set(output_names).intersection(extras.names):
            raise FoldwiseError(f"The output already has a column {name!r}; remove it from keep=.")
        names = (*extras.names, *output_names)
        yield Table((*extras.columns, *output.columns), names, len(chunk))


def _get_output_names(model: Any, method: str, output: Table) -> Sequence[Hashable]:
    width, classes = len(output.columns), getattr(model, "classes_", ())
    if method == "transform":
        if output.form == "frame":
            return output.names
        try:
            return list(model.get_feature_names_out().tolist())
        except AttributeError, ValueError:
            return [f"x{position}" for position in range(width)]
    prefix = _OUTPUT_PREFIXES.get(method, "score")
    is_per_class = method != "predict" and len(classes) == width
    if width == 1:
        return [prefix]
    return [f"{prefix}_{label}" for label in (classes if is_per_class else range(width))]


def _estimate_output_size(output: Features) -> int:
    if features.is_sparse(output):
        return features.count_bytes(output)
    return 8 * int(np.prod(output.shape))
