"""A job's report, for the flow run's page, the command line and `last_report`."""

import html
import re
import time
from collections.abc import Callable, Iterable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass

from foldwise.backends.runtime.sizes import format_size
from foldwise.flows.planning.plan import Step
from foldwise.flows.reporting.validation_curves import format_validation_curves
from foldwise.flows.training.reused_steps import KernelOperator, PartOperator
from foldwise.flows.training.trainer import Trainer
from foldwise.monoids.common.composition import ColumnSelector, EmptyBranchOperator

_STEP_COLUMNS = ("step", "estimator", "fidelity", "variants", "seconds")
# The operators that the report omits.
_INTERNAL = (ColumnSelector, EmptyBranchOperator, KernelOperator, PartOperator)
_MAX_STEP_ROWS = 40
_MAX_LENGTH = 300
_last_report: ContextVar[Report | None] = ContextVar("report", default=None)


@dataclass(frozen=True)
class StepReport:
    """One step of a report. `seconds` is its time summed over all threads and folds."""

    name: str
    estimator: str
    fidelity: str
    seconds: float


@dataclass(frozen=True)
class Report:
    """Statistics of one job, as `last_report` returns them.

    Attributes
    ----------
    rows, rows_without_target : int
        Rows that the job used, and rows that it dropped because their target was missing.
    batches, passes : int
        Batches in the data set, and passes over them.
    seconds : float
        Wall-clock time of the job.
    peak_memory, budget : int
        Peak resident memory and the `memory` budget, in bytes.
    spills, spilled : int
        Number of spills to the store, and their bytes.
    loads, loaded : int
        Number of loads of spilled data, and their bytes.
    reused : int
        Bytes of summaries that were read from the store instead of computed.
    steps : sequence of StepReport
        Name, estimator, fidelity and time of each step.
    received : int
        Bytes that Spark's executors sent to the driver.
    escaped_cells : int
        Cells of CSV output that were prefixed with an apostrophe, so that a spreadsheet does not
        evaluate them as formulas.
    skipped_rows : int
        Rows of text files that were not read as data, such as titles, blank rows and repeated
        headers.

    Examples
    --------
    >>> import foldwise as fw
    >>> import numpy as np
    >>> from sklearn.preprocessing import StandardScaler
    >>> model = fw.fit(StandardScaler(), np.eye(3), orchestrate=False)
    >>> [step.fidelity for step in fw.last_report().steps]
    ['exact']
    """

    rows: int
    rows_without_target: int
    batches: int
    passes: int
    seconds: float
    peak_memory: int
    budget: int
    spills: int
    spilled: int
    loads: int
    loaded: int
    reused: int
    steps: Sequence[StepReport] = ()
    received: int = 0
    escaped_cells: int = 0
    skipped_rows: int = 0

    def __str__(self) -> str:
        lines = [f"{name}: {value}" for name, value in self._format_statistics().items()]
        for (name, estimator, fidelity), times in self._group_step_times().items():
            lines.append(f"  {_format_step_name(name, estimator)}: {fidelity}, {sum(times):.2f} s")
        return "\n".join(lines)

    def to_markdown(self) -> str:
        """Return the report as Markdown. Equal steps share a row, as a search may have thousands."""
        job, steps = self._format_tables(format_markdown_table)
        return f"### Job\n\n{job}\n\n### Steps\n\n{steps}"

    def _repr_html_(self) -> str:
        return "".join(self._format_tables(format_html_table))

    def _format_tables(self, format_table: Callable[..., str]) -> tuple[str, str]:
        groups = list(self._group_step_times().items())
        if overflow := groups[_MAX_STEP_ROWS:]:
            other_times = [seconds for _, times in overflow for seconds in times]
            groups[_MAX_STEP_ROWS:] = [(("others", "", ""), other_times)]
        rows = [(*key, len(times), f"{sum(times):.2f}") for key, times in groups]
        statistics = self._format_statistics()
        job = format_table(list(statistics), [list(statistics.values())])
        return job, format_table(_STEP_COLUMNS, rows)

    def _group_step_times(self) -> dict[tuple[str, str, str], list[float]]:
        times: dict[tuple[str, str, str], list[float]] = {}
        for step in self.steps:
            times.setdefault((step.name, step.estimator, step.fidelity), []).append(step.seconds)
        return times

    def _format_statistics(self) -> dict[str, str]:
        dropped = self.rows_without_target
        statistics = {
            "rows": f"{self.rows:,}" + (f" ({dropped:,} more had no target)" if dropped else ""),
            "skipped rows": self.skipped_rows and f"{self.skipped_rows:,}",
            "batches": f"{self.batches:,}",
            "passes": str(self.passes),
            "time": f"{self.seconds:.1f} s",
            "peak memory": f"{format_size(self.peak_memory)} of {format_size(self.budget)}",
            "spilled": format_size(self.spilled),
            "reused": format_size(self.reused),
            "sent to the driver": self.received and format_size(self.received),
            "cells escaped in the output": self.escaped_cells and f"{self.escaped_cells:,}",
        }
        return {name: str(value) for name, value in statistics.items() if value}


