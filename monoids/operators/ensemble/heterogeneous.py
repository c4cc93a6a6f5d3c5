"""Operators for the voting and stacking ensembles, whose members are different estimators."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
from sklearn import ensemble
from sklearn.base import clone, is_classifier
from sklearn.dummy import DummyClassifier, DummyRegressor
from sklearn.frozen import FrozenEstimator

from foldwise.backends.columnar import features
from foldwise.backends.columnar.batch import Batch
from foldwise.backends.columnar.columns import Array
from foldwise.backends.columnar.features import Features
from foldwise.monoids.common.targets import require_one_target
from foldwise.monoids.meta import AlignedResponse, MetaOperator, encode_target, learn_classes
from foldwise.monoids.nested import FittedPart, StepInput
from foldwise.monoids.operator import FitContext, Kernel
from foldwise.monoids.registry import register


class EnsembleOperator(MetaOperator):
    """Base class for ensembles that train their members on the indices of the classes."""

    def list_parts(self) -> Sequence[Any]:
        return [member for _, member in self.estimator.estimators if member != "drop"]

    def fit_parts(self, rows: StepInput, context: FitContext) -> Any:
        self.estimator._validate_estimators()
        require_one_target(context.example)
        if not is_classifier(self.estimator):
            return self.fit_members(rows, context.example, None)
        classes, _ = learn_classes(rows, context)
        encoded = rows.map_metadata(partial(encode_target, classes))
        return self.fit_members(encoded, context.repeat_example(len(classes)), classes)

    def fit_members(self, rows: StepInput, dummy_batch: Batch, classes: Array | None) -> Any:
        """Return the fitted ensemble. `dummy_batch` has one row for each of `classes`."""
        raise NotImplementedError

    def replace_members(self, members: Sequence[Any]) -> list[tuple[str, Any]]:
        """Return the parameter `estimators`, with `members` for those that are not dropped."""
        remaining = iter(members)
        entries = self.estimator.estimators
        return [(name, old if old == "drop" else next(remaining)) for name, old in entries]


@register(ensemble.VotingClassifier, ensemble.VotingRegressor)
class VotingOperator(EnsembleOperator):
    """The members share passes and equal steps."""

    def fit_members(self, rows: StepInput, dummy_batch: Batch, classes: Array | None) -> Any:
        members = [part.estimator for part in rows.fit(*self.list_parts())]
        frozen = self.replace_members(list(map(FrozenEstimator, members)))
        fitted = self.fit_witness(dummy_batch, classes, estimators=frozen, n_jobs=None)
        fitted.estimators_ = members
        fitted.named_estimators_.update(self.replace_members(members))
        return fitted


@register(ensemble.StackingClassifier, ensemble.StackingRegressor)
class StackingOperator(EnsembleOperator):
    """The members share passes in all folds. Each pass of the final estimator predicts again from
    them, and the fold of each row takes one byte. A multilabel target is fitted in memory.
    """

    @classmethod
    def accepts(cls, estimator: Any) -> bool:
        return not isinstance(estimator.cv, str) and super().accepts(estimator)

    def find_obstacle(self, context: FitContext) -> str:
        if context.example.target.shape[1] > 1:
            return "it has several target columns"
        return super().find_obstacle(context)

    def fit_members(self, rows: StepInput, dummy_batch: Batch, classes: Array | None) -> Any:
        (template := clone(self.estimator))._validate_final_estimator()
        parts = rows.fit(*self.list_parts())
        fitted = self.fit_witness(
            dummy_batch,
            classes,
            estimators=self.replace_members([part.estimator for part in parts]),
            final_estimator=DummyRegressor() if classes is None else DummyClassifier(),
            cv="prefit",
        )
        indices = None if classes is None else np.arange(len(classes))

        def create_kernel(members: Sequence[FittedPart]) -> Kernel:
            pairs = zip(members, fitted.stack_method_, strict=True)
            responses = [AlignedResponse(member, method, indices) for member, method in pairs]
            return partial(_stack_responses, fitted, responses)

        folds = rows.split(fitted.cv, classes is not None)
        out_of_fold = folds.combine_kernels(list(map(create_kernel, folds.fit(*self.list_parts()))))
        stacked = rows.transform(create_kernel(parts), out_of_fold)
        fitted.final_estimator_ = stacked.fit(template.final_estimator_)[0].estimator
        return fitted


def _stack_responses(fitted: Any, responses: Sequence[Kernel], batch: Batch) -> Features:
    outputs = [features.to_numpy(response(batch)) for response in responses]
    X = features.to_native(batch.X) if fitted.passthrough else None
    return features.wrap(fitted._concatenate_predictions(X, outputs))
