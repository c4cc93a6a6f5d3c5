"""The base operator for meta-estimators, which compose the operators of their parts."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from sklearn.frozen import FrozenEstimator
from sklearn.utils import get_tags

from foldwise.backends.columnar import features
from foldwise.backends.columnar.batch import Batch
from foldwise.backends.columnar.columns import Array
from foldwise.backends.columnar.features import Features
from foldwise.backends.columnar.table import Table
from foldwise.monoids.common import metadata
from foldwise.monoids.common.dummy_data import require_classes
from foldwise.monoids.common.targets import encode_labels
from foldwise.monoids.compat import sklearn as compat
from foldwise.monoids.fallback import InMemoryOperator, get_class_counts
from foldwise.monoids.metrics.fairness import Fairness
from foldwise.monoids.nested import FittedPart, StepInput
from foldwise.monoids.operator import Fidelity, FitContext, FitResult, Operator
from foldwise.monoids.registry import create_operator
from foldwise.monoids.requests import FitGenerator, NestedFitRequest
from foldwise.monoids.summaries.counts import LABEL_COUNTS, ROW_COUNT
from foldwise.monoids.summaries.gram import compute_row_weights

# Up to this many rows, scikit-learn's own `fit` is about as fast, and gives its very result.
_MAX_IN_MEMORY_ROWS = 200_000
# From the strongest guarantee to the weakest.
_FIDELITIES: list[Fidelity] = ["exact", "in-memory", "converged", "equivalent", "sequential"]


class MetaOperator(InMemoryOperator):
    """A subclass implements `fit_parts`. The fidelity is the weakest among the parts and the class."""

    fidelity: Fidelity = "exact"
    max_passes: int | None = None

    def __init__(self, estimator: Any) -> None:
        super().__init__(estimator)
        operators = list(self._iter_final_operators())
        self.uses_validation = any(item.uses_validation for item in operators)
        self.requires_validation = any(item.requires_validation for item in operators)
        fidelities = (item.fidelity for item in operators if item.fidelity != "in-memory")
        self.fidelity = _get_weakest([type(self).fidelity, *fidelities])

    @classmethod
    def accepts(cls, estimator: Any) -> bool:
        """A precomputed kernel has a column per row, which a split would have to select too."""
        try:
            return not get_tags(estimator).input_tags.pairwise
        except AttributeError, IndexError, TypeError, ValueError:  # its own `fit` names the cause
            return False

    def list_parts(self) -> Sequence[Any]:
        """Return the estimators that are fitted on the step's input."""
        return [self.estimator.estimator]

    def fit_parts(self, rows: StepInput, context: FitContext) -> Any:
        """Return the fitted meta-estimator. `context` describes `rows`."""
        raise NotImplementedError

    def find_obstacle(self, context: FitContext) -> str:
        """Return why only the estimator's own `fit` can train it on this input, if that is so."""
        scoring = getattr(self.estimator, "scoring", None)
        scorers = scoring.values() if isinstance(scoring, dict) else [scoring]
        if any(isinstance(scorer, Fairness) for scorer in scorers):
            return "its metric reads protected columns, as only foldwise.search can out of core"
        is_routed = context.is_weighted and metadata.is_routing_enabled()
        return "its weights go by metadata routing" if is_routed else ""

    def get_stopping_rule(self) -> str | None:
        rules = (operator.get_stopping_rule() for operator in self._iter_final_operators())
        return next(filter(None, rules), None)

    def can_collect(self, context: FitContext, row_count: int) -> bool:
        is_small = row_count <= _MAX_IN_MEMORY_ROWS and not context.validation
        is_preferred = is_small or bool(self.find_obstacle(context))
        return is_preferred and super().can_collect(context, row_count)

    def check_memory(self, context: FitContext, row_count: int) -> None:
        if obstacle := self.find_obstacle(context):
            self.check_collectable(context, row_count, f" ({obstacle})")
        elif not self.can_collect(context, row_count):
            # The steps of a pipeline get other columns, so they are checked when it is fitted.
            for operator in map(create_operator, self._list_trained_parts()):
                if type(operator) is InMemoryOperator and not hasattr(operator.estimator, "steps"):
                    operator.check_memory(context, row_count)

    def learn(self, context: FitContext) -> FitGenerator[Any]:
        row_count = (yield ROW_COUNT).value
        self.check_memory(context, row_count)
        if self.can_collect(context, row_count):
            return (yield from self.fit_collected(context, row_count))
        return (yield NestedFitRequest(partial(self._fit_nested, context)))

    def _fit_nested(self, context: FitContext, rows: StepInput) -> FitResult:
        fitted = self.fit_parts(rows, replace(context, example=rows.example))
        return FitResult(fitted, _get_weakest([type(self).fidelity, *rows.fidelities]))

    def _list_trained_parts(self) -> list[Any]:
        parts = (part for part in self.list_parts() if hasattr(part, "fit"))
        return [part for part in parts if not isinstance(part, FrozenEstimator)]

    def _iter_final_operators(self) -> Iterator[Operator]:
        estimators = map(metadata.get_final_estimator, self._list_trained_parts())
        return (create_operator(item) for item in estimators if hasattr(item, "fit"))


def _get_weakest(fidelities: Iterable[Fidelity]) -> Fidelity:
    return max(fidelities, key=_FIDELITIES.index)


def learn_classes(rows: StepInput, context: FitContext) -> tuple[Array, Array]:
    """Return the sorted classes of `rows` and their row counts."""
    require_classes(context)
    return get_class_counts(rows.aggregate(LABEL_COUNTS))


def replace_target(batch: Batch, values: Array) -> Batch:
    """Return `batch` with the one- or two-dimensional `values` as its target."""
    if values.ndim == 2:
        return replace(batch, y=Table.from_array(values))
    return replace(batch, y=Table((values,), batch.target.names[:1], len(batch), "series"))


def encode_target(classes: Array, batch: Batch) -> Batch:
    """Replace each label by its index in `classes`, as `LabelEncoder` does."""
    return replace_target(batch, encode_labels(batch, classes))


def weigh_classes(rows: StepInput, class_weight: Mapping[Any, float] | None) -> StepInput:
    """Return `rows` with their weights multiplied by those of their classes."""
    return rows.map_metadata(partial(_weigh_batch, class_weight)) if class_weight else rows


def _weigh_batch(class_weight: Mapping[Any, float], batch: Batch) -> Batch:
    return replace(batch, weights=compute_row_weights(batch, True, class_weight))


def copy_input_attributes(source: Any, fitted: Any) -> None:
    """Give `fitted` the feature names and count of `source`, unless its class derives them."""
    for name in ("feature_names_in_", "n_features_in_"):
        if hasattr(source, name) and not hasattr(type(fitted), name):
            setattr(fitted, name, getattr(source, name))


@dataclass(frozen=True)
class AlignedResponse:
    """A kernel for a part's `method`, with a column for each of `classes` even if it saw fewer."""

    part: FittedPart
    method: str
    classes: Array | None = None

    def __call__(self, batch: Batch) -> Features:
        output = self.part.apply(self.method, batch)
        if self.classes is None or self.method in ("predict", "transform"):
            return output
        if len(known := self.part.estimator.classes_) == len(self.classes):
            return output
        indices, values = np.searchsorted(self.classes, known), features.to_numpy(output)
        return features.wrap(compat.align_classes(indices, values, len(self.classes), self.method))
