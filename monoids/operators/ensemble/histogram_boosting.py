"""The operator for `HistGradientBoostingClassifier` and `HistGradientBoostingRegressor`."""

import copy
from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from numbers import Integral
from typing import Any

import numpy as np
from sklearn import ensemble
from sklearn.base import clone, is_classifier

from foldwise.backends.columnar.batch import Batch, stack
from foldwise.backends.columnar.columns import Array
from foldwise.backends.runtime.isolation import run_isolated
from foldwise.monoids.common.boosting import count_all_rows
from foldwise.monoids.common.targets import require_one_target
from foldwise.monoids.fallback import IterativeOperator, estimate_collected_size
from foldwise.monoids.operator import FitContext, FitResult, Kernel
from foldwise.monoids.registry import register
from foldwise.monoids.requests import (
    AggregateRequest,
    FitGenerator,
    FitRuntime,
    ResumableFitRequest,
)
from foldwise.monoids.summaries.counts import ROW_COUNT
from foldwise.monoids.trees.histogram import row_roles
from foldwise.monoids.trees.histogram.binning import Binner
from foldwise.monoids.trees.histogram.prediction import create_bitmap_model
from foldwise.monoids.trees.histogram.rounds import Booster, Weighting
from foldwise.monoids.trees.inputs import InputFormat, request_input_format
from foldwise.monoids.trees.model_size import count_values
from foldwise.monoids.validation import Validation
from foldwise.storage.hashing.keys import compute_code_fingerprint

_MAX_ROWS_WITHOUT_STOPPING = 10_000
# A thread holds a block's bins three times while it encodes them. Small inputs take less.
_THREAD_BYTES, _THREAD_VALUE_BYTES = 130_000_000, 64
# In memory, each row has a score, a gradient and a hessian per class, and copies of them.
_CLASS_BYTES = 32


@register(ensemble.HistGradientBoostingClassifier, ensemble.HistGradientBoostingRegressor)
class HistGradientBoostingOperator(IterativeOperator):
    """The bins, the early-stopping split and the trees are scikit-learn's, up to rounding, which
    can decide a tie. Reproducing the split takes 8 bytes per row for a moment, or 56 with weights
    or a scorer. If that exceeds the budget, other random rows are drawn, and the fidelity is
    equivalent. A loss object is fitted in memory.
    """

    fidelity = "exact"
    min_passes, max_passes = 3, 5
    is_memory_bounded = False
    allows_reordering = uses_validation = True

    @classmethod
    def accepts(cls, estimator: Any) -> bool:
        return isinstance(estimator.loss, str)

    def can_collect(self, context: FitContext, row_count: int) -> bool:
        row_count = count_all_rows(context, row_count)
        scores = _CLASS_BYTES * row_count * count_values(self.estimator, context.example)
        return super().can_collect(
            replace(context, memory_limit=context.memory_limit - scores), row_count
        )

    def learn(self, context: FitContext) -> FitGenerator[Any]:
        self.estimator._validate_params()
        if context.validation and self.estimator.early_stopping is False:
            raise ValueError("validation= needs early_stopping='auto' or True, got False.")
        row_count = (yield ROW_COUNT).value
        if not self.can_collect(context, row_count):
            return (yield from self._fit_blocks(context, row_count))
        if not context.validation:
            return (yield from self.fit_collected(context, row_count))
        fit = partial(_fit_with_validation, self.estimator, context.validation)
        memory = estimate_collected_size(context.example, count_all_rows(context, row_count))
        return FitResult((yield ResumableFitRequest(fit, memory, collected=True)), "in-memory")

    def make_kernel(self, fitted: Any, method: str, example: Batch) -> Kernel | None:
        return partial(self.apply_estimator, create_bitmap_model(fitted), method)

    def _fit_blocks(self, context: FitContext, row_count: int) -> FitGenerator[FitResult]:
        require_one_target(context.example)
        input_format = yield from request_input_format(self.estimator, context)
        model = self._fit_dummy_data(context, input_format, row_count)
        validation, test_size = context.validation or Validation(), None
        if model.do_early_stopping_ and not context.validation:
            test_size = model.validation_fraction
        is_costly = (
            context.is_weighted or getattr(model, "class_weight", None) or model.scoring != "loss"
        )
        row_size = row_roles.ROW_BYTES + row_roles.EXTRA_ROW_BYTES * bool(is_costly)
        is_exact = row_size * row_count <= context.memory_limit
        options = {"input_format": replace(input_format, categories={}), "validation": validation}
        lifts = [row_roles.count_training_rows, *[row_roles.list_training_rows] * is_exact]
        totals, *rows = yield tuple(
            AggregateRequest(lift, options, "source", True) for lift in lifts
        )
        counts, weights = totals.value
        setting = getattr(model, "class_weight", None)
        class_weights = input_format.with_class_indices().compute_class_weights(setting, [counts])
        roles: row_roles.DrawnRoles | row_roles.HashedRoles
        if is_exact:
            roles = row_roles.draw_roles(model, rows.pop().items, class_weights, test_size)
        else:
            if test_size is not None:
                validation = Validation(
                    test_size / (row_count if isinstance(test_size, Integral) else 1)
                )
            total_weight = (weights * (class_weights[0] if class_weights else 1)).sum()
            rates = row_roles.BIN_SAMPLE_ROWS / total_weight, row_roles.SCORED_ROWS / counts.sum()
            roles = row_roles.HashedRoles(validation, input_format, class_weights, *rates)
        is_numeric = ~np.isin(np.arange(context.width), list(input_format.categories))
        uses_all_rows = isinstance(roles, row_roles.DrawnRoles) and roles.sample_ids is None
        uses_weights = uses_all_rows and bool(class_weights or input_format.is_weighted)
        columns = is_numeric.argsort(kind="stable")
        binner = Binner(
            input_format, roles, columns, model.max_bins, row_count, uses_weights, class_weights
        )
        fit = partial(_train_model, model, binner, class_weights, context.validation)
        value_count = count_all_rows(context, row_count) * context.width
        memory = min(_THREAD_BYTES, _THREAD_VALUE_BYTES * value_count)
        fitted = yield ResumableFitRequest(fit, memory, thread_memory=memory)
        return FitResult(fitted, "exact" if is_exact else "equivalent")

    def _fit_dummy_data(
        self, context: FitContext, input_format: InputFormat, row_count: int
    ) -> Any:
        batch, y = input_format.make_dummy_data(context.example)
        # One tree without a split, which leaves the random generator unused.
        parameters = {
            "max_iter": 1,
            "min_samples_leaf": len(batch),
            "early_stopping": False,
            "verbose": 0,
        }
        model = self.fit_witness(batch, y, **parameters)
        model._bin_mapper.max_n_threads = None  # or the machine would be part of the cache key
        is_large = row_count > _MAX_ROWS_WITHOUT_STOPPING or context.validation is not None
        model.do_early_stopping_ = (
            is_large if model.early_stopping == "auto" else model.early_stopping
        )
        model._use_validation_data |= context.validation is not None
        if context.is_weighted:
            model._fitted_with_sw = True
            model._loss = model._get_loss(sample_weight=np.ones(1))
        return model


