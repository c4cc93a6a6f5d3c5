"""The steps that a ColumnTransformer or FeatureUnion adds: column selection and concatenation."""

import copy
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import numpy as np
import pandas as pd
from sklearn.compose import ColumnTransformer, make_column_selector
from sklearn.frozen import FrozenEstimator
from sklearn.pipeline import FeatureUnion

from foldwise.backends.columnar import features
from foldwise.backends.columnar.batch import Batch
from foldwise.backends.columnar.features import Features
from foldwise.backends.columnar.table import Table
from foldwise.monoids.common.schema_proxy import SchemaProxy
from foldwise.monoids.operator import FitContext, Kernel, StatelessOperator, suppress_warnings
from foldwise.monoids.requests import FitGenerator
from foldwise.monoids.summaries.counts import NNZ_COUNT

REMAINDER = -1


@dataclass(frozen=True)
class ColumnSelection:
    """Columns by name, since a batch may omit unused ones. `is_scalar` selects a Series."""

    names: tuple[Hashable, ...]
    is_scalar: bool = False


class ColumnSelector(StatelessOperator):
    """Selects the columns of one ColumnTransformer branch. `estimator` lists all selectors."""

    algebra = "affine"

    def __init__(self, selectors: Sequence[Any], branch: int) -> None:
        super().__init__(selectors)
        self.branch = branch

    def learn(self, context: FitContext) -> FitGenerator[Any]:
        yield from ()
        X = context.example.X
        names = X.names if isinstance(X, Table) else range(context.width)
        branches = [(str(index), "drop", selector) for index, selector in enumerate(self.estimator)]
        probe = ColumnTransformer(branches).fit(features.to_native(X))
        name = "remainder" if self.branch == REMAINDER else str(self.branch)
        positions = probe._transformer_to_input_indices[name]
        is_scalar = self.branch != REMAINDER and np.isscalar(probe.transformers_[self.branch][2])
        return ColumnSelection(tuple(names[position] for position in positions), is_scalar)

    def apply_estimator(self, fitted: ColumnSelection, method: str, *inputs: Batch) -> Features:
        X = inputs[0].X
        if not isinstance(X, Table):
            X = features.take_columns(X, np.array(fitted.names, np.intp))
        elif X.form == "array":
            X = replace(X.select(fitted.names), names=tuple(range(len(fitted.names))))
        else:
            X = X.select(fitted.names)
        return replace(features.to_table(X), form="series") if fitted.is_scalar else X


class FittedColumnSelector(ColumnSelector):
    """Selects the columns of one branch of a pretrained ColumnTransformer."""

    def __init__(self, fitted: Any, name: str, columns: Any) -> None:
        positions = fitted._transformer_to_input_indices[name]
        names = getattr(fitted, "feature_names_in_", np.empty(0))
        selected = names[positions].tolist() if len(names) else None
        self.estimator = positions, selected, np.isscalar(columns)

    def get_required_columns(self, names: Sequence[Hashable]) -> Sequence[Hashable]:
        return [names[position] for position in self.estimator[0]]

    def learn(self, context: FitContext) -> FitGenerator[Any]:
        yield from ()
        positions, names, is_scalar = self.estimator
        X = context.example.X
        if isinstance(X, Table) and (names is None or X.form == "array"):
            names = [X.names[position] for position in positions]
        return ColumnSelection(tuple(names if isinstance(X, Table) else positions), is_scalar)


class EmptyBranchOperator(StatelessOperator):
    """A step in a branch that has no input columns, which scikit-learn leaves unfitted."""

    algebra = "affine"

    def learn(self, context: FitContext) -> FitGenerator[Any]:
        yield from ()
        return self.estimator

    def apply_estimator(self, fitted: Any, method: str, *inputs: Batch) -> Features:
        return inputs[0].X


@dataclass(frozen=True)
class Branch:
    """A fitted branch: its estimator (None for passthrough) and its output for the example."""

    name: str
    estimator: Any
    template: Features
    nnz_bounds: tuple[int, int] | None


