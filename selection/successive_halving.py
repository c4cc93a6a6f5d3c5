"""Successive halving of the choices on a sample of the user's data; "the race" in the manual.

Each round tests the best choice and its most promising competitors on one of five folds. The sample
is read and cleaned once. If it is large enough, each round trains on twice as many rows.
"""

from collections.abc import Iterable, Sequence
from functools import cached_property, partial
from time import perf_counter
from typing import Any

import numpy as np
import pandas as pd
from sklearn.decomposition import FastICA
from sklearn.ensemble import ExtraTreesClassifier, RandomForestClassifier
from sklearn.model_selection import GroupKFold

from foldwise.backends.columnar.columns import Array
from foldwise.backends.errors import FoldwiseError
from foldwise.flows.runtime.scheduler import Node
from foldwise.flows.runtime.tracker import NodeResult
from foldwise.flows.training.job import JobContext
from foldwise.monoids.fallback import SequentialOperator
from foldwise.monoids.operator import suppress_warnings
from foldwise.monoids.registry import create_operator
from foldwise.selection import candidates
from foldwise.selection.candidates import CHOICES, clone_with_seed, make_preprocessor
from foldwise.selection.memory_check import MemoryCheck
from foldwise.selection.metamodel import Prior
from foldwise.selection.profiling import DataProfile
from foldwise.selection.trial import Split, Trial

#: The maximum number of choices in each round.
_ROUND_SIZES = (7, 4, 3, 2, 2)
_ROUND_COUNT = len(_ROUND_SIZES)
# The expected improvement that a choice needs for a trial; more if it is slower than the median.
_MIN_IMPROVEMENT = 0.001
_FIRST_ROWS, _MIN_TEST_ROWS = 1_000, 1_000
# The error of an accuracy, per doubling of the training rows between its round and the last.
_STD_PER_DOUBLING = 0.005
# Few trees rank the choices as many do, and whitening is most of ICA's effect on a classifier.
_TREES, _ICA_STEPS = 25, 20
_OPERATIONS_PER_SECOND = 1e10
_FAILED, _MAX_ERROR_LENGTH = "failed", 120