def _format_step_name(name: str, estimator: str) -> str:
    """Return `name`, with the class name `estimator` unless `name` contains it."""
    return name if estimator.lower() in name else f"{name} ({estimator})" if name else estimator


def last_report() -> Report | None:
    """Return the report of the last job that finished in this thread.

    Returns
    -------
    Report or None
        None if no job has finished in this thread.

    Examples
    --------
    >>> import foldwise as fw
    >>> import numpy as np
    >>> from sklearn.preprocessing import StandardScaler
    >>> model = fw.fit(StandardScaler(), np.eye(3), orchestrate=False)
    >>> fw.last_report().rows
    3
    """
    return _last_report.get()


def publish_report(trainer: Trainer) -> None:
    """Make the job's report the result of `last_report`, and publish it to the tracker."""
    _last_report.set(report := _build_report(trainer))
    curves = format_validation_curves(trainer.models.goals)
    sections = [report.to_markdown(), *trainer.job.stats.report_sections, *curves]
    trainer.job.tracker.publish_markdown("report", "\n\n".join(sections))


def _build_report(trainer: Trainer) -> Report:
    job = trainer.job
    fidelities: dict[Step, dict[str, None]] = {}
    for (step, _), goal in trainer.models.goals.items():
        if goal.result and not (step.branch_input or isinstance(goal.result.operator, _INTERNAL)):
            fidelities.setdefault(step, {})[goal.result.fit_result.fidelity] = None
    seconds = dict.fromkeys(fidelities, 0.0)
    for (step, _), elapsed in job.stats.timer.seconds.items():
        seconds[step] = seconds.get(step, 0.0) + elapsed
    steps = [
        StepReport(step.name, step.label.partition("#")[0], " or ".join(names), seconds[step])
        for step, names in fidelities.items()
    ]
    rows, rows_without_target, skipped_rows = trainer.dataset.count_rows()
    return Report(
        rows=rows,
        rows_without_target=rows_without_target,
        skipped_rows=skipped_rows,
        batches=len(job.manifest.partitions),
        passes=job.stats.pass_count,
        seconds=time.perf_counter() - job.start_time,
        peak_memory=job.budget.measure_peak(),
        budget=job.budget.total,
        reused=job.stats.reused_bytes,
        steps=steps,
        received=job.executor.received_bytes,
        escaped_cells=job.stats.escaped_cells,
        **vars(job.cache.stats),
    )


def format_markdown_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """Return a Markdown table. Values are truncated and escaped."""
    lines = [[escape_markdown(str(x)[:_MAX_LENGTH]) for x in row] for row in (header, *rows)]
    lines.insert(1, ["---"] * len(header))
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def format_html_table(header: Sequence[object], rows: Iterable[Sequence[object]]) -> str:
    """Return an HTML table. Values are truncated and escaped, and a notebook finds no math in them."""

    def format_row(tag: str, values: Sequence[object]) -> str:
        cells = (f"<{tag}>{html.escape(str(value)[:_MAX_LENGTH])}</{tag}>" for value in values)
        return f"<tr>{''.join(cells)}</tr>"

    body = "".join(format_row("td", row) for row in rows)
    return f'<table class="tex2jax_ignore mathjax_ignore">{format_row("th", header)}{body}</table>'


def escape_markdown(text: str) -> str:
    """Replace punctuation in `text` by character references, which Markdown and HTML only display."""
    return re.sub(r"[^A-Za-z0-9 ,.%()=-]|\.(?!\d)", lambda match: f"&#{ord(match[0])};", text)
