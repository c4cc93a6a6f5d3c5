"""The worklist of the paper's Figure 5: runs ready nodes by priority, in parallel, within budget.

It does not depend on Prefect, files or pipelines.
"""

import threading
from collections.abc import Callable, Hashable, Iterable, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass
from typing import Any

from foldwise.backends.runtime.thread_pool import create_thread_pool
from foldwise.flows.runtime.tracker import NodeResult, Tracker

type Callback = Callable[[], None]
#: Returns None if it has no store entries to report.
type NodeFunction = Callable[[], NodeResult | None]
# The limit on the text that the partitions of all waiting nodes buffer before their first read.
_MAX_BUFFERED_BYTES = 32_000_000


@dataclass(eq=False)
class Node:
    """One task or several fused tasks, which run as one Prefect task.

    It can start when its `dependencies` have finished and its `predecessor` has started. Its
    priority depends on `step`, `batch` and `get_load_size`, which returns the bytes of input that
    are not in memory. It takes `memory` bytes while it runs, and `buffered_bytes` while it waits.
    """

    name: str
    function: NodeFunction
    dependencies: Sequence[Node] = ()
    predecessor: Node | None = None
    step: int = 0
    batch: int = 0
    get_load_size: Callable[[], int] = int
    memory: int = 0
    buffered_bytes: int = 0
    #: It makes long native calls, so it must not run in the thread that receives Ctrl-C.
    is_blocking: bool = False
    started: bool = False
    finished: bool = False
    run_id: Hashable = None

    @property
    def is_ready(self) -> bool:
        is_unblocked = self.predecessor is None or self.predecessor.started
        return is_unblocked and all(node.finished for node in self.dependencies)

    def run(self, tracker: Tracker) -> None:
        run_ids = (node.run_id for node in self.dependencies if node.run_id is not None)
        upstream_ids, function = list(dict.fromkeys(run_ids)), self.function
        self.run_id = tracker.run_task(self.name, upstream_ids, lambda: function() or NodeResult())
        # Later nodes refer to this one for its `run_id`, which must not keep its inputs alive.
        self.function, self.get_load_size = NodeResult, int
        self.dependencies, self.predecessor = (), None


type Priority = Callable[[Node], Any]

PRIORITIES: dict[str, Priority] = {
    "resource-aware": lambda node: (node.get_load_size(), node.batch, node.step),
    "step": lambda node: (node.step, node.batch),
    "batch": lambda node: (node.batch, node.step),
}


@dataclass(frozen=True)
class Scheduler:
    """Runs nodes on `worker_count` threads. While `is_memory_low()`, nodes run serially."""

    worker_count: int
    memory: int
    priority: Priority
    is_memory_low: Callable[[], bool] = bool
    #: Called before a node starts while no other is running. It may raise.
    check_node: Callable[[Node], None] = lambda node: None

    def run_nodes(
        self,
        nodes: Iterable[Node],
        tracker: Tracker,
        look_ahead: int,
        abort: Callback = lambda: None,
    ) -> None:
        """Run `nodes`, which are in topological order. At most `look_ahead` wait at a time.

        That bounds the cost of choosing one, and lets the nodes be generated as scans complete.
        After a failure, `abort` must unblock the nodes that are waiting for each other.
        """
        pending = iter(nodes)
        waiting: list[Node] = []
        running: dict[Future[None], Node] = {}
        cancellation = threading.Event()
        pool = create_thread_pool(self.worker_count, cancellation)
        try:
            while True:
                while len(waiting) < look_ahead and not _is_buffer_full(waiting):
                    if (node := next(pending, None)) is None:
                        break
                    waiting.append(node)
                if node := self._choose_node(waiting, running.values()):
                    if not running:
                        self.check_node(node)
                    waiting.remove(node)
                    node.started = True
                    if waiting or running or node.buffered_bytes or node.is_blocking:
                        running[pool.submit(node.run, tracker)] = node
                    else:  # a single node runs in this thread, which receives Ctrl-C
                        node.run(tracker)
                        node.finished = True
                elif running:
                    for future in wait(running, return_when=FIRST_COMPLETED).done:
                        future.result()
                        running.pop(future).finished = True
                else:
                    assert not waiting, "a node depends on one that was never emitted"
                    return
        except BaseException as error:
            abort()
            if isinstance(error, Exception):
                wait(running)  # their results are stored for a resume
            raise
        finally:
            cancellation.set()
            pool.shutdown(wait=False)

    def _choose_node(self, waiting: Sequence[Node], running: Iterable[Node]) -> Node | None:
        sizes = [node.memory for node in running]
        if len(sizes) >= self.worker_count:
            return None
        node = min((node for node in waiting if node.is_ready), key=self.priority, default=None)
        if node and sizes and (sum(sizes) + node.memory > self.memory or self.is_memory_low()):
            return None
        return node


def _is_buffer_full(nodes: Iterable[Node]) -> bool:
    return sum(node.buffered_bytes for node in nodes) >= _MAX_BUFFERED_BYTES