class SuccessiveHalving:
    """Update `prior` with trials of `classifier` on the sample in `profile`."""

    def __init__(
        self, classifier: Any, profile: DataProfile, prior: Prior, check: MemoryCheck, seed: int
    ) -> None:
        self._classifier, self._profile, self._prior = classifier, profile, prior
        self._memory_check, self._seed = check, seed
        self._posterior = prior.distribution
        self._notes = dict.fromkeys(range(len(CHOICES)), "")
        self._rounds = np.zeros(len(CHOICES), int)
        #: The training rows and the seconds of each choice's last trial.
        self._last_trials: dict[int, tuple[int, float]] = {}
        self._deadline = 0.0
        self._full_fit_accuracies: dict[int, float] = {}
        is_small = len(profile.y) == profile.row_count <= 2 * _FIRST_ROWS
        operator = create_operator(classifier) if is_small else None
        self._uses_full_fit = isinstance(operator, SequentialOperator)

    def mark_excluded(self, names: Iterable[str], note: str) -> None:
        self._notes |= {CHOICES.index(name): note for name in names}

    def run(self, job: JobContext, seconds: float) -> None:
        """Run each round as a task, and start no trial that is expected to end after `seconds`."""
        self._deadline = perf_counter() + seconds
        nodes: list[Node] = []
        for round_index in range(_ROUND_COUNT if seconds else 0):
            choices = self._select_choices(round_index)
            if len(choices) < 2 and self._rounds[choices].all():
                break
            task = partial(self._run_round, round_index, choices)
            nodes = [Node(f"race(round {round_index + 1})", task, nodes)]
            job.runner.run_nodes(nodes)
            if perf_counter() > self._deadline:
                break

    def get_ranking(self) -> pd.DataFrame:
        """Return the choices by abbreviation, best first. The first has had a trial, if any has."""
        table = pd.DataFrame(index=CHOICES).assign(
            preprocessor=list(map(candidates.get_display_name, CHOICES)),
            gain=self._posterior.gains,
            cost=self._prior.seconds / self._prior.seconds[0],
            rounds=self._rounds,
            note=list(self._notes.values()),
        )
        order = self._sort_choices()
        tried = [index for index in order if self._rounds[index] and not self._notes[index]]
        failures = [note for note in self._notes.values() if note.startswith(_FAILED)]
        if failures and not tried:
            name = type(self._classifier).__name__
            raise FoldwiseError(f"{name} {failures[0]}; check that it suits this data.")
        return table.iloc[list(dict.fromkeys([*tried[:1], *order]))]

    def _sort_choices(self) -> list[int]:
        gains = self._posterior.gains
        return sorted(self._notes, key=lambda index: (bool(self._notes[index]), -gains[index]))

    def _select_choices(self, round_index: int) -> list[int]:
        """Return the best choice, then its competitors.

        All choices enter the first round if the prior comes from other classifiers.
        """
        rows = self._count_training_rows(round_index)
        allowed = (index for index in self._sort_choices() if not self._notes[index])
        eligible = [index for index in allowed if self._can_run(index, rows)]
        if not eligible or not (round_index or self._prior.is_informed):
            return sorted(eligible, key=self._prior.seconds.__getitem__)
        cost = np.maximum(self._prior.seconds / np.median(self._prior.seconds), 1)
        improvement = self._posterior.compute_expected_improvement(eligible[0]) / np.sqrt(cost)
        competitors = [index for index in eligible[1:] if improvement[index] > _MIN_IMPROVEMENT]
        competitors.sort(key=lambda index: -improvement[index])
        return [eligible[0], *competitors][: _ROUND_SIZES[round_index]]

    def _run_round(self, round_index: int, choices: Sequence[int]) -> NodeResult:
        split, scores = self._make_split(round_index), {}
        for choice in choices:
            if not self._can_run(choice, len(split.y)):
                continue
            started = perf_counter()
            try:
                with suppress_warnings():
                    scores[choice] = self._score_choice(choice, split, self._seed + round_index)
            except Exception as error:  # the choice's fault, e.g. negatives for MultinomialNB
                reason = str(error).strip().partition("\n")[0][:_MAX_ERROR_LENGTH].rstrip(".")
                self._notes[choice] = f"{_FAILED}: {reason}"
            else:
                self._rounds[choice] += 1
                self._last_trials[choice] = len(split.y), perf_counter() - started
        if len(scores) > 1:
            final_rows = self._count_training_rows(_ROUND_COUNT - 1)
            error_std = _STD_PER_DOUBLING * np.log2(final_rows / len(split.y))
            indices, table = np.array(list(scores)), np.array(list(scores.values()), float)
            self._posterior = self._posterior.update(indices, table, error_std)
        return NodeResult()

    def _score_choice(self, choice: int, split: Split, seed: int) -> Array:
        preprocessor = make_preprocessor(CHOICES[choice], seed)
        classifier = clone_with_seed(self._classifier, seed)
        if CHOICES[choice] == "ICA":
            preprocessor.set_params(max_iter=_ICA_STEPS)
        if isinstance(classifier, RandomForestClassifier | ExtraTreesClassifier):
            classifier.set_params(n_estimators=min(classifier.n_estimators, _TREES))
        trial = Trial(preprocessor, split)
        is_correct = trial.fit_and_score_rows(classifier)
        if not self._uses_full_fit:
            return is_correct
        offset = self._score_full_fit(choice) - trial.compute_training_accuracy(classifier)
        return is_correct + offset

    def _score_full_fit(self, choice: int) -> float:
        """Return the training accuracy of the exact model that the recommended pipeline would give.

        Where a sequential learner stops matters more than most preprocessors, and a fit on other
        rows does not predict it. So the folds measure only the drop in accuracy on unseen rows.
        """
        if choice not in self._full_fit_accuracies:
            rows = np.argsort(self._profile.order)
            X, y = self._profile.X[rows], self._profile.y[rows]
            preprocessor = make_preprocessor(CHOICES[choice], self._seed)
            trial = Trial(preprocessor, Split(X, y, X[:1], y[:1]))
            classifier = clone_with_seed(self._classifier, self._seed)
            trial.fit_and_score_rows(classifier)
            self._full_fit_accuracies[choice] = trial.compute_training_accuracy(classifier)
        return self._full_fit_accuracies[choice]

    def _make_split(self, round_index: int) -> Split:
        X, y, rows = self._profile.X, self._profile.y, self._count_training_rows(round_index)
        test = self._folds[round_index][: max(rows, _MIN_TEST_ROWS)]
        training = np.concatenate([*self._folds[round_index + 1 :], *self._folds[:round_index]])
        if self._profile.groups is not None:
            training.sort()  # so that the first rows cover all training groups
        training = training[:rows]
        return Split(X[training], y[training], X[test], y[test])

    @cached_property
    def _folds(self) -> list[Array]:
        """The sample's row indices in each round's test fold."""
        if (groups := self._profile.groups) is None:
            return np.array_split(np.arange(len(self._profile.y)), _ROUND_COUNT)
        if (group_count := len(np.unique(groups))) < _ROUND_COUNT:
            raise FoldwiseError(
                f"The race needs {_ROUND_COUNT} groups, one for each fold, but groups= has "
                f"{group_count} in the sample. Pass budget=0 for advice without the race."
            )
        return [test for _, test in GroupKFold(_ROUND_COUNT).split(groups, groups=groups)]

    def _count_training_rows(self, round_index: int) -> int:
        available_rows = len(self._profile.y) * (_ROUND_COUNT - 1) // _ROUND_COUNT
        return min(_FIRST_ROWS << round_index, available_rows)

    def _can_run(self, choice: int, rows: int) -> bool:
        fits = self._memory_check.can_run_trial(CHOICES[choice], 2 * rows)
        return fits and perf_counter() + self._estimate_seconds(choice, rows) <= self._deadline

    def _estimate_seconds(self, choice: int, rows: int) -> float:
        """Return a conservative, quadratic estimate, because a fit cannot be interrupted."""
        trials = self._last_trials.items()
        scaled = {index: seconds * (rows / count) ** 2 for index, (count, seconds) in trials}
        if choice in scaled:
            return scaled[choice]
        width = self._profile.X.shape[1]
        widths = [candidates.estimate_output_width(name, width) for name in CHOICES]
        estimates = (scaled[other] * max(widths[choice] / widths[other], 1) for other in scaled)
        rank = min(rows, width) if CHOICES[choice] == "ICA" else 0
        steps = _ICA_STEPS + self._uses_full_fit * FastICA().max_iter
        unmixing = steps * (4 * rows * rank**2 + 10 * rank**3) / _OPERATIONS_PER_SECOND
        return float(min(estimates, default=0.0) + unmixing)
