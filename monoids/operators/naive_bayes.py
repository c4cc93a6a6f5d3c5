"""Operators for the naive Bayes classifiers."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
from scipy import sparse
from sklearn.naive_bayes import BernoulliNB, CategoricalNB, ComplementNB, GaussianNB, MultinomialNB

from foldwise.backends.columnar import features
from foldwise.backends.columnar.batch import Batch
from foldwise.backends.columnar.columns import Array
from foldwise.backends.columnar.features import BlockMatrix, Features
from foldwise.backends.errors import BudgetError
from foldwise.backends.runtime.sizes import format_size
from foldwise.monoids.common.dummy_data import infer_float_dtype, make_dummy_batch, require_classes
from foldwise.monoids.common.generative import GenerativeOperator, LikelihoodFunction
from foldwise.monoids.common.targets import get_weights, require_weight
from foldwise.monoids.operator import FitContext
from foldwise.monoids.registry import register
from foldwise.monoids.requests import AggregateRequest, FitGenerator
from foldwise.monoids.summaries import moments
from foldwise.monoids.summaries.classes import ClassTotals
from foldwise.monoids.summaries.counts import LABEL_COUNTS, WEIGHTED_LABEL_COUNTS
from foldwise.monoids.summaries.min_max import MinMax
from foldwise.monoids.summaries.moments import require_finite

# Four float64 tables: the counts, the smoothed counts, their logarithms and the dummy fit's copy.
_BYTES_PER_COUNT = 4 * 8


@register(GaussianNB)
class GaussianNBOperator(GenerativeOperator):
    def learn(self, context: FitContext) -> FitGenerator[Any]:
        require_classes(context)
        dtype = infer_float_dtype(context, accept_sparse=False)
        if context.is_weighted:  # var_smoothing uses the unweighted variance
            grouped, overall = yield moments.WEIGHTED_CLASS_MOMENTS, moments.MOMENTS
        else:
            grouped = yield moments.CLASS_MOMENTS
            overall = grouped.merge_all_groups()
        classes, by_class = grouped.to_sorted()
        require_weight(by_class.weight)
        fitted = self.fit_witness(context.repeat_example(len(classes)), classes)
        is_empty = by_class.weight == 0
        fitted.epsilon_ = dtype.type(fitted.var_smoothing * overall.variance.max())
        fitted.theta_ = np.where(is_empty, 0, by_class.mean).astype(dtype)
        fitted.var_ = np.where(is_empty, 0, by_class.variance).astype(dtype) + fitted.epsilon_
        fitted.class_count_ = by_class.weight[:, 0].astype(dtype)
        if fitted.priors is None:
            fitted.class_prior_ = fitted.class_count_ / fitted.class_count_.sum()
        return fitted

    def make_likelihood_function(self, fitted: Any) -> LikelihoodFunction | None:
        return partial(_score_gaussian, fitted) if fitted.var_.dtype == np.float64 else None


@register(MultinomialNB, ComplementNB, BernoulliNB)
class DiscreteNBOperator(GenerativeOperator):
    def learn(self, context: FitContext) -> FitGenerator[Any]:
        require_classes(context)
        is_bernoulli = isinstance(self.estimator, BernoulliNB)
        options = {"threshold": getattr(self.estimator, "binarize", None), "signed": is_bernoulli}
        labels, totals = yield _get_label_request(context), AggregateRequest(_sum_features, options)
        classes, counts = labels.to_sorted()
        _check_table_memory(context, len(classes), [context.width], ["its input"])
        fitted = self.fit_witness(context.repeat_example(len(classes)), classes)
        fitted.feature_count_ = totals.to_sorted()[1]
        if isinstance(fitted, ComplementNB):
            fitted.feature_all_ = fitted.feature_count_.sum(axis=0)
        return _set_probabilities(fitted, counts)

    def make_likelihood_function(self, fitted: Any) -> LikelihoodFunction | None:
        weights, priors = fitted.feature_log_prob_.T, fitted.class_log_prior_
        if isinstance(fitted, BernoulliNB):
            log_absent = np.log(1 - np.exp(weights))
            priors = priors + log_absent.sum(axis=0)
            return partial(_score_linear, weights - log_absent, priors, fitted.binarize)
        priors = 0 if isinstance(fitted, ComplementNB) else priors
        return partial(_score_linear, weights, priors, None)


@register(CategoricalNB)
class CategoricalNBOperator(GenerativeOperator):
    def learn(self, context: FitContext) -> FitGenerator[Any]:
        require_classes(context)
        infer_float_dtype(context, accept_sparse=False)
        labels, summaries = yield _get_label_request(context), AggregateRequest(_count_categories)
        classes, counts = labels.to_sorted()
        sizes = [column.totals.shape[1] for column in summaries]
        names = [f"column {name!r}" for name in context.column_names]
        _check_table_memory(context, len(classes), sizes, names)
        dummy_batch = make_dummy_batch(context, np.tile(sizes, (len(classes), 1)) - 1)
        fitted = self.fit_witness(dummy_batch, classes)
        for table, column, size in zip(fitted.category_count_, summaries, sizes, strict=True):
            table[:, :size] = column.to_sorted()[1]
        return _set_probabilities(fitted, counts)

    def make_likelihood_function(self, fitted: Any) -> LikelihoodFunction | None:
        return partial(_score_categorical, fitted)


def _score_gaussian(fitted: Any, X: Features) -> Array:
    distances = np.zeros((len(fitted.classes_), X.shape[0]))
    triples = zip(features.iter_numeric_columns(X), fitted.theta_.T, fitted.var_.T, strict=True)
    for column, means, variances in triples:
        residuals = column - means[:, None]
        residuals *= residuals
        residuals *= 1 / variances[:, None]
        distances += residuals
    log_norms = np.log(2 * np.pi * fitted.var_).sum(axis=1)
    return np.asarray(np.log(fitted.class_prior_) - (distances.T + log_norms) / 2)


def _score_linear(weights: Array, priors: Any, threshold: float | None, X: Features) -> Array:
    if threshold is not None:
        matrix = features.to_numeric_matrix(X)
        X = (matrix > threshold).astype(np.float64)
        priors = priors if np.isfinite(matrix.sum()) else np.nan
    return np.asarray(features.multiply(X, weights) + priors)


def _score_categorical(fitted: Any, X: Features) -> Array:
    """Return the joint log-likelihoods, or NaN if a category code is out of range."""
    scores = np.zeros((X.shape[0], len(fitted.classes_)))
    columns = features.iter_numeric_columns(X)
    for column, table in zip(columns, fitted.feature_log_prob_, strict=True):
        if not (column.min() >= 0 and column.max() < table.shape[1]):
            return scores + np.nan
        scores += table.T.take(column.astype(np.intp), axis=0)
    return np.asarray(scores + fitted.class_log_prior_)


def _get_label_request(context: FitContext) -> AggregateRequest:
    return WEIGHTED_LABEL_COUNTS if context.is_weighted else LABEL_COUNTS


def _check_table_memory(
    context: FitContext, class_count: int, sizes: Sequence[int], names: Sequence[str]
) -> None:
    """Raise `BudgetError` if `sizes` counts per class exceed `context.memory_limit`."""
    if (size := _BYTES_PER_COUNT * class_count * sum(sizes)) > context.memory_limit:
        raise BudgetError(
            f"{max(sizes):,} counts per class for {names[int(np.argmax(sizes))]} bring the model to "
            f"{format_size(size)}, and {format_size(context.memory_limit)} is left. Raise memory=, or encode "
            "the input with fewer codes."
        )


def _set_probabilities(fitted: Any, class_counts: Array) -> Any:
    require_weight(class_counts)
    fitted.class_count_ = class_counts.astype(np.float64)
    fitted._update_feature_log_prob(fitted._check_alpha())
    fitted._update_class_log_prior(fitted.class_prior)
    return fitted


def _sum_features(batch: Batch, threshold: float | None, signed: bool) -> ClassTotals:
    labels, X, weights = batch.labels.compact(), batch.X, get_weights(batch)
    shape = len(labels.values), len(batch)
    membership = sparse.csc_matrix((weights, labels.codes, np.arange(len(batch) + 1)), shape)
    parts = []
    for block in X.blocks if isinstance(X, BlockMatrix) else (X,):
        matrix = features.to_numeric_matrix(block)
        values = matrix.data if sparse.issparse(matrix) else matrix
        if not np.isfinite(values.sum()):
            require_finite(np.ravel(features.to_numeric_matrix(X).sum(axis=0)), X)
        if not signed and values.min(initial=0) < 0:
            _require_non_negative(MinMax.from_features(X).low, X)
        summands = matrix if threshold is None else matrix > threshold
        parts.append(sparse.csr_matrix(_sum_by_class(membership, summands)))
    return ClassTotals(labels.values, sparse.hstack(parts, format="csr"))


def _sum_by_class(membership: sparse.csc_matrix, matrix: Any) -> Any:
    if sparse.issparse(matrix):
        return membership.tocsr() @ matrix
    count = membership.shape[0]
    sums = [np.bincount(membership.indices, membership.data * column, count) for column in matrix.T]
    return np.transpose(sums)


def _count_categories(batch: Batch) -> tuple[ClassTotals, ...]:
    labels, table = batch.labels.compact(), features.to_table(batch.X)
    weights = get_weights(batch)
    summaries = []
    for index, column in enumerate(features.iter_numeric_columns(table)):
        low, high = np.trunc([[column.min()], [column.max()]])
        require_finite(low + high, table.take_columns([index]))
        _require_non_negative(low, table.take_columns([index]))
        codes, shape = column.astype(np.int64), (len(labels.values), int(high[0]) + 1)
        if shape[0] * shape[1] <= len(batch):
            flat_totals = np.bincount(codes * shape[0] + labels.codes, weights, shape[0] * shape[1])
            totals = sparse.csr_matrix(flat_totals.reshape(shape, order="F"))
        else:
            totals = sparse.csr_matrix((weights, (labels.codes, codes)), shape)
        summaries.append(ClassTotals(labels.values, totals))
    return tuple(summaries)


def _require_non_negative(lows: Array, X: Features) -> None:
    require_finite(np.where(lows < 0, np.nan, 0), X, "a negative value")
