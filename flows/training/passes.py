"""The paper's flow generator: for each batch, chain backward from the open goals and emit nodes."""

import threading
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import Any

from foldwise.backends.columnar.batch import Batch, LazyBatch
from foldwise.flows.data.dataset import Dataset
from foldwise.flows.data.shuffle import ShuffledDataset
from foldwise.flows.planning.tasks import Task, get_fused_name
from foldwise.flows.runtime.scheduler import Node, NodeFunction
from foldwise.flows.runtime.tracker import NodeResult
from foldwise.flows.training.batch_evaluator import BatchEvaluator
from foldwise.flows.training.job import PassExecutor, PassSpec
from foldwise.flows.training.reductions import Reduction, SequentialReduction, TreeReduction
from foldwise.flows.training.step_errors import handle_step_errors
from foldwise.storage.hashing.keys import combine_keys

#: What a node reads: the outputs of tasks, or the cache key of a batch that it scans itself.
type _Inputs = Sequence[Task | str]


class LocalPassExecutor(PassExecutor):
    """Runs the passes of one attempt on the threads of this process."""

    def __init__(self) -> None:
        self._producers: dict[str, Node] = {}
        self._scattered: set[Dataset] = set()

    def run_pass(self, spec: PassSpec) -> None:
        job, dataset = spec.job, spec.reductions[0].dataset
        if isinstance(dataset, ShuffledDataset) and dataset not in self._scattered:
            nodes = dataset.iter_nodes(job.budget.per_worker)
            job.runner.run_pass("shuffle INP", nodes, dataset.symbol)
            self._scattered.add(dataset)
        LocalPass(spec, self._producers).run()


