"""Submission of a job's nodes to the scheduler, with task fusion and progress reports."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice, tee

from foldwise.flows.runtime.budget import MemoryBudget
from foldwise.flows.runtime.cache import BatchCache
from foldwise.flows.runtime.memory_guard import check_memory, reserve_memory
from foldwise.flows.runtime.options import Options
from foldwise.flows.runtime.scheduler import PRIORITIES, Callback, Node, Scheduler
from foldwise.flows.runtime.stats import JobStats
from foldwise.flows.runtime.tracker import NodeResult, Tracker

#: Takes the completed and the total amount of work.
type ProgressReporter = Callable[[float, float | None], None]
type _RemotePass = Callable[[ProgressReporter], NodeResult | None]
# Up to this many nodes, `fuse="auto"` leaves the paper's graph unfused.
_MAX_UNFUSED_NODES = 200
# After this many Prefect tasks, the rest of each pass is one task, so that the UI can draw the run.
_MAX_TRACKED_TASKS = 500


@dataclass(eq=False)
class NodeRunner:
    """Runs the nodes of one job, counts them in `stats` and reports them to `tracker`."""

    options: Options
    tracker: Tracker
    budget: MemoryBudget
    cache: BatchCache
    stats: JobStats
    estimate_batch_count: Callable[[], int | None]
    requires_fusion: bool

    def __post_init__(self) -> None:
        budget, cache, fuse = self.budget, self.cache, self.options.fuse
        self.requires_fusion |= fuse is True or (fuse == "auto" and not self.tracker.is_recording)
        self._scheduler = Scheduler(
            budget.worker_count,
            budget.usable,
            PRIORITIES[self.options.priority],
            lambda: budget.measure_excess(cache.resident_bytes) > 0,
            # `per_worker` is a high estimate, so half of it is the minimum that a node needs.
            lambda node: check_memory(budget, cache, min(node.memory, budget.per_worker) // 2),
        )

    @property
    def is_fused(self) -> bool:
        """Whether all tasks on one batch run as one node."""
        return self.requires_fusion or self._is_graph_large(0)

    def plan_fusion(self, tasks_per_batch: int, pass_count: int) -> None:
        """Fuse from now on if `fuse="auto"` and the unfused graph would become too large."""
        task_count = tasks_per_batch * pass_count * (self.estimate_batch_count() or 1)
        self.requires_fusion |= self._is_graph_large(task_count)

    def run_nodes(self, nodes: Sequence[Node]) -> None:
        """Run `nodes` outside a pass, after reserving memory for the largest ones."""
        size = sum(sorted(node.memory for node in nodes)[-self.budget.worker_count :])
        self.stats.node_count += len(nodes)
        with reserve_memory(self.budget, self.cache, size) if size else nullcontext():
            self._scheduler.run_nodes(nodes, self.tracker, len(nodes))

    def run_pass(
        self, title: str, nodes: Iterable[Node], symbol: str, abort: Callback = lambda: None
    ) -> None:
        """Run the `nodes` of one pass over the dataset that task names call `symbol`."""
        report_progress = self._start_pass(title)
        pending = self._count_nodes(nodes, report_progress)
        look_ahead = 2 * self.budget.worker_count if self.is_fused else _MAX_UNFUSED_NODES
        run = partial(self._scheduler.run_nodes, look_ahead=look_ahead, abort=abort)
        if not self.tracker.is_recording or self.options.fuse is False:
            run(pending, self.tracker)
        else:
            run(islice(pending, max(_MAX_TRACKED_TASKS - self.stats.node_count, 0)), self.tracker)
            if first := next(pending, None):
                self._run_as_one_task(f"{title}({symbol}{first.batch}..)", first, pending, run)
        batch_count = self.estimate_batch_count() or 0
        report_progress(batch_count, batch_count)

    def run_remote_pass(
        self, title: str, function: _RemotePass, symbol: str, dependencies: Sequence[Node]
    ) -> Node:
        """Run a pass as one node, which calls `function(report_progress)`, and return the node."""
        report_progress = self._start_pass(title)
        node = Node(f"{title}({symbol}*)", partial(function, report_progress), dependencies)
        self.run_nodes([node])
        report_progress(1, 1)
        return node

    def _is_graph_large(self, new_node_count: int) -> bool:
        is_large = self.stats.node_count + new_node_count > _MAX_UNFUSED_NODES
        return is_large and self.options.fuse == "auto"

    def _start_pass(self, title: str) -> ProgressReporter:
        self.stats.pass_count += 1
        return partial(self.tracker.report_progress, f"Pass {self.stats.pass_count}: {title}")

    def _run_as_one_task(
        self, name: str, first: Node, remaining: Iterator[Node], run: Callable[..., None]
    ) -> None:
        pending, finished = tee(chain([first], remaining))
        parent = Node(name, partial(run, pending, Tracker()), first.dependencies)
        parent.run(self.tracker)
        for node in finished:
            node.run_id = parent.run_id

    def _count_nodes(self, nodes: Iterable[Node], on_progress: ProgressReporter) -> Iterator[Node]:
        for node in nodes:
            self.stats.node_count += 1
            total = self.estimate_batch_count()
            # The nodes of later batches are still waiting or running.
            completed = max(node.batch - 3 * self.budget.worker_count, 0)
            on_progress(completed, total and max(total, node.batch + 1))
            yield node