def _train_model(
    template: Any,
    binner: Binner,
    class_weights: list[Array],
    validation: Validation | None,
    _: Iterable[Batch],
    runtime: FitRuntime,
) -> Any:
    model = copy.deepcopy(template)
    mapper, key = model._bin_mapper, compute_code_fingerprint(binner).key
    find_thresholds = partial(runtime.checkpoints.compute, "bins", binner.find_thresholds, runtime)
    mapper.bin_thresholds_ = runtime.share(key, find_thresholds)
    bin_counts = np.fromiter(map(len, mapper.bin_thresholds_), np.uint32)
    mapper.n_bins_non_missing_ = bin_counts + (mapper.is_categorical_ == 0)
    create_encoder = partial(binner.create_encoder, mapper, model.n_trees_per_iteration_)
    blocks = validation_blocks = runtime.create_blocks(create_encoder(False))
    if validation and validation.data_key:
        validation_blocks = runtime.create_blocks(create_encoder(True), runtime.validation_batches)
    # `fit` applies `class_weight` to its own split, but not to `X_val`.
    weightings = Weighting(class_weights), Weighting([] if validation else class_weights)
    model._in_fit = True  # a scorer passes binned rows to the model
    Booster(model, blocks, validation_blocks, weightings, runtime).train()
    del model._in_fit
    return model


def _fit_with_validation(
    estimator: Any, validation: Validation, batches: Iterable[Batch], runtime: FitRuntime
) -> Any:
    [batch] = batches
    if validation.data_key:
        parts, size = [], 0
        for part in runtime.validation_batches:
            parts.append(part)
            runtime.check_memory(size := size + part.nbytes)
        held_out = stack(parts)
    else:
        mask = validation.get_mask(batch)
        if is_classifier(estimator):  # `fit` rejects a class that only `y_val` has
            mask &= np.isin(batch.labels.codes, batch.labels.codes[~mask])
        batch, held_out = batch.take(np.flatnonzero(~mask)), batch.take(np.flatnonzero(mask))
    return run_isolated(_fit_rows, estimator, batch, held_out)


def _fit_rows(estimator: Any, batch: Batch, held_out: Batch) -> Any:
    X_val, y_val = held_out.native()
    validation = {"X_val": X_val, "y_val": y_val, "sample_weight_val": held_out.weights}
    return clone(estimator).fit(*batch.native(), batch.weights, **validation)