class LocalPass:
    """One pass over a dataset, which feeds all of `spec.reductions`.

    Fused, all tasks on a batch are one node, and only the scanned batch outlives it. Unfused, each
    task is a node, as in the paper, and its output is cached for its readers. `producers` maps the
    cache key of such an output to its node, across passes.
    """

    def __init__(self, spec: PassSpec, producers: dict[str, Node]) -> None:
        self._job, self._models, self._spec = spec.job, spec.models, spec
        self._producers = producers
        self._reductions, self._dataset = spec.reductions, spec.reductions[0].dataset
        self._name = get_fused_name([reduction.task for reduction in self._reductions])
        self._reader_counts: Counter[str] = Counter()
        self._lock = threading.Lock()
        #: The latest node of each sequential reduction.
        self._last_nodes: dict[Reduction, Node] = {}

    def run(self) -> None:
        self._job.runner.run_pass(self._name, self._iter_nodes(), self._dataset.symbol, self._abort)

    def _abort(self) -> None:
        for reduction in self._reductions:
            reduction.fail(InterruptedError())

    def _iter_nodes(self) -> Iterator[Node]:
        for index in self._dataset.manifest:
            if self._job.runner.is_fused:
                yield self._create_fused_node(index)
            else:
                yield from self._create_unfused_nodes(index)

    def _create_fused_node(self, index: int) -> Node:
        tasks = [reduction.get_task(index) for reduction in self._reductions]
        parents = self._models.get_producer_nodes(self._models.build_task_graph(tasks))
        scan_key = self._dataset.get_cache_key(index)
        parents += filter(None, [self._producers.get(scan_key)])
        predecessor = next(iter(self._get_last_nodes(self._reductions)), None)
        # If the previous batch was unfused, it has several sequential nodes, and all must finish.
        parents += set(self._last_nodes.values()) - {predecessor}
        node = self._create_train_node(self._reductions, index, parents, [scan_key])
        node.name, node.predecessor = f"{self._name}({self._dataset.symbol}{index})", predecessor
        self._producers.setdefault(scan_key, node)
        return node

    def _create_unfused_nodes(self, index: int) -> list[Node]:
        groups: defaultdict[Task, list[Reduction]] = defaultdict(list)
        # Tasks that differ only in `request` are one node in the paper.
        for reduction in self._reductions:
            groups[reduction.task._replace(batch=index, request=None)].append(reduction)
        keys = _get_summary_keys(self._reductions, index)
        stored = self._job.store.results.get_many(keys.values())
        nodes: list[Node] = []
        for reductions in groups.values():
            inputs = [
                task
                for reduction in reductions
                if not (reduction.is_idle(index) or reduction.get_batch_key(index) in stored)
                for task in self._models.get_input_tasks(reduction.get_task(index))
            ]
            parents = [self._ensure_producer(task, nodes) for task in inputs]
            parents += self._get_last_nodes(reductions)
            nodes.append(self._create_train_node(reductions, index, parents, inputs))
        if not any(node.buffered_bytes for node in nodes):
            self._dataset.release_partition(index)
        return nodes

    def _get_last_nodes(self, reductions: Iterable[Reduction]) -> list[Node]:
        return list(filter(None, map(self._last_nodes.get, reductions)))

    def _ensure_producer(self, task: Task, nodes: list[Node]) -> Node:
        """Return the node that computes `task`. New nodes are appended to `nodes`, inputs first."""
        key = self._get_output_key(task)
        if key not in self._producers:
            inputs = self._models.get_input_tasks(task)
            parents = [self._ensure_producer(parent, nodes) for parent in inputs]
            parents += self._models.get_producer_nodes([task])
            function = partial(self._cache_output, task)
            self._producers[key] = self._create_node(task, function, parents, inputs)
            nodes.append(self._producers[key])
        return self._producers[key]

    def _create_train_node(
        self, reductions: Sequence[Reduction], index: int, parents: list[Node], inputs: _Inputs
    ) -> Node:
        function = partial(self._train_reductions, reductions, index)
        node = self._create_node(reductions[0].get_task(index), function, parents, inputs)
        for reduction in reductions:
            reduction.nodes.append(node)
            if isinstance(reduction, SequentialReduction):
                self._last_nodes[reduction] = node
        return node

    def _create_node(
        self, task: Task, function: NodeFunction, parents: list[Node], inputs: _Inputs
    ) -> Node:
        index = task.batch or 0
        partition, cache = self._dataset.manifest.partitions[index], self._job.cache
        keys = [item if isinstance(item, str) else self._get_output_key(item) for item in inputs]
        input_tasks = [item for item in inputs if isinstance(item, Task)]
        self._reader_counts.update(map(self._get_output_key, input_tasks))
        is_scan = task.operation == "scan" or len(input_tasks) < len(inputs)
        reads_source = is_scan and self._dataset.get_cache_key(index) not in cache

        def run() -> NodeResult | None:
            cache.trim()  # later passes add no entries, but their steps may need more memory
            result = function()
            if is_scan:
                self._dataset.release_partition(index)
            self._release_outputs(input_tasks)
            return result

        def get_load_size() -> int:
            return partition.size if reads_source else sum(map(cache.get_load_size, keys))

        depth = 2 * task.step.depth + (task.request is None)
        memory, buffered = self._job.budget.per_worker, partition.buffered_bytes * reads_source
        return Node(task.name, run, parents, None, depth, index, get_load_size, memory, buffered)

    def _cache_output(self, task: Task) -> None:
        if task.operation == "scan":
            names = self._dataset.required_features
            self._dataset.scan_batch(task.batch or 0, names, self._spec.keep_batches)
            return
        with handle_step_errors(self._spec.strict):  # its readers will get the same error
            output = self._create_evaluator([task]).get_output(task)
            key = self._get_output_key(task)
            self._job.cache.put(key, {"": output}, spill=isinstance(output, Batch))

    def _train_reductions(self, reductions: Sequence[Reduction], index: int) -> NodeResult:
        results, keys = self._job.store.results, _get_summary_keys(reductions, index)
        stored = results.get_many(keys.values())
        tasks = [
            reduction.get_task(index)
            for reduction in reductions
            if not reduction.is_idle(index) and keys.get(reduction) not in stored
        ]
        evaluator, computed, refs = self._create_evaluator(tasks), {}, []

        def record_result(reduction: Reduction, result: Any) -> None:
            if isinstance(reduction, SequentialReduction):
                refs.append(reduction.commit_batch(index))
                return
            assert isinstance(reduction, TreeReduction)
            if reduction.get_task(index) in evaluator.tasks:
                computed[keys[reduction]] = result
            with self._models.track_step(reduction.task.step, reduction.task.holdout):
                reduction.tree.add(index, stored.get(keys.get(reduction, ""), result))

        evaluator.train_reductions(reductions, index, self._spec.strict, record_result)
        refs += results.put_many(computed)
        self._job.stats.record_reuse(stored.values())
        return NodeResult(tuple(refs), cached=not tasks)

    def _create_evaluator(self, tasks: Sequence[Task]) -> BatchEvaluator:
        keep_batches = self._spec.keep_batches
        return BatchEvaluator(tasks, self._models, self._dataset, keep_batches, self._get_cached)

    def _get_cached(self, task: Task) -> Batch | LazyBatch | None:
        if task.operation == "scan" or (key := self._get_output_key(task)) not in self._producers:
            return None
        parts = self._job.cache.get(key, [""])
        return parts[""] if parts else None

    def _release_outputs(self, tasks: Iterable[Task]) -> None:
        for task in tasks:
            key = self._get_output_key(task)
            with self._lock:
                self._reader_counts[key] -= 1
                has_readers = bool(self._reader_counts[key])
            if not (has_readers or task.step in self._spec.read_later):
                self._job.cache.discard(key)

    def _get_output_key(self, task: Task) -> str:
        dataset, index = self._dataset, task.batch or 0
        if task.operation == "scan":
            return dataset.get_cache_key(index)
        task_key = self._models.get_task_key(task)
        fold_key = dataset.folds.get_key(index, task.fold)
        return combine_keys(task_key, dataset.get_batch_key(index), index, fold_key)


def _get_summary_keys(reductions: Iterable[Reduction], index: int) -> dict[Reduction, str]:
    return {
        reduction: reduction.get_batch_key(index)
        for reduction in reductions
        if isinstance(reduction, TreeReduction) and not reduction.is_idle(index)
    }
