"""Simulation of the paper's agents, evaluated on held-out families of data sets."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from sklearn.model_selection import GroupKFold

from foldwise.selection.candidates import CLASSIFIERS
from foldwise.selection.metamodel import Metamodel
from foldwise.selection.study_results import Study, compute_regrets

AGENTS = ("None", "Random", "Mode", "Oracle", "Metamodel", "Optimal")
#: The measures that a preprocessor may improve, each with the sign of an improvement.
MEASURE_SIGNS = {"test_accuracy": 1, "train_seconds": -1}
_MAX_FOLDS = 10
_RESAMPLES = 2_000


class Estimate(NamedTuple):
    """A point estimate and its 95% confidence interval."""

    value: float
    low: float
    high: float

    def __format__(self, format_spec: str) -> str:
        return f"{self.value:{format_spec}} ({self.low:{format_spec}} to {self.high:{format_spec}})"


def split_families(study: Study) -> Iterator[tuple[Study, Study]]:
    """Yield (training, test) studies. Each family is in exactly one test study."""
    families = study.datasets.family.to_numpy()
    folds = GroupKFold(min(_MAX_FOLDS, len(set(families))), shuffle=True, random_state=0)
    for train, test in folds.split(families, groups=families):
        yield study.select_families(families[train]), study.select_families(families[test])


def simulate_agents(study: Study) -> pd.DataFrame:
    """Return a row per data set and classifier, with the regret of each agent.

    For each of `MEASURE_SIGNS`, two more columns give the fraction of the eight preprocessors that
    the metamodel classifies correctly, and the same for the majority class.
    """
    splits = split_families(study)
    tasks = (_evaluate_agents(train, test, name) for train, test in splits for name in CLASSIFIERS)
    return pd.concat(tasks).dropna().reset_index(drop=True)


def estimate_ratio(numerators: Any, denominators: Any, families: Any) -> Estimate:
    """Estimate sum(`numerators`) / sum(`denominators`), with a bootstrap over `families`.

    With `denominators=1` the result is a mean.
    """
    terms = pd.DataFrame({"numerator": numerators, "denominator": denominators})
    sums = terms.groupby(np.asarray(families)).sum()
    draws = np.random.default_rng(0).integers(len(sums), size=(_RESAMPLES, len(sums)))
    resampled = sums.to_numpy(float)[draws].sum(axis=1)
    low, high = np.percentile(resampled[:, 0] / resampled[:, 1], [2.5, 97.5])
    return Estimate(sums.numerator.sum() / sums.denominator.sum(), low, high)


def _evaluate_agents(train: Study, test: Study, classifier: str) -> pd.DataFrame:
    model = Metamodel(train, classifier)
    index, train_accuracy = list(CLASSIFIERS).index(classifier), model.accuracy
    regret = compute_regrets(test.get_accuracy()[:, index])
    tasks = test.datasets[["dataset", "family"]].assign(classifier=classifier)
    predictions = {}
    for measure, sign in MEASURE_SIGNS.items():
        predictions[measure], majority = model.predict_no_worse(measure, sign, test)
        truth = test.compare_to_baseline(measure, sign)[:, index]
        tasks[f"{measure} metamodel"] = (predictions[measure] == truth).mean(axis=1)
        tasks[f"{measure} majority"] = np.equal(majority, truth).mean(axis=1)
    # Oracle: of the preprocessors predicted to help, the most often helpful; otherwise none.
    wins = (train_accuracy[:, 1:] > train_accuracy[:, :1]).sum(axis=0)
    win_counts = np.where(predictions["test_accuracy"], 1 + wins, 0)
    choices = {
        "None": 0,
        "Mode": (compute_regrets(train_accuracy) == 0).sum(axis=0).argmax(),
        "Oracle": np.pad(win_counts, ((0, 0), (1, 0))).argmax(axis=1),
        "Metamodel": model.predict_gains(test.metafeatures).argmax(axis=1),
    }
    for agent, choice in choices.items():
        tasks[agent] = regret[np.arange(len(regret)), choice]
    return tasks.assign(Random=regret.mean(axis=1), Optimal=regret.min(axis=1))
