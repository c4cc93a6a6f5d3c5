"""The operator for LightGBM's estimators, which bins the rows batch by batch."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import lightgbm
import numpy as np
from scipy import sparse
from sklearn.base import clone, is_classifier

from foldwise.backends.columnar import features
from foldwise.backends.columnar.batch import Batch
from foldwise.backends.columnar.columns import Array
from foldwise.backends.errors import BudgetError
from foldwise.backends.runtime import allocator
from foldwise.monoids.common.boosting import BoostingConfig, BoostingOperator, recode_categories
from foldwise.monoids.common.boosting_rounds import RoundMonitor
from foldwise.monoids.common.lightgbm_prediction import create_bitmap_model
from foldwise.monoids.common.lightgbm_resume import Continuation, is_random
from foldwise.monoids.common.lightgbm_rounds import (
    get_parameter,
    get_stopping_rounds,
    truncate_model,
)
from foldwise.monoids.common.targets import compute_class_weights, encode_labels, get_weights
from foldwise.monoids.compat import lightgbm as compat
from foldwise.monoids.operator import FitContext, Kernel, suppress_warnings
from foldwise.monoids.registry import register
from foldwise.monoids.requests import FitRuntime
from foldwise.monoids.summaries.counts import LABEL_COUNTS, ROW_COUNT, count_labels
from foldwise.storage.hashing.keys import compute_fingerprint

# Measured bytes: per row, per row and output, per stored sparse value and per sampled value.
_ROW_BYTES, _OUTPUT_BYTES, _SPARSE_BYTES, _SAMPLE_BYTES = 38, 16, 20, 28
# Of `_SAMPLE_BYTES`, those that are allocated after the sample has been read.
_SAMPLE_COPY_BYTES = 16
# A sparse bin loads 8 bytes for up to 30% of its rows, instead of one byte for each.
_LOADING_BYTES = 2
# The parameters that LightGBM reads while it builds a dataset.
_BINNING_PARAMETERS = """
    bin_construct_sample_cnt categorical_feature data_random_seed device_type enable_bundle
    feature_pre_filter force_row_wise forcedbins_filename group_column header ignore_column
    is_enable_sparse label_column max_bin max_bin_by_feature min_data_in_bin min_data_in_leaf
    pre_partition precise_float_parser seed tree_learner two_round use_missing weight_column
    zero_as_missing