class ConcatenateOperator(StatelessOperator):
    """Concatenates branch outputs and builds the fitted ColumnTransformer or FeatureUnion.

    `example` is the container's input, from which scikit-learn derives the output names and dtypes.
    """

    algebra = "affine"

    def __init__(
        self,
        estimator: Any,
        branches: Sequence[Branch] = (),
        example: Any = None,
        frozen: bool = False,
    ) -> None:
        super().__init__(estimator)
        self._branches, self._example, self._frozen = branches, example, frozen
        self._latest: tuple[Any, Features] = None, np.empty(0)
        self._weights = [(estimator.transformer_weights or {}).get(part.name) for part in branches]

    def learn(self, context: FitContext) -> FitGenerator[Any]:
        if self._frozen:
            return self.estimator
        fitted = self._fit_container()
        has_sparse = any(features.is_sparse(branch.template) for branch in self._branches)
        if isinstance(fitted, ColumnTransformer) and has_sparse:
            low, high = self._get_density_bounds()
            if low < fitted.sparse_threshold <= high:
                nnz, element_count = (yield NNZ_COUNT).value
                low = nnz / element_count
            fitted.sparse_output_ = bool(low < fitted.sparse_threshold)
        return fitted

    def apply_estimator(self, fitted: Any, method: str, *inputs: Batch) -> Features:
        if self._latest[0] is not fitted:
            container = copy.copy(fitted)
            _, attribute = _get_branch_attributes(fitted)
            entries = _replace_estimators(getattr(fitted, attribute), self._freeze_branches())
            vars(container).update({"n_jobs": None, attribute: entries})
            self._latest = fitted, super().apply_estimator(container, method, self._example)
        return self._latest[1]

    def get_fingerprint_state(self, fitted: Any) -> Any:
        output = self.apply_estimator(fitted, "transform")
        if isinstance(output, Table):
            return self._weights, output.names, output.form, output.dtype
        return self._weights, str(output.dtype), features.is_sparse(output)

    def make_kernel(self, fitted: Any, method: str, example: Batch) -> Kernel | None:
        return partial(_join, self._weights)

    def _freeze_branches(self) -> dict[str, _PrecomputedBranch]:
        branches = (part for part in self._branches if part.estimator is not None)
        return {part.name: _PrecomputedBranch(part.estimator, part.template) for part in branches}

    def _fit_container(self) -> Any:
        """Call the container's `fit` on the example, with its branches temporarily frozen."""
        frozen = self._freeze_branches()
        trained = {name: branch.estimator for name, branch in frozen.items()}
        fitted = copy.copy(self.estimator)
        fitted.n_jobs, fitted.verbose = None, False
        is_union = isinstance(fitted, FeatureUnion)
        attribute, fitted_attribute = _get_branch_attributes(fitted)
        setattr(fitted, attribute, _replace_estimators(getattr(fitted, attribute), frozen))
        if not is_union:
            fitted.remainder = frozen.get("remainder", fitted.remainder)
        with suppress_warnings():
            fitted.fit(*self._example.native())
        restored = _replace_estimators(getattr(fitted, fitted_attribute), trained)
        vars(fitted).update(self.estimator.get_params(deep=False), **{fitted_attribute: restored})
        if not is_union:
            fitted._remainder = ("remainder", fitted.remainder, fitted._remainder[2])
        return fitted

    def _get_density_bounds(self) -> tuple[float, float]:
        """Bound the output density. Usually the bounds decide `sparse_output_` without a pass."""
        low = high = total = 0
        for branch in self._branches:
            width, is_sparse = branch.template.shape[1], features.is_sparse(branch.template)
            bounds = (branch.nnz_bounds or (0, width)) if is_sparse else (width, width)
            low, high, total = low + bounds[0], high + bounds[1], total + width
        return np.divide(low, total), np.divide(high, total)


class _PrecomputedBranch(FrozenEstimator):
    """A fitted branch whose `transform` returns its precomputed `output` for the example."""

    def __init__(self, estimator: Any, output: Features) -> None:
        super().__init__(estimator)
        self.output = output

    def fit(self, X: Any, y: Any = None) -> Self:
        # FrozenEstimator.fit rejects a transformer that has no fitted attributes.
        return self

    def transform(self, X: Any) -> Any:
        return features.to_native(self.output)


def _get_branch_attributes(container: Any) -> tuple[str, str]:
    """Return the names of the attributes that hold the unfitted and the fitted branches."""
    if isinstance(container, FeatureUnion):
        return "transformer_list", "transformer_list"
    return "transformers", "transformers_"


def _replace_estimators(entries: Sequence[Any], estimators: Mapping[str, Any]) -> list[Any]:
    return [(name, estimators.get(name, old), *rest) for name, old, *rest in entries]


def _join(weights: Sequence[float | None], *inputs: Batch) -> Features:
    parts = [
        batch.X if weight is None else features.to_numeric_matrix(batch.X) * weight
        for batch, weight in zip(inputs, weights, strict=True)
    ]
    return features.join([part for part in parts if part.shape[1]] or parts)


def is_value_dependent(selector: Any, example: pd.DataFrame | None) -> bool:
    """Return whether a column `selector` reads values, so that a few rows cannot resolve it."""
    if not callable(selector) or type(selector) is make_column_selector:
        return False
    function: Callable[[Any], Any] = selector
    try:
        function(SchemaProxy(example))
    except Exception:
        return True
    return False
