"""The operator for random forests and extremely randomized trees."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
from sklearn import ensemble
from sklearn.base import clone, is_classifier
from sklearn.metrics import accuracy_score, r2_score

from foldwise.backends.columnar.batch import Batch
from foldwise.monoids.blocks import Blocks
from foldwise.monoids.registry import register
from foldwise.monoids.requests import FitRuntime
from foldwise.monoids.trees.averaging import AveragingOperator, OutOfBag, TreeInput
from foldwise.monoids.trees.operator import TrainingSet
from foldwise.monoids.trees.sampling import RowSample


@register(
    ensemble.ExtraTreesClassifier,
    ensemble.ExtraTreesRegressor,
    ensemble.RandomForestClassifier,
    ensemble.RandomForestRegressor,
)
class ForestOperator(AveragingOperator):
    """Each split is the best one among the node's drawn features, over all distinct values. The
    bootstrap samples are drawn per block, so the model has no `estimators_samples_`.
    `criterion="absolute_error"` is fitted in memory.
    """

    @classmethod
    def get_tree(cls, estimator: Any) -> Any:
        parameters = {name: getattr(estimator, name) for name in estimator.estimator_params}
        return clone(estimator.estimator).set_params(**parameters)

    def fit_dummy_data(self, batch: Batch, y: Any) -> Any:
        sampling = {"max_samples": None} if self.estimator.bootstrap else {}
        model = self.fit_witness(batch, y, n_estimators=1, max_depth=1, verbose=0, **sampling)
        model.estimators_[0].max_depth = model.max_depth
        return model

    def train(self, model: Any, data: TrainingSet, blocks: Blocks, runtime: FitRuntime) -> None:
        setting, seeds = model.class_weight, self.draw_seeds(model.n_estimators)
        is_balanced = setting == "balanced_subsample" and model.bootstrap
        if isinstance(setting, str):
            weights = [] if is_balanced else TreeInput(0, None).balance_classes(data, blocks)
        else:
            weights = data.format.compute_class_weights(setting)
        model._sample_weight, model._n_samples = None, data.row_count
        samples: Sequence[RowSample | None] = [None] * len(seeds)
        if model.bootstrap:
            model._n_samples_bootstrap, samples = self.draw_samples(data, blocks, weights, seeds)
            del model._n_samples  # or `estimators_samples_` would give other rows than were drawn
        create_input = partial(TreeInput, class_weights=weights, is_balanced=is_balanced)
        self.grow_trees(
            model, data, blocks, runtime, map(create_input, seeds, samples, strict=True)
        )

    def set_out_of_bag(self, model: Any, out_of_bag: OutOfBag) -> None:
        means = out_of_bag.sums
        means /= np.maximum(out_of_bag.counts, 1)[:, None, None]
        means = means[:, 0] if model.n_outputs_ == 1 else means.swapaxes(1, 2)
        if is_classifier(model):
            model.oob_decision_function_, predictions = means, means.argmax(axis=1)
        else:
            model.oob_prediction_ = predictions = means[:, 0]
        default_metric = accuracy_score if is_classifier(model) else r2_score
        metric = model.oob_score if callable(model.oob_score) else default_metric
        model.oob_score_ = metric(out_of_bag.targets.astype(float, copy=False), predictions)
