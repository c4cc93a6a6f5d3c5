"""Conversion of nested scikit-learn estimators to the paper's graph of steps, and back."""

import copy
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, SupportsIndex

from sklearn.base import clone
from sklearn.compose import ColumnTransformer
from sklearn.frozen import FrozenEstimator
from sklearn.model_selection import GridSearchCV, RandomizedSearchCV
from sklearn.pipeline import FeatureUnion, Pipeline

from foldwise.backends.columnar import features
from foldwise.backends.columnar.table import Table
from foldwise.backends.errors import FoldwiseError
from foldwise.monoids.common import composition
from foldwise.monoids.common.metadata import get_parameters
from foldwise.monoids.fallback import PretrainedOperator
from foldwise.monoids.meta import MetaOperator
from foldwise.monoids.operator import FitContext, Operator
from foldwise.monoids.registry import create_fallback_operator, create_operator
from foldwise.monoids.requests import FitGenerator
from foldwise.storage.hashing.keys import combine_keys, compute_fingerprint

#: The name, estimator and column selector of each branch.
type _BranchEntries = list[tuple[str, Any, Any]]
MAX_DEPTH = 32
MAX_PATH_LENGTH = 128


@dataclass(eq=False)
class Step:
    """A node of the pipeline. `name` is its path for `set_params`; tasks call it by `label`."""

    name: str
    label: str
    operator: Operator
    inputs: tuple[Step, ...] = ()
    #: For a concatenation: the common input of its branches, and each branch by name.
    branch_input: Step | None = None
    branches: Sequence[tuple[str, PlannedEstimator]] = ()
    frozen: bool = False
    has_consumers: bool = False
    #: In a nested fit: every task gets the output of the step's training kernel.
    is_replayed: bool = False

    @cached_property
    def depth(self) -> int:
        return max((step.depth + 1 for step in self.inputs), default=0)

    @cached_property
    def upstream(self) -> tuple[Step, ...]:
        """This step and its ancestors, in topological order."""
        return (*dict.fromkeys(step for parent in self.inputs for step in parent.upstream), self)

    @cached_property
    def depends_on_training(self) -> bool:
        """Whether the output depends on which rows were trained on."""
        return self.operator.requires_fit or any(step.depends_on_training for step in self.inputs)

    def __reduce_ex__(self, protocol: SupportsIndex) -> str | tuple[Any, ...]:
        return "INP" if self is INP else super().__reduce_ex__(protocol)  # one INP on executors too

    def __repr__(self) -> str:
        return self.label

    def __str__(self) -> str:
        return f"Step {self.name!r} ({self.label})" if self.name else self.label


INP = Step("", "INP", PretrainedOperator(Operator(None)))


@dataclass(frozen=True)
class PlannedEstimator:
    """A user's estimator as steps. `assemble(get_fitted)` rebuilds it from the fitted steps."""

    output: Step
    assemble: Callable[[Callable[[Step], Any]], Any]
    #: The step whose output is the estimator's input.
    root: Step = INP


