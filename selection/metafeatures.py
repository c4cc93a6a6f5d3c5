"""The 41 metafeatures: 18 simple, 8 statistical, 1 information-theoretic and 14 landmarking."""

from typing import Any, Self

import numpy as np
import sklearn
from scipy.stats import entropy
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.feature_selection import f_classif
from sklearn.metrics import pairwise_distances_argmin
from sklearn.naive_bayes import GaussianNB
from sklearn.tree import DecisionTreeClassifier, ExtraTreeClassifier

from foldwise.backends.columnar.columns import Array
from foldwise.monoids.operator import suppress_warnings
from foldwise.selection.profiling import DataProfile

type Metafeatures = dict[str, float]

_LANDMARK_ROWS, _LANDMARK_COLUMNS = 1_000, 256
_LIMIT = 1e30  # trees compute in single precision


def compute_metafeatures(profile: DataProfile) -> Metafeatures:
    """Return the metafeatures by name.

    An undefined one, such as the correlation of a single numeric column, is 0.
    """
    config = sklearn.config_context(assume_finite=True, skip_parameter_validation=True)
    with suppress_warnings(), config:
        metafeatures = _compute_simple(profile) | _compute_statistical(profile)
        metafeatures["class_entropy"] = entropy(profile.class_counts, base=2)
        metafeatures |= _compute_landmarks(profile.X[:_LANDMARK_ROWS], profile.y[:_LANDMARK_ROWS])
    values = np.nan_to_num(np.array(list(metafeatures.values()), float))
    return dict(zip(metafeatures, values.clip(-_LIMIT, _LIMIT).tolist(), strict=True))


def _compute_simple(profile: DataProfile) -> dict[str, Any]:
    rows, missing_counts = profile.row_count, profile.sums.missing_counts
    numbers = len(profile.cleaner.numeric_columns)
    categories = len(profile.cleaner.categorical_columns)
    column_count = max(numbers + categories, 1)
    category_counts = np.array([values.count for values in profile.distinct] or [0])
    class_fractions = profile.class_counts / rows
    return {
        "rows": rows,
        "columns": numbers + categories,
        "numeric_columns": numbers,
        "categorical_columns": categories,
        "numeric_share": numbers / column_count,
        "cleaned_columns": profile.width,
        "cleaned_columns_per_row": profile.width / rows,
        "mean_categories": category_counts.mean(),
        "most_categories": category_counts.max(),
        "missing_cell_share": missing_counts.sum() / rows / column_count,
        "missing_row_share": profile.sums.incomplete_row_count / rows,
        "missing_column_share": np.count_nonzero(missing_counts) / column_count,
        "classes": len(class_fractions),
        "rows_per_class": rows / len(class_fractions),
        "least_class_share": class_fractions.min(),
        "greatest_class_share": class_fractions.max(),
        "class_share_spread": class_fractions.std(),
        "class_imbalance": class_fractions.max() / class_fractions.min(),
    }


def _compute_statistical(profile: DataProfile) -> dict[str, Any]:
    """Compute the statistical metafeatures of the non-constant numeric columns."""
    count, *sums = profile.sums.powers
    shift, second, third, fourth = np.array(sums) / count
    variance = second - shift**2
    varies = variance > 1e-12 * second
    skewness = (third - 3 * shift * second + 2 * shift**3) / variance**1.5
    kurtosis = (fourth - 4 * shift * third + 6 * shift**2 * second - 3 * shift**4) / variance**2
    total, means = variance[varies].sum(), (profile.origin + shift)[varies]
    correlation = _compute_correlation(profile.sums.products, shift, varies)
    return {
        "mean_skewness": np.abs(skewness[varies]).mean(),
        "mean_kurtosis": kurtosis[varies].mean(),
        "mean_correlation": np.abs(correlation[np.triu_indices_from(correlation, 1)]).mean(),
        "first_component_share": np.linalg.eigvalsh(correlation).max(initial=0) / len(correlation),
        "log_total_variance": np.log10(total or 1),
        "widest_column_share": variance[varies].max(initial=0) / total,
        "scale_spread": np.log10(variance[varies]).std() / 2,
        "offset": np.sqrt(means @ means / total),
    }


def _compute_correlation(products: Array, shift: Array, varies: Array) -> Array:
    """Return the correlation matrix of the first columns, after mean imputation."""
    count = len(products) // 2
    centering = np.vstack([np.eye(count), -np.diag(np.nan_to_num(shift[:count]))])
    centering = centering[:, varies[:count]]
    covariance = centering.T @ products @ centering
    std = np.sqrt(np.diag(covariance))
    return np.asarray(np.nan_to_num(covariance / np.outer(std, std)))


def _compute_landmarks(X: Array, y: Array) -> dict[str, Any]:
    """Score fast classifiers by 2-fold cross-validation.

    The five standard landmarkers give an error and a kappa. Two of them also run on preprocessed
    columns, which is the best predictor of that preprocessor's effect.
    """
    if X.shape[1] > _LANDMARK_COLUMNS:
        X = X[:, np.linspace(0, X.shape[1] - 1, _LANDMARK_COLUMNS).astype(int)]
    y, centered = np.unique(y, return_inverse=True)[1], X - X.mean(axis=0)
    scaled = centered / np.where(np.ptp(X, axis=0) > 0, X.std(axis=0), 1)
    variances, axes = np.linalg.eigh(centered.T @ centered)
    rotated, is_nonzero = centered @ axes, variances > 1e-12 * variances[-1]
    best = np.argsort(-np.nan_to_num(f_classif(X, y)[0]))[: max(round(X.shape[1] / 10), 1)]
    whitened = rotated[:, is_nonzero] / np.sqrt(variances[is_nonzero])
    standard = {
        "bayes": (GaussianNB(), X),
        "neighbour": (_NearestNeighbor(), X),
        "discriminant": (LinearDiscriminantAnalysis(), scaled),
        "stump": (DecisionTreeClassifier(max_depth=1, random_state=0), scaled),
        "random_tree": (ExtraTreeClassifier(max_depth=3, random_state=0), scaled),
    }
    preprocessed = {
        "scaled_neighbour": (_NearestNeighbor(), scaled),
        "whitened_neighbour": (_NearestNeighbor(), whitened),
        "rotated_bayes": (GaussianNB(), rotated),
        "selected_bayes": (GaussianNB(), X[:, best]),
    }
    first, second = slice(len(y) // 2), slice(len(y) // 2, None)
    splits = (second, first), (first, second)
    scores: dict[str, Any] = {}
    for name, (learner, rows) in (standard | preprocessed).items():
        folds = [_fit_predict(learner, rows[train], y[train], rows[test]) for train, test in splits]
        predictions = np.concatenate(folds)
        scores[f"{name}_error"] = error = np.mean(predictions != y)
        if name in standard:
            scores[f"{name}_kappa"] = 1 - error / (1 - np.bincount(y)[predictions].mean() / len(y))
    return scores


def _fit_predict(learner: Any, X: Array, y: Array, X_test: Array) -> Array:
    try:
        return np.asarray(learner.fit(X, y).predict(X_test))
    except ValueError, IndexError:  # such as on constant columns, or with a row per class
        return np.full(len(X_test), np.bincount(y).argmax())


class _NearestNeighbor:
    """1-NN, without the search tree that KNeighborsClassifier would build for one query."""

    def fit(self, X: Array, y: Array) -> Self:
        self._X, self._y = X, y
        return self

    def predict(self, X: Array) -> Array:
        return np.asarray(self._y[pairwise_distances_argmin(X, self._X)])
