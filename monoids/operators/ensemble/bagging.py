"""The operator for bagging of decision trees."""

from typing import Any

import numpy as np
from sklearn import ensemble
from sklearn.base import is_classifier
from sklearn.metrics import accuracy_score, r2_score

from foldwise.backends.columnar.batch import Batch
from foldwise.monoids.blocks import Blocks
from foldwise.monoids.compat import sklearn as compat
from foldwise.monoids.registry import register
from foldwise.monoids.requests import FitRuntime
from foldwise.monoids.trees.averaging import AveragingOperator, OutOfBag, TreeInput
from foldwise.monoids.trees.operator import TrainingSet, is_numeric_tree


@register(ensemble.BaggingClassifier, ensemble.BaggingRegressor)
class BaggingOperator(AveragingOperator):
    """Bagging of decision trees, which grow as in a forest, so the model has no
    `estimators_samples_`. Any other base estimator is fitted in memory, and so are a tree with
    `categorical_features` and weighted rows with `bootstrap=False`.
    """

    @classmethod
    def accepts(cls, estimator: Any) -> bool:
        return is_numeric_tree(cls.get_tree(estimator), estimator)

    @classmethod
    def get_tree(cls, estimator: Any) -> Any:
        return estimator._get_estimator()

    def fit_dummy_data(self, batch: Batch, y: Any) -> Any:
        oob_score = self.estimator.oob_score and not self.estimator.bootstrap  # which is an error
        parameters = {"n_estimators": 1, "max_samples": None, "n_jobs": None, "verbose": 0}
        return self.fit_witness(batch, y, oob_score=oob_score, **parameters)

    def train(self, model: Any, data: TrainingSet, blocks: Blocks, runtime: FitRuntime) -> None:
        seeds = self.draw_seeds(model.n_estimators)
        model._seeds = np.array(seeds)
        model._max_samples, samples = self.draw_samples(data, blocks, [], seeds)
        del model._n_samples  # or `estimators_samples_` would give other rows than were drawn
        options = model.bootstrap_features, model.n_features_in_, model._max_features
        subsets = [compat.generate_indices(np.random.RandomState(seed), *options) for seed in seeds]
        model.estimators_features_ = subsets
        encoded_format = data.format.with_class_indices()
        weights = encoded_format.compute_class_weights(model.estimator_.class_weight)
        inputs = (
            TreeInput(seed, sample, tree_weights=weights, columns=columns)
            for seed, sample, columns in zip(seeds, samples, subsets, strict=True)
        )
        self.grow_trees(model, data, blocks, runtime, inputs)

    def set_out_of_bag(self, model: Any, out_of_bag: OutOfBag) -> None:
        sums, counts, targets = out_of_bag.sums[:, 0], out_of_bag.counts, out_of_bag.targets
        if is_classifier(model):
            model.oob_score_ = accuracy_score(targets, sums.argmax(axis=1))
            with np.errstate(invalid="ignore"):
                model.oob_decision_function_ = np.divide(sums, counts[:, None], out=sums)
        else:
            model.oob_prediction_ = sums[:, 0] / np.maximum(counts, 1)
            model.oob_score_ = r2_score(targets, model.oob_prediction_)
