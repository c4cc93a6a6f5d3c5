"""The `explain` job, which plans a fit from the first rows of the data."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import astuple, dataclass, field, replace
from typing import Any, Unpack

from foldwise.backends.errors import BudgetError
from foldwise.backends.runtime.sizes import format_size
from foldwise.flows.api.docstrings import document_job
from foldwise.flows.api.fit import create_trainer, get_column_roles
from foldwise.flows.api.launcher import launch_job, prepare_job
from foldwise.flows.planning.plan import INP, Step
from foldwise.flows.planning.rules import Chainer
from foldwise.flows.planning.tasks import Task
from foldwise.flows.reporting.graph_svg import draw_graph
from foldwise.flows.runtime.budget import MemoryBudget
from foldwise.flows.runtime.options import JobOptions
from foldwise.flows.training.dry_run import DryRun
from foldwise.flows.training.fit_forecast import forecast_fit
from foldwise.flows.training.job import JobContext
from foldwise.flows.training.samples import GrowingSamples
from foldwise.flows.training.summary_forecast import forecast_summary
from foldwise.flows.training.trainer import Trainer
from foldwise.flows.training.validation_set import parse_validation
from foldwise.monoids.common.composition import ColumnSelector, EmptyBranchOperator
from foldwise.monoids.fallback import InMemoryOperator
from foldwise.monoids.operator import format_passes

_GRAPH_BATCH_COUNT = 2


@dataclass(frozen=True)
class StepPlan:
    """How a step would be trained. If it cannot be, `fidelity` is "refused" and `note` says why."""

    name: str
    estimator: str
    fidelity: str
    passes: str
    note: str = ""


@dataclass(frozen=True)
class Explanation:
    """Result of `foldwise.explain`. Print it for a table; a notebook displays the task graph.

    Attributes
    ----------
    data : str
        Name of the data source.
    rows, batches : int or None
        Estimated numbers of rows and batches, or None for a stream.
    passes : int
        Number of passes over the data; a lower bound if a step iterates.
    budget : int
        Memory budget in bytes.
    workers : int
        Number of worker threads.
    columns : mapping of str to str
        Type, format and role of each column.
    steps : sequence of StepPlan
        The `name`, `estimator`, `fidelity`, `passes` and `note` of each step.
    graph : str
        SVG image of the task graph for two batches.
    """

    data: str
    rows: int | None
    batches: int | None
    passes: int
    budget: int
    workers: int
    columns: Mapping[str, str]
    steps: Sequence[StepPlan]
    graph: str = field(repr=False)

    def __str__(self) -> str:
        batches = f"{self.batches:,} batches" if (self.batches or 1) > 1 else "one batch"
        size = "a stream" if self.rows is None else f"about {self.rows:,} rows in {batches}"
        qualifier = "at least " * any(not step.passes.isdigit() for step in self.steps)
        header = ("step", "estimator", "fidelity", "passes", "")
        steps = [astuple(replace(step, name=step.name or "-")) for step in self.steps]
        return (
            f"data: {self.data}, {size}\n"
            f"memory: {format_size(self.budget)}, {self.workers} workers\n"
            f"passes over the data: {qualifier}{self.passes}\n\n"
            f"{_format_table([header, *steps])}\n\n"
            f"{_format_table([('column', 'read as'), *self.columns.items()])}"
        )

    def _repr_svg_(self) -> str:
        return self.graph


@document_job
def explain(
    pipeline: Any,
    data: Any,
    *,
    target: Hashable | list[Any] | None = None,
    validation: Any = None,
    **kwargs: Unpack[JobOptions],
) -> Explanation:
    """Describe how `fit` would train `pipeline`, based on the first rows of `data`.

    It never runs as a Prefect flow, so `orchestrate` has no effect.

    Parameters
    ----------
    pipeline : estimator
        A scikit-learn estimator or pipeline. It is not modified.
    $data
    $target
    $validation
    $options

    Returns
    -------
    Explanation
        Each step's fidelity, the number of passes, the memory budget and the task graph.

    Examples
    --------
    >>> import foldwise as fw
    >>> import pandas as pd
    >>> from sklearn.linear_model import Ridge
    >>> frame = pd.DataFrame({"x": range(6), "y": range(0, 12, 2)})
    >>> explanation = fw.explain(Ridge(), frame, target="y")
    >>> explanation.passes, explanation.steps[0].fidelity
    (1, 'exact')
    """
    held_out = parse_validation(validation)
    source, options = prepare_job(data, {**kwargs, "orchestrate": False})
    roles = get_column_roles(source, target, options)

    def run_job(job: JobContext) -> tuple[Explanation, Trainer]:
        trainer, [planned] = create_trainer(job, [pipeline], roles, validation=held_out)
        steps, row_count = planned.output.upstream[1:], source.estimate_rows()
        dry_run = DryRun(trainer, [planned], filter(_needs_dry_run, steps))
        goals = [Task("combine", step, training=True) for step in steps]
        if steps and not steps[-1].operator.requires_fit:
            goals.append(Task("transform", steps[-1], 0))
        chainer = Chainer("full-transform", trainer.dataset.folds)
        graph = chainer.build_graph(goals, range(_GRAPH_BATCH_COUNT))
        shown_steps = filter(_is_shown, steps)
        samples = GrowingSamples(trainer, [planned], row_count) if row_count else None
        plans = {step: _describe_step(step, dry_run, samples, job.budget) for step in shown_steps}
        explanation = Explanation(
            source.name,
            row_count,
            job.manifest.estimate_count(source),
            1 if planned.output in trainer.goal_factory.bases else _count_passes(steps, plans),
            job.budget.total,
            job.budget.worker_count,
            _describe_columns(trainer),
            list(plans.values()),
            draw_graph(graph) if graph else "",
        )
        return explanation, trainer

    return launch_job("explain", source, options, {}, run_job)


def _needs_dry_run(step: Step) -> bool:
    return step.has_consumers or not isinstance(step.operator, InMemoryOperator)


def _is_shown(step: Step) -> bool:
    return not (step.branch_input or isinstance(step.operator, ColumnSelector))


def _describe_step(
    step: Step, dry_run: DryRun, samples: GrowingSamples | None, budget: MemoryBudget
) -> StepPlan:
    operator, goal = step.operator, dry_run.get_goal(step)
    fidelity, passes, note = str(operator.fidelity), format_passes(operator), ""
    try:
        if goal.result and isinstance(goal.result.operator, EmptyBranchOperator):
            fidelity, passes, note = "unused", "0", "it receives no columns"
        elif not isinstance(operator, InMemoryOperator):
            fidelity = goal.result.fit_result.fidelity if goal.result else fidelity
            if samples and operator.requires_fit:
                forecast_summary(step, dry_run, samples)
        elif samples and (size := forecast_fit(step, dry_run, samples, budget)):
            fidelity, passes, note = "in-memory", "1", f"takes about {format_size(size)}"
        elif fidelity == "in-memory" and goal.result and goal.result.fit_result.fidelity == "exact":
            fidelity, passes = "exact", "0"  # its `fit` reads only the layout
    except BudgetError as error:
        fidelity, note = "refused", str(error)
    else:
        if goal.failure and not any(dependency.failure for dependency in goal.dependencies):
            note = f"on the first rows: {goal.failure}".splitlines()[0]
    return StepPlan(step.name, step.label.partition("#")[0], fidelity, passes, note)


def _count_passes(steps: Sequence[Step], plans: Mapping[Step, StepPlan]) -> int:
    """Return the minimum pass count. A step starts after its inputs and its prefetch requests."""
    end_pass = {INP: 0}
    for step in steps:
        input_ends = (end_pass[input_step] for input_step in step.inputs)
        start_pass = max(bool(step.operator.prefetch_requests), *input_ends)
        is_in_memory = step in plans and plans[step].fidelity == "in-memory"
        end_pass[step] = start_pass + (1 if is_in_memory else step.operator.min_passes)
    return max(end_pass.values())


def _describe_columns(trainer: Trainer) -> dict[str, str]:
    dataset, schema = trainer.dataset, trainer.job.source.schema
    unused_names = set(dataset.features) - set(dataset.required_features)
    roles: dict[Any, str] = dict.fromkeys(unused_names, "not used")
    roles |= {dataset.roles.weights: "weights", dataset.roles.groups: "groups"}
    roles |= dict.fromkeys(dataset.roles.targets, "target")
    return {
        str(name): "; ".join(filter(None, [dtype, schema.notes.get(name), roles.get(name)]))
        for name, dtype in schema.dtypes.items()
    }


def _format_table(rows: Sequence[Sequence[str]]) -> str:
    text_rows = [[text if text.isprintable() else repr(text) for text in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*text_rows, strict=True)]
    lines = ("  ".join(map(str.ljust, row, widths, strict=True)) for row in text_rows)
    return "\n".join(map(str.rstrip, lines))
