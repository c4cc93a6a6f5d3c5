"""The candidates of a search, and the table of their scores."""

import difflib
from functools import partial
from typing import Any

import numpy as np
from scipy.stats import rankdata
from sklearn.base import clone
from sklearn.model_selection import ParameterGrid, ParameterSampler

from foldwise.backends.errors import FoldwiseError

MAX_CANDIDATES = 10_000

type Params = dict[str, Any]


def create_candidates(
    pipeline: Any, grid: Any, n_iter: int | None, seed: Any
) -> tuple[list[Params], list[Any]]:
    """Return the parameters of each candidate, and the configured estimators."""
    sample = partial(ParameterSampler, n_iter=n_iter, random_state=seed)
    settings = ParameterGrid(grid) if n_iter is None else sample(grid)
    is_list = isinstance(pipeline, list | tuple)
    pipelines = pipeline if is_list else [pipeline]
    if not 0 < (count := len(settings) * len(pipelines)) <= MAX_CANDIDATES:
        raise FoldwiseError(
            f"A search takes 1 to {MAX_CANDIDATES:,} candidates, got {count:,}; sample with n_iter=."
        )
    pairs = [(estimator, setting) for setting in list(settings) for estimator in pipelines]
    params = [{"pipeline": item, **setting} if is_list else setting for item, setting in pairs]
    return params, [_configure_candidate(estimator, setting) for estimator, setting in pairs]


def _configure_candidate(pipeline: Any, setting: Params) -> Any:
    candidate = clone(pipeline)
    try:
        return candidate.set_params(**clone(setting, safe=False))
    except ValueError as error:
        valid_names = list(candidate.get_params())  # includes the parameters of replaced steps
        if (name := next((name for name in setting if name not in valid_names), None)) is None:
            raise
        suffix = "__" + name.rpartition("__")[2]
        matches = [valid_name for valid_name in valid_names if valid_name.endswith(suffix)]
        matches = matches or difflib.get_close_matches(name, valid_names)
        remedy = f"did you mean {matches[0]!r}?" if matches else "its get_params() lists them."
        raise FoldwiseError(f"The pipeline has no parameter {name!r}; {remedy}") from error


def build_cv_results(params: list[Params], scores: list[dict[str, Any]]) -> dict[str, Any]:
    """Return `cv_results_`. `scores` has the result of `cross_validate` for each of `params`."""
    results: dict[str, Any] = {"params": list(params)}
    for name in dict.fromkeys(name for candidate in params for name in candidate):
        assigned = [candidate[name] for candidate in params if name in candidate]
        is_numeric = all(isinstance(item, int | float | np.number | np.bool_) for item in assigned)
        dtype = np.array(assigned).dtype if is_numeric else object
        values = np.ma.MaskedArray(np.empty(len(params), dtype), mask=True)
        for index, candidate in enumerate(params):
            if name in candidate:
                values[index] = candidate[name]
        results[f"param_{name}"] = values
    for name in scores[0]:
        table = np.array([candidate[name] for candidate in scores])
        if not name.endswith("_time"):
            results |= {f"split{split}_{name}": column for split, column in enumerate(table.T)}
        results[f"mean_{name}"], results[f"std_{name}"] = table.mean(axis=1), table.std(axis=1)
        if name.startswith("test_"):
            losses = -np.nan_to_num(table.mean(axis=1), nan=-np.inf)
            results[f"rank_{name}"] = rankdata(losses, "min").astype(np.int32)
    return results
