"""Counters and timers for the report of a job."""

import threading
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from foldwise.flows.planning.plan import Step
from foldwise.monoids.monoid import get_summary_size

# Not an attribute, because a timer is pickled for Spark's executors.
_LOCK = threading.Lock()


class StepTimer:
    """The seconds spent in each `(step, holdout)`, summed over all threads."""

    def __init__(self) -> None:
        self.seconds: defaultdict[tuple[Step, int | None], float] = defaultdict(float)

    def add_seconds(self, step: Step, holdout: int | None, seconds: float) -> None:
        with _LOCK:
            self.seconds[step, holdout] += seconds


@dataclass
class JobStats:
    """The mutable counters of one attempt at a job. Worker threads must use the methods."""

    pass_count: int = 0
    node_count: int = 0
    reused_bytes: int = 0
    escaped_cells: int = 0
    timer: StepTimer = field(default_factory=StepTimer)
    #: Markdown that is appended to the published report.
    report_sections: list[str] = field(default_factory=list)

    def record_reuse(self, summaries: Iterable[Any]) -> None:
        """Count the bytes of `summaries`, which were loaded from the store."""
        size = sum(map(get_summary_size, summaries))
        with _LOCK:
            self.reused_bytes += size

    def record_escaped_cells(self, count: int) -> None:
        with _LOCK:
            self.escaped_cells += count
