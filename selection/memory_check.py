"""Estimate whether `fit` can train a choice's pipeline on all rows within the budget."""

from typing import Any

import numpy as np

from foldwise.backends.columnar.batch import Batch
from foldwise.backends.columnar.table import Table
from foldwise.backends.errors import BudgetError
from foldwise.monoids.fallback import InMemoryOperator, estimate_collected_size
from foldwise.monoids.operator import FitContext, Operator
from foldwise.monoids.registry import create_operator
from foldwise.selection.candidates import NONE, estimate_output_width, make_preprocessor
from foldwise.selection.profiling import DataProfile

# Bytes by which the process is expected to grow before it trains.
_GROWTH_BYTES = 100_000_000
# Values that steps hold per column: example rows, and a solver's history per class.
_EXAMPLE_ROWS, _VALUES_PER_CLASS = 1_000, 50
# Columns are linearly dependent below this ratio of smallest to largest eigenvalue.
_MIN_VARIANCE_RATIO = 1e-9


class MemoryCheck:
    """Memory estimates for the data in `profile`, against `memory_limit` bytes."""

    def __init__(self, profile: DataProfile, memory_limit: int) -> None:
        self._profile, self._limit = profile, max(memory_limit - _GROWTH_BYTES, memory_limit // 2)
        self._class_count = len(profile.class_counts)

    def can_fit_preprocessor(self, choice: str) -> bool:
        width = self._profile.width
        if choice == "PF":
            value_count = _EXAMPLE_ROWS + _VALUES_PER_CLASS * self._class_count
            return 8 * value_count * estimate_output_width(choice, width) <= self._limit
        operator = None if choice == NONE else create_operator(make_preprocessor(choice, 0))
        if operator is not None and not self._can_summarize(operator, width):
            return False
        # Out of core, ICA rejects linearly dependent columns, such as one-hot columns.
        return choice != "ICA" or self._can_collect(width) or self._has_independent_columns()

    def can_fit_classifier(self, classifier: Any, choice: str) -> bool:
        width = estimate_output_width(choice, self._profile.width)
        operator = create_operator(classifier)
        context = FitContext(_make_example(width, self._class_count), self._limit)
        try:
            if isinstance(operator, InMemoryOperator):
                operator.check_memory(context, self._profile.row_count)
        except BudgetError:
            return False
        return self._can_summarize(operator, width)

    def can_run_trial(self, choice: str, rows: int) -> bool:
        width = estimate_output_width(choice, self._profile.X.shape[1])
        return estimate_collected_size(_make_example(width), rows) <= self._limit

    def _can_summarize(self, operator: Operator, width: int) -> bool:
        """Return whether the summaries fit or, failing that, the rows can be collected."""
        size = operator.estimate_summary_memory(width, self._class_count)
        return size <= self._limit or self._can_collect(width)

    def _can_collect(self, width: int) -> bool:
        return estimate_collected_size(_make_example(width), self._profile.row_count) <= self._limit

    def _has_independent_columns(self) -> bool:
        variances = np.linalg.eigvalsh(np.atleast_2d(np.cov(self._profile.X.T)))
        return bool(variances[0] > _MIN_VARIANCE_RATIO * variances[-1])


def _make_example(width: int, class_count: int = 1) -> Batch:
    """Return a batch with a row per class, so that an operator can count the classes."""
    rows = np.arange(class_count)
    return Batch(np.broadcast_to(1.0, (class_count, width)), rows, Table.from_array(rows[:, None]))