"""


@register(lightgbm.LGBMClassifier, lightgbm.LGBMRegressor)
class LightGBMOperator(BoostingOperator):
    """The binned rows, at one byte per value, and the gradients of all rows stay in memory. The bin
    edges come from the same rows that LightGBM would sample in memory. Categorical columns take one
    more pass. With `linear_tree`, which needs the raw values, it is fitted in memory.
    """

    min_passes, max_passes = 2, 3

    def __init__(self, estimator: Any) -> None:
        super().__init__(estimator)
        if estimator.class_weight:  # a regressor also weights each distinct target value
            self.prefetch_requests = ROW_COUNT, LABEL_COUNTS

    @property
    def supports_batches(self) -> bool:
        return not get_parameter(self.estimator.get_params(), "linear_tree", False)

    @property
    def has_prefixes(self) -> bool:
        params = self.estimator.get_params()
        has_alias = len(params.keys() & compat.ConfigAliases.get("num_iterations")) > 1
        return not (has_alias or get_parameter(params, "boosting", "") == "dart")

    def truncate(self, fitted: Any, count: int) -> Any:
        return truncate_model(fitted, count, is_random(self.estimator.get_params()))

    def make_kernel(self, fitted: Any, method: str, example: Batch) -> Kernel | None:
        return partial(self.apply_estimator, create_bitmap_model(fitted), method)

    def get_stopping_rule(self) -> str | None:
        rounds = get_stopping_rounds(self.estimator.get_params())
        return f"early_stopping_round={rounds!r}" if rounds else None

    def get_sharing_key(self) -> str:
        params, model = self.estimator.get_params(), self.estimator
        settings = {name: get_parameter(params, name, None) for name in _BINNING_PARAMETERS.split()}
        return compute_fingerprint(type(model), model.class_weight, settings)

    def train(self, config: BoostingConfig, batches: Iterable[Batch], runtime: FitRuntime) -> Any:
        model, split = _fit_dummy_data(config), config.split
        params = _get_training_parameters(config, model)
        continuation = Continuation(params, model.n_estimators, RoundMonitor(runtime))
        inputs = [split.select_training(batches)]
        if split.validation:
            inputs.append(split.select_validation(batches, runtime))
        # One entry at most, so that the bins of other parameters do not add to the memory in use.
        cache = runtime.share(LightGBMOperator, dict)
        if (key := (self.get_sharing_key(), config.example.weights is None)) not in cache:
            cache.clear()
            cache[key] = _build_datasets(config, inputs, params, runtime)
        datasets = cache[key]
        if booster := continuation.init_model:
            output_count = booster.num_model_per_iteration()
            try:  # initial scores add 8 bytes per output to `estimate_library_memory`
                row_bytes = _ROW_BYTES + (_OUTPUT_BYTES + 8) * output_count
                runtime.check_memory((split.training_count + split.validation_count) * row_bytes)
            except BudgetError:
                continuation.discard_checkpoint()
            else:
                cache.clear()  # other fits must not start from these scores
                for dataset, rows in zip(datasets, inputs, strict=True):
                    scores = _predict_raw_scores(booster, config, rows, dataset.num_data())
                    compat.set_initial_scores(dataset, scores)
        training_set, *validation_sets = datasets
        training_set.set_feature_name(model.feature_name_)
        training_set.pandas_categorical = model.booster_.pandas_categorical
        allocator.release_free_memory()  # LightGBM cannot reuse the pages that reading has freed
        trained_booster = lightgbm.train(
            params,
            training_set,
            model.n_estimators,
            validation_sets,
            init_model=continuation.init_model,
            callbacks=continuation.callbacks,
        )
        compat.set_booster(model, trained_booster, continuation.log.evals_result)
        return model

    def fit_rows(self, batch: Batch, held_out: Batch | None, monitor: RoundMonitor) -> Any:
        model = clone(self.estimator)
        continuation = Continuation(model.get_params(), model.n_estimators, monitor)
        arguments = {"init_model": continuation.init_model, "callbacks": continuation.callbacks}
        if held_out:
            X, y = held_out.native()
            if is_classifier(model):  # `fit` encodes the labels of `y`, but not those of `eval_y`
                y = encode_labels(held_out, count_labels(batch).to_sorted()[0])
            arguments |= {"eval_X": X, "eval_y": y, "eval_sample_weight": [held_out.weights]}
        model.fit(*batch.native(), sample_weight=batch.weights, **arguments)
        compat.set_booster(model, model.booster_, continuation.log.evals_result)
        return model

    def can_collect(self, context: FitContext, row_count: int, classes: int = 0) -> bool:
        # Nothing measures the sample of an in-memory fit, so none of its values counts as zero.
        zero_count = self._count_sampled_values(context, row_count) * _get_zero_fraction(context)
        limit = context.memory_limit - int(zero_count * _SAMPLE_BYTES) * self.supports_batches
        return super().can_collect(replace(context, memory_limit=limit), row_count, classes)

    def estimate_library_memory(
        self, context: FitContext, row_count: int, output_count: int
    ) -> int:
        params = self.estimator.get_params()
        row_width = features.count_row_elements(context.example.X)
        max_bin = get_parameter(params, "max_bin", 255)
        per_value = _SPARSE_BYTES if _is_sparse(context.example) else 1 + (max_bin > 255)
        if get_parameter(params, "force_row_wise", False):
            per_value *= 2
        # A callable `objective` works on copies, mostly in float64.
        per_output = _OUTPUT_BYTES * (4 if callable(self.estimator.objective) else 1)
        training = row_count * (row_width * per_value + _ROW_BYTES + per_output * output_count)
        sampled = self._count_sampled_values(context, row_count) * (1 - _get_zero_fraction(context))
        return int(max(training, sampled * _SAMPLE_BYTES))

    def estimate_round_memory(self, context: FitContext, row_count: int) -> int:
        params = self.estimator.get_params()
        bin_count = context.width * get_parameter(params, "max_bin", 255)
        bin_count = min(bin_count, self._count_sampled_values(context, row_count))
        return int(16 * bin_count * get_parameter(params, "num_leaves", 31))

    def _count_sampled_values(self, context: FitContext, row_count: int) -> int:
        params = self.estimator.get_params()
        sample_size = get_parameter(params, "bin_construct_sample_cnt", 200_000)
        return int(min(row_count, sample_size) * features.count_row_elements(context.example.X))


def _get_zero_fraction(context: FitContext) -> float:
    """Return the fraction of stored zeros in the example, which the sample for the bins omits."""
    if _is_sparse(context.example):
        return 0.0
    arrays = features.to_table(X := context.example.X).columns
    zero_count = sum((array == 0).sum() for array in arrays if isinstance(array, np.ndarray))
    return float(zero_count / max(X.shape[0] * X.shape[1], 1))


def _fit_dummy_data(config: BoostingConfig) -> Any:
    """Return the estimator with the classes, feature names and objective that its `fit` sets."""
    model = clone(config.estimator)
    dummy_model = clone(model).set_params(n_estimators=1, verbosity=-1)
    aliases = compat.ConfigAliases.get("early_stopping_round") & model.get_params().keys()
    dummy_model.set_params(**dict.fromkeys(aliases, 0))
    if config.classes is None:  # the dummy target lacks the weighted values
        dummy_model.set_params(class_weight=None)
    with suppress_warnings():
        dummy_model.fit(*config.make_dummy_data())
    settings = {*dummy_model.get_params(), "_other_params"}
    state = {name: value for name, value in vars(dummy_model).items() if name not in settings}
    vars(model).update(state)
    return model


def _get_training_parameters(config: BoostingConfig, model: Any) -> dict[str, Any]:
    params: dict[str, Any] = model._process_params(stage="fit")
    if not get_parameter(params, "force_row_wise", False):  # which keeps a second copy of the rows
        params["force_col_wise"] = True
    # Sparse bins are faster for a column with one frequent value, but take more memory to load.
    # They are used if the scores and gradients, which are allocated later, take at least as much.
    score_bytes = _OUTPUT_BYTES * model.booster_.num_model_per_iteration()
    if not _is_sparse(config.example) and _LOADING_BYTES * model.n_features_in_ > score_bytes:
        params = compat.choose_param_value("is_enable_sparse", params, False)
    names = features.to_table(config.example.X).names if config.categories else ()
    unordered = (name for name, dtype in config.categories.items() if not dtype.ordered)
    if indices := [names.index(name) for name in unordered]:
        for alias in compat.ConfigAliases.get("categorical_feature"):
            params.pop(alias, None)
        params["categorical_column"] = indices
    return params


def _build_datasets(
    config: BoostingConfig,
    inputs: Sequence[Iterable[Batch]],
    params: dict[str, Any],
    runtime: FitRuntime,
) -> list[Any]:
    """Return a `lightgbm.Dataset` of the training rows and, if `inputs` has them, of the held-out.

    One pass samples training rows for the bin edges, and one per input bins its rows.
    """
    settings = {name: value for name, value in params.items() if not callable(value)}
    dataset: Any = lightgbm.Dataset(None, params=settings)
    # `Dataset.get_params` drops the seed and `min_data_in_leaf`, which also affect the bins.
    dataset.get_params = settings.copy
    _set_bins(dataset, config, inputs[0], runtime)
    del dataset.get_params
    allocator.release_free_memory()
    datasets = [dataset]
    for batches in inputs[1:]:
        datasets.append(compat.create_validation_dataset(dataset, config.split.validation_count))
        _fill_dataset(datasets[-1], config, batches, None)  # `fit` gives them no `class_weight`
    _fill_dataset(dataset, config, inputs[0], _make_class_weight_function(config))
    return datasets


def _fill_dataset(
    dataset: Any,
    config: BoostingConfig,
    batches: Iterable[Batch],
    get_class_weights: Callable[[Batch], Array] | None,
) -> None:
    labels = np.empty(dataset.num_data(), np.float32)
    is_weighted = config.example.weights is not None or get_class_weights
    weights = np.empty_like(labels) if is_weighted else None
    for start, batch in _iter_with_offsets(batches):
        compat.push_rows(dataset, _to_matrix(config, batch), start)
        row_slice = slice(start, start + len(batch))
        if config.classes is None:
            labels[row_slice] = next(features.iter_numeric_columns(batch.target))
        else:
            labels[row_slice] = encode_labels(batch, config.classes)
        if weights is not None:
            class_weights = get_class_weights(batch) if get_class_weights else 1
            weights[row_slice] = get_weights(batch) * class_weights
    dataset.set_label(labels).set_weight(weights)


def _predict_raw_scores(
    booster: Any, config: BoostingConfig, batches: Iterable[Batch], row_count: int
) -> Array:
    """Return the scores of `booster` per output and row. LightGBM would need all rows at once."""
    scores = np.empty((booster.num_model_per_iteration(), row_count))
    for start, batch in _iter_with_offsets(batches):
        raw_scores = booster.predict(_to_matrix(config, batch), raw_score=True)
        scores[:, start : start + len(batch)] = raw_scores.T
    return scores


def _set_bins(
    dataset: Any, config: BoostingConfig, batches: Iterable[Batch], runtime: FitRuntime
) -> None:
    sample_rows = dataset._create_sample_indices(total_nrow=config.split.training_count)
    parts = []
    for start, batch in _iter_with_offsets(batches):
        first, last = np.searchsorted(sample_rows, [start, start + len(batch)])
        offsets = sample_rows[first:last] - start
        if len(offsets):
            parts.append(sparse.csr_matrix(_to_matrix(config, batch.take(offsets)), dtype=float))
            runtime.check_memory(_SAMPLE_COPY_BYTES * sum(part.nnz for part in parts))
    # Each conversion copies the sample. The allocator would keep all freed copies resident.
    allocator.release_free_memory()
    sample = sparse.vstack(parts, format="csr")
    parts.clear()
    allocator.release_free_memory()
    sample = sample.tocsc()
    allocator.release_free_memory()
    values = np.split(sample.data, sample.indptr[1:-1])
    row_indices = np.split(sample.indices.astype(np.int32, copy=False), sample.indptr[1:-1])
    # LightGBM accepts only arrays that own their memory.
    values, row_indices = ([part.copy() for part in arrays] for arrays in (values, row_indices))
    del sample
    allocator.release_free_memory()
    dataset._init_from_sample(values, row_indices, len(sample_rows), config.split.training_count)


def _to_matrix(config: BoostingConfig, batch: Batch) -> Any:
    X = features.to_native(recode_categories(batch.X, config.categories))
    if hasattr(X, "columns"):
        return compat.data_from_pandas(X, "auto", "auto", None)[0]
    return X if X.dtype == np.float64 else X.astype(float if X.dtype == object else np.float32)


def _make_class_weight_function(config: BoostingConfig) -> Callable[[Batch], Array] | None:
    """Return the function that gives each row's weight under `class_weight`, if that is set."""
    if not (config.split.labels and (setting := config.estimator.class_weight)):
        return None
    values, counts = config.split.labels.to_sorted()
    weights = np.fromiter((compute_class_weights(setting, values, counts) or {}).values(), float)
    return lambda batch: weights[encode_labels(batch, values)]


def _iter_with_offsets(batches: Iterable[Batch]) -> Iterator[tuple[int, Batch]]:
    """Yield the number of preceding rows and the batch, for each batch."""
    start = 0
    for batch in batches:
        yield start, batch
        start += len(batch)


def _is_sparse(example: Batch) -> bool:
    return features.is_sparse(example.X) or isinstance(example.X, features.BlockMatrix)
