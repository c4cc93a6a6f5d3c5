"""A study's report as Markdown: the paper's Tables 1 to 3 and its Figure 1."""

import numpy as np
import pandas as pd

from foldwise.backends.columnar.columns import Array
from foldwise.flows.reporting import charts
from foldwise.flows.reporting.report import format_markdown_table
from foldwise.monoids.operator import suppress_warnings
from foldwise.selection.agents import AGENTS, MEASURE_SIGNS, estimate_ratio, simulate_agents
from foldwise.selection.candidates import CLASSIFIERS, PREPROCESSORS
from foldwise.selection.study_results import Study

_MAX_TIME_CHANGE, _BINS = 3.0, 40
_MAX_SKIPPED_SHOWN = 50


def render_report(study: Study) -> str:
    with suppress_warnings():  # a preprocessor may have no pipeline that finished
        parts = [render_overview(study), render_improvements(study), render_accuracy_changes(study)]
        parts += ["### Figure 1: time above the baseline", *render_time_figures(study).values()]
    if study.datasets.family.nunique() < 2:
        return "\n\n".join([*parts, "Table 3 needs two families of data sets, to hold one out.\n"])
    return "\n\n".join([*parts, render_agent_table(simulate_agents(study))]) + "\n"


def render_improvements(study: Study) -> str:
    faster = _compute_change(study, "train_seconds") < 0
    better = _compute_change(study, "test_accuracy") > 0
    counts = np.stack([faster, better, faster & better], axis=-1).sum(axis=0).swapaxes(0, 1)
    for axis in (0, 1):
        counts = np.append(counts, counts.mean(axis, keepdims=True), axis)
    cells = (["{:.0f}, {:.0f}, {:.0f}".format(*triple) for triple in row] for row in counts)
    rows = ([name, *row] for name, row in zip([*PREPROCESSORS, "Mean"], cells, strict=True))
    title = "### Table 1: data sets on which a preprocessor beat the baseline"
    table = format_markdown_table(["", *CLASSIFIERS, "Mean"], rows)
    return f"{title}\n\nIn training time, in test accuracy, and in both.\n\n{table}"


def render_accuracy_changes(study: Study) -> str:
    changes = [_compute_change(study, measure) for measure in ("train_accuracy", "test_accuracy")]
    rows = []
    for name, aggregate in (("Mean", np.nanmean), ("StdDev", np.nanstd)):
        train, test = (aggregate(change, axis=(0, 1)) for change in changes)
        rows.append([name, *map("{:.1%}, {:.1%}".format, train, test, strict=True)])
    title = "### Table 2: accuracy above the baseline"
    table = format_markdown_table(["", *PREPROCESSORS], rows)
    return f"{title}\n\nOn the training rows, and on the test rows.\n\n{table}"


def render_time_figures(study: Study) -> dict[str, str]:
    figures = {}
    for stage in ("train", "test"):
        measure = f"{stage}_seconds"
        change = _compute_change(study, measure) / study.get_measure(measure)[..., :1]
        change = change[np.isfinite(change)]
        counts, edges = np.histogram(change, _BINS, (-1, _MAX_TIME_CHANGE))
        title = (
            f"Pipelines by {stage} time above the baseline's, 1 being twice as long "
            f"({counts.sum():,} of {len(change):,})"
        )
        steps = zip(edges.repeat(2)[1:-1].tolist(), counts.repeat(2).tolist(), strict=True)
        figures[stage] = charts.draw_curve(title, list(steps))
    return figures


def render_agent_table(tasks: pd.DataFrame) -> str:
    """Render Table 3 from `tasks`, the result of `simulate_agents`."""
    if tasks.empty:
        return "Table 3 needs baselines that finished; raise the limits."

    def format_mean(column: str) -> str:
        return f"{estimate_ratio(tasks[column], 1, tasks.family):.1%}"

    agents = ([agent, format_mean(agent), f"{tasks[agent].std():.1%}"] for agent in AGENTS)
    accuracies = (
        [name.replace("_", " "), format_mean(f"{name} metamodel"), format_mean(f"{name} majority")]
        for name in MEASURE_SIGNS
    )
    return (
        "### Table 3: agents\n\n"
        "The relative shortfall in test accuracy against the best of the nine choices, with "
        "whole families held out, and 95% intervals from a bootstrap over families.\n\n"
        f"{format_markdown_table(['agent', 'mean', 'StdDev'], agents)}\n\n"
        "Accuracy of predicting whether a preprocessor is no worse than none:\n\n"
        + format_markdown_table(["in", "metamodel", "majority class"], accuracies)
    )


def render_overview(study: Study) -> str:
    settings = {"data sets": len(study.datasets), "families": study.datasets.family.nunique()}
    settings |= {name.replace("_", " "): value for name, value in study.settings.items()}
    statuses = study.results.status.value_counts()
    change, accuracy = _compute_change(study, "test_accuracy"), study.get_measure("test_accuracy")
    finished = ~np.isnan(change)
    best = np.nanmax(accuracy, axis=1)
    outcomes = {
        "train faster": _compute_change(study, "train_seconds") < 0,
        "predict faster": _compute_change(study, "test_seconds") < 0,
        "are less accurate": change < 0,
        "are more accurate": change > 0,
    }
    line = "- {:.1%} of pipelines with a preprocessor {} than their baseline."
    lines = [line.format(mask[finished].mean(), outcome) for outcome, mask in outcomes.items()]
    fraction = (np.nanmax(best[:, 1:], axis=1) > best[:, 0]).mean()
    lines.append(f"- On {fraction:.1%} of data sets, one of them beats every pipeline without.")
    parts = [
        "### Study",
        format_markdown_table(list(settings), [list(settings.values())]),
        format_markdown_table(["pipelines", *statuses.index], [[len(study.results), *statuses]]),
        "\n".join(lines),
    ]
    if skipped := list(study.skipped.items())[:_MAX_SKIPPED_SHOWN]:
        parts.append(format_markdown_table(["skipped", "because"], skipped))
    return "\n\n".join(parts)


def _compute_change(study: Study, measure: str) -> Array:
    table = study.get_measure(measure)
    return np.asarray(table[..., 1:] - table[..., :1])