@dataclass
class Plan:
    """The steps of one or more pipelines. Equal steps on equal inputs are merged.

    `head` contains the first raw rows. `seed` determines each `random_state` that is None. With
    `prefers_partial_fit`, a meta-estimator that has `partial_fit` is trained by that method.
    """

    head: Table
    seed: int = 0
    prefers_partial_fit: bool = False
    _steps: dict[Any, Step] = field(default_factory=dict)
    _label_counts: Counter[str] = field(default_factory=Counter)

    def add_estimator(
        self, estimator: Any, fitted: bool = False, parent: Step = INP
    ) -> PlannedEstimator:
        """Add the steps of `estimator`, which is not modified. If `fitted`, they are not trained."""
        if not hasattr(estimator, "fit"):
            raise FoldwiseError(f"{estimator!r:.80} is not a scikit-learn estimator or pipeline.")
        _check_nesting(estimator, MAX_DEPTH)
        planned = self._add_steps(estimator if fitted else clone(estimator), parent, "", fitted)
        return replace(planned, root=parent)

    def add_or_defer(self, estimator: Any, parent: Step = INP) -> PlannedEstimator:
        """Add a search candidate. Invalid parameters raise only when it is trained."""
        try:
            return self.add_estimator(estimator, parent=parent)
        except (TypeError, ValueError) as error:
            step = Step("", type(estimator).__name__, _InvalidOperator(error), (INP,))
            return PlannedEstimator(step, lambda _: estimator)

    def _add_steps(self, estimator: Any, parent: Step, name: str, frozen: bool) -> PlannedEstimator:
        cls = type(estimator)
        if estimator is None or isinstance(estimator, str):
            return PlannedEstimator(parent, lambda _: estimator)
        if cls is FrozenEstimator:
            output = self._add_steps(estimator.estimator, parent, name, True).output
            return PlannedEstimator(output, lambda _: estimator)
        if not frozen and hasattr(estimator, "_parameter_constraints"):
            estimator._validate_params()
        if cls is Pipeline:
            return self._add_pipeline(estimator, parent, name, frozen)
        if cls is FeatureUnion:
            entries = [(entry, inner, None) for entry, inner in estimator.transformer_list]
            return self._add_branches(estimator, entries, parent, name, frozen)
        if cls is ColumnTransformer and (entries := self._get_column_entries(estimator, frozen)):
            return self._add_branches(estimator, entries, parent, name, frozen)
        if frozen and cls in (GridSearchCV, RandomizedSearchCV) and estimator.refit:
            output = self._add_steps(estimator.best_estimator_, parent, name, True).output
            return PlannedEstimator(output, lambda _: estimator)
        operator = self._create_operator(estimator)
        if frozen:
            operator = PretrainedOperator(operator)
        elif operator.uses_random_state:
            operator = self._create_operator(self._seed_estimator(estimator, name))
        step = self._add_step(name, cls.__name__, operator, (parent,))
        return PlannedEstimator(step, lambda get_fitted: get_fitted(step))

    def _create_operator(self, estimator: Any) -> Operator:
        operator = create_operator(estimator)
        is_replaced = self.prefers_partial_fit and isinstance(operator, MetaOperator)
        return create_fallback_operator(estimator) if is_replaced else operator

    def _add_pipeline(
        self, pipeline: Any, parent: Step, name: str, frozen: bool
    ) -> PlannedEstimator:
        pipeline._validate_steps()
        children = []
        for entry, inner in pipeline.steps:
            child = self._add_steps(inner, parent, _join_path(name, entry), frozen)
            children.append((entry, child))
            parent = child.output

        def assemble(get_fitted: Callable[[Step], Any]) -> Any:
            result = copy.copy(pipeline)
            result.steps = [(entry, child.assemble(get_fitted)) for entry, child in children]
            return result

        return PlannedEstimator(parent, assemble)

    def _get_column_entries(self, transformer: Any, frozen: bool) -> _BranchEntries:
        """Return the branches of `transformer`, or none if the selection needs all rows."""
        if frozen:
            return [
                (name, inner, composition.FittedColumnSelector(transformer, name, selection))
                for name, inner, selection in transformer.transformers_
                if len(transformer._transformer_to_input_indices[name])
            ]
        transformer._validate_transformers()
        selections = [selection for _, _, selection in transformer.transformers]
        head = features.to_native(self.head)
        if any(composition.is_value_dependent(selection, head) for selection in selections):
            return []
        remainder = composition.REMAINDER, ("remainder", transformer.remainder)
        entries = [*enumerate(transformer.transformers), remainder]
        create_selector = partial(composition.ColumnSelector, selections)
        return [(name, inner, create_selector(key)) for key, (name, inner, *_) in entries]

    def _add_branches(
        self, composite: Any, entries: _BranchEntries, parent: Step, name: str, frozen: bool
    ) -> PlannedEstimator:
        branches = []
        for entry, inner, selector in entries:
            if not (isinstance(inner, str) and inner == "drop"):
                path = _join_path(name, entry)
                root = self._add_step(path, "Columns", selector, (parent,)) if selector else parent
                branches.append((entry, self._add_steps(inner, root, path, frozen)))
        if not branches:
            raise FoldwiseError(f"Step {name!r} drops every column; add a transformer.")
        inputs = tuple(child.output for _, child in branches)
        operator = composition.ConcatenateOperator(composite, frozen=frozen)
        step = self._add_step(name, type(composite).__name__, operator, inputs)
        step.branch_input, step.branches, step.frozen = parent, branches, frozen
        return PlannedEstimator(step, lambda get_fitted: get_fitted(step))

    def _add_step(
        self, name: str, label: str, operator: Operator, inputs: tuple[Step, ...]
    ) -> Step:
        key = compute_fingerprint(operator), inputs
        if key not in self._steps:
            self._label_counts[label] += 1
            count = self._label_counts[label]
            unique_label = label if count == 1 else f"{label}#{count}"
            self._steps[key] = Step(name, unique_label, operator, inputs)
            for step in inputs:
                step.has_consumers = True
        if self._steps[key].depth > MAX_PATH_LENGTH:
            raise FoldwiseError(
                f"The pipeline has more than {MAX_PATH_LENGTH} steps in a row; merge some."
            )
        return self._steps[key]

    def _seed_estimator(self, estimator: Any, path: str) -> Any:
        """Set each unset `random_state` from `path`, so that equal steps get different seeds."""
        unset = (name for name, value in get_parameters(estimator).items() if value is None)
        unseeded = (name for name in unset if name.rpartition("__")[2] == "random_state")
        seeds = {name: int(combine_keys(self.seed, path, name), 16) % 2**31 for name in unseeded}
        return estimator.set_params(**seeds) if seeds else estimator


class _InvalidOperator(Operator):
    def learn(self, context: FitContext) -> FitGenerator[Any]:
        raise self.estimator


def _join_path(outer: str, inner: str) -> str:
    return f"{outer}__{inner}" if outer else inner


def _check_nesting(estimator: Any, max_depth: int) -> None:
    if max_depth < 0:
        raise FoldwiseError(
            f"The pipeline is nested more than {MAX_DEPTH} levels deep; flatten it."
        )
    for attribute in ("steps", "transformers", "transformer_list"):
        for _, inner, *_ in getattr(estimator, "__dict__", {}).get(attribute, ()):
            _check_nesting(inner, max_depth - 1)
