"""The Markdown sections that each kind of job adds to its report."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from foldwise.flows.reporting import charts
from foldwise.flows.reporting.masking import mask_credentials
from foldwise.flows.reporting.report import format_markdown_table

_MAX_RANKS = 10


def format_fold_scores(result: Mapping[str, Any]) -> str:
    """Return a table of the scores in `result`, which `cross_validate` returned."""
    names = [name for name in result if name.startswith(("test_", "train_"))]
    scores = np.array([result[name] for name in names]).T
    with np.errstate(invalid="ignore"):
        rows = [("mean", scores.mean(axis=0)), ("std", scores.std(axis=0)), *enumerate(scores, 1)]
    text_rows = ([name, *(f"{value:.6g}" for value in row)] for name, row in rows)
    return f"### Fold scores\n\n{format_markdown_table(['fold', *names], text_rows)}"


def format_ranking(results: Mapping[str, Any], metric: str, order: Sequence[int]) -> str:
    """Return a chart and a table of the best candidates. `order` sorts `results`, best first."""
    rows = _list_best(results, metric, order)
    bars = [(_format_params(params, short=True), mean, std) for params, mean, std in rows]
    chart = charts.draw_ranking("Ranking: mean score and standard deviation over the folds", bars)
    table = format_markdown_table(*tabulate_ranking(results, metric, order))
    return f"### The best {len(rows)} of {len(order):,} candidates\n\n{chart}\n\n{table}"


def tabulate_ranking(
    results: Mapping[str, Any], metric: str, order: Sequence[int]
) -> tuple[list[str], list[list[Any]]]:
    """Return the header and the rows of a table of the best candidates."""
    return ["rank", f"mean_{metric}", "std", "parameters"], [
        [rank, f"{mean:.6g}", f"{std:.2g}", _format_params(params)]
        for rank, (params, mean, std) in enumerate(_list_best(results, metric, order), 1)
    ]


def _list_best(
    results: Mapping[str, Any], metric: str, order: Sequence[int]
) -> list[tuple[Any, ...]]:
    candidates, means, stds = results["params"], results[f"mean_{metric}"], results[f"std_{metric}"]
    return [(mask_credentials(candidates[i]), means[i], stds[i]) for i in order[:_MAX_RANKS]]


def format_learning_curve(points: Sequence[Mapping[str, float]]) -> str:
    """Return a chart of `points`, which have the keys "rows" and "score"."""
    pairs = [(point["rows"], point["score"]) for point in points]
    return charts.draw_curve("Learning curve: score by rows learned", pairs)


def _format_params(params: Mapping[str, Any], short: bool = False) -> str:
    assignments = []
    for name, value in params.items():
        text = f"{value:.5g}" if short and isinstance(value, float) else value
        assignments.append(f"{name.rpartition('__')[2] if short else name}={text}")
    return ", ".join(assignments) or "as given"
