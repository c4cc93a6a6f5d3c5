"""Operators for linear and quadratic discriminant analysis."""

import warnings
from dataclasses import replace
from functools import partial, reduce
from typing import Any

import numpy as np
from scipy import linalg
from sklearn.covariance import OAS
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis, QuadraticDiscriminantAnalysis

from foldwise.backends.columnar import features
from foldwise.backends.columnar.columns import Array
from foldwise.backends.columnar.features import Features
from foldwise.monoids.common.covariance import Shrinkage
from foldwise.monoids.common.dummy_data import infer_float_dtype, make_dummy_batch, require_classes
from foldwise.monoids.common.generative import GenerativeOperator, LikelihoodFunction
from foldwise.monoids.common.gram_fallback import estimate_gram_memory, fit_in_memory_or_raise
from foldwise.monoids.monoid import combine_all
from foldwise.monoids.operator import FitContext, Operator
from foldwise.monoids.operators.linear_model.linear import LinearModelOperator
from foldwise.monoids.registry import register
from foldwise.monoids.requests import FitGenerator
from foldwise.monoids.summaries.classes import CLASS_GRAMS
from foldwise.monoids.summaries.counts import LABEL_COUNTS
from foldwise.monoids.summaries.gram import CLASS_GRAM, MAX_WIDTH, Gram
from foldwise.monoids.summaries.spectrum import compute_principal_axes, normalize_signs

# Up to this width, one matrix per class is small, so no pass is spent on counting the classes.
_MAX_NARROW_WIDTH = 64


class _DiscriminantOperator(Operator):
    max_passes = 2
    convergent = True
    #: Whether a single Gram matrix is enough for all classes.
    _is_pooled = False

    def __init__(self, estimator: Any) -> None:
        super().__init__(estimator)
        self.shrinkage = Shrinkage(estimator.shrinkage, estimator.covariance_estimator)
        is_oas = isinstance(estimator.covariance_estimator, OAS)
        self.min_passes = self.max_passes = 1 if self.shrinkage.is_linear or is_oas else 2

    @classmethod
    def accepts(cls, estimator: Any) -> bool:
        return Shrinkage.supports_estimator(estimator.covariance_estimator)

    def estimate_summary_memory(self, width: int, classes: int = 1) -> int:
        size = estimate_gram_memory(width, 1 if self._is_pooled else classes)
        return size if size > estimate_gram_memory(MAX_WIDTH) else 0

    def _estimate_memory(self, context: FitContext) -> FitGenerator[int]:
        """Return the summary size in bytes. The classes are counted only if they affect it."""
        self.estimator._validate_params()
        require_classes(context)
        infer_float_dtype(context, accept_sparse=False)
        needs_count = not self._is_pooled and context.width > _MAX_NARROW_WIDTH
        count = len((yield LABEL_COUNTS).values) if needs_count else 1
        return self.estimate_summary_memory(context.width, count)

    def _fit_noise(
        self, context: FitContext, classes: Array, repeats: int, **parameters: Any
    ) -> Any:
        """Fit on `repeats` random rows per class, because real rows may be degenerate."""
        noise = np.random.default_rng(0).normal(size=(repeats * len(classes), context.width))
        dummy_batch = make_dummy_batch(context, noise.astype(infer_float_dtype(context)))
        return self.fit_witness(dummy_batch, classes.repeat(repeats), **parameters)


@register(LinearDiscriminantAnalysis)
class LinearDiscriminantAnalysisOperator(_DiscriminantOperator, LinearModelOperator):
    """Ledoit-Wolf shrinkage takes a second pass. `covariance_estimator` may be EmpiricalCovariance,
    ShrunkCovariance, LedoitWolf or OAS. A column of `scalings_`, and so of the output of
    `transform`, may have the opposite sign to scikit-learn's.

    In scikit-learn, the sign depends on rounding and row order. Here the largest entry is positive.
    """

    def __init__(self, estimator: Any) -> None:
        super().__init__(estimator)
        uses_covariance = estimator.solver != "svd" or estimator.store_covariance
        is_reweighted = estimator.priors is not None and uses_covariance
        self._is_pooled = self.shrinkage.is_linear and not is_reweighted
        self.algebra = "gram" if self._is_pooled else None

    def learn(self, context: FitContext) -> FitGenerator[Any]:
        if (size := (yield from self._estimate_memory(context))) > context.memory_limit:
            return (yield from fit_in_memory_or_raise(self.estimator, context, size))
        pooled = _split_pooled_gram((yield CLASS_GRAM), context.width) if self._is_pooled else None
        if pooled:
            classes, counts, means, within, total = pooled
            grams = [replace(total, scatter=within)]
        else:
            classes, grams = (yield CLASS_GRAMS).to_sorted()
            counts = np.array([part.weight for part in grams])
            means = np.array([part.mean for part in grams])
            within, total = reduce(np.add, (part.scatter for part in grams)), combine_all(grams)
        if round(total.weight) == len(classes):
            raise ValueError(f"it needs more rows than classes, and has {len(classes)} of each.")
        solver = self.estimator.solver
        fitted = self._fit_noise(context, classes, 2, solver="svd" if solver == "svd" else "lsqr")
        dtype, priors = fitted.coef_.dtype, fitted.priors_
        if fitted.priors is None:
            priors = counts / total.weight
        elif abs(np.sum(fitted.priors) - 1) > 1e-5:
            warnings.warn("The priors were scaled to sum to 1.", UserWarning, stacklevel=1)
        attributes = {"priors_": priors, "means_": means}
        if solver != "svd" or fitted.store_covariance:
            covariances = yield from self.shrinkage.compute_covariances(classes, grams, total)
            *matrices, overall = covariances
            covariance = matrices[0] if pooled else np.tensordot(priors, matrices, 1)
            attributes["covariance_"] = covariance
        if solver == "svd":
            attributes |= _solve_svd(within / total.weight, means, priors, fitted)
        else:
            attributes |= _solve_covariance(covariance, overall, means, priors, fitted)
        if len(classes) == 2:
            for name in ("coef_", "intercept_"):
                attributes[name] = np.diff(attributes[name], axis=0)
        vars(fitted).update({name: value.astype(dtype) for name, value in attributes.items()})
        return fitted


@register(QuadraticDiscriminantAnalysis)
class QuadraticDiscriminantAnalysisOperator(_DiscriminantOperator, GenerativeOperator):
    """Ledoit-Wolf shrinkage takes a second pass. `covariance_estimator` may be EmpiricalCovariance,
    ShrunkCovariance, LedoitWolf or OAS. A column of `rotations_` may have the opposite sign to
    scikit-learn's, which changes no output.
    """

    def learn(self, context: FitContext) -> FitGenerator[Any]:
        if (size := (yield from self._estimate_memory(context))) > context.memory_limit:
            return (yield from fit_in_memory_or_raise(self.estimator, context, size))
        classes, grams = (yield CLASS_GRAMS).to_sorted()
        fitted = self._fit_noise(context, classes[:2], context.width + 2, tol=0.0)
        dtype, counts = fitted.means_.dtype, np.array([part.weight for part in grams])
        if (counts == 1).any():
            raise ValueError(f"class {classes[counts.argmin()]} has one row, and so no covariance.")
        total = combine_all(grams)
        *covariances, _ = yield from self.shrinkage.compute_covariances(classes, grams, total)
        spectra = list(map(self._compute_spectrum, classes, counts, covariances, strict=True))
        fitted.classes_ = classes
        fitted.means_ = np.array([part.mean for part in grams], dtype)
        fitted.scalings_ = [values.astype(dtype) for values, _ in spectra]
        fitted.rotations_ = [axes.astype(dtype) for _, axes in spectra]
        if fitted.priors is None:
            fitted.priors_ = counts / counts.sum()
        if fitted.store_covariance:
            if fitted.solver == "svd":
                covariances = [axes * values @ axes.T for values, axes in spectra]
            fitted.covariance_ = [covariance.astype(dtype) for covariance in covariances]
        return fitted

    def make_likelihood_function(self, fitted: Any) -> LikelihoodFunction | None:
        return partial(_score_quadratic, fitted) if fitted.means_.dtype == np.float64 else None

    def _compute_spectrum(self, label: Any, count: float, covariance: Array) -> tuple[Array, Array]:
        """Return the variances in descending order, and their axes as columns."""
        estimator = self.estimator
        if estimator.solver == "svd":
            roots, axes = compute_principal_axes(covariance)
            values, axes = (1 - estimator.reg_param) * roots**2 + estimator.reg_param, axes.T
        else:
            values, axes = (part[..., ::-1] for part in linalg.eigh(covariance))
        is_undersized = estimator.solver == "svd" and count < len(values)
        if is_undersized or (values <= estimator.tol).any():
            remedy = "reg_param" if estimator.solver == "svd" and not is_undersized else "shrinkage"
            raise linalg.LinAlgError(
                f"the covariance of class {label} ({count:,.0f} rows) is not of full rank; raise "
                + (f'{remedy}, with solver="eigen".' if is_undersized else f"{remedy}.")
            )
        return values, normalize_signs(axes.T).T


def _score_quadratic(fitted: Any, X: Features) -> Array:
    matrix, distances = features.to_numeric_matrix(X), []
    offsets, whitened = np.empty_like(matrix), np.empty_like(matrix)
    for mean, axes, values in zip(fitted.means_, fitted.rotations_, fitted.scalings_, strict=True):
        np.subtract(matrix, mean, out=offsets)
        np.matmul(offsets, axes / np.sqrt(values), out=whitened)
        distances.append(np.einsum("ij,ij->i", whitened, whitened) + np.log(values).sum())
    return np.asarray(np.log(fitted.priors_) - np.transpose(distances) / 2)


def _split_pooled_gram(gram: Gram, width: int) -> tuple[Array, Array, Array, Array, Gram] | None:
    """Return the classes, their counts and means, the within-class scatter and the total Gram.

    Returns None if the classes are so far apart that subtracting the between-class scatter from the
    total would lose too many digits.
    """
    classes, indices = gram.get_classes()
    total = Gram(gram.weight, gram.mean[:width], gram.scatter[:width, :width])
    counts, cross = np.rint(gram.mean[indices] * gram.weight), gram.scatter[indices, :width]
    offsets = cross / counts[:, None]
    within = total.scatter - offsets.T @ cross
    if (np.diag(within) < 1e-5 * np.diag(total.scatter)).any():
        return None
    return classes, counts, total.mean + offsets, within, total


def _solve_svd(within: Array, means: Array, priors: Array, fitted: Any) -> dict[str, Array]:
    """Whiten the within-class covariance, then find the principal axes of the class means."""
    std = np.sqrt(np.diag(within))
    std[std == 0] = 1
    values, axes = compute_principal_axes(within / np.outer(std, std))
    mask = values > fitted.tol
    whiten, center = (axes[mask] / std).T / values[mask], priors @ means
    _, values, axes = linalg.svd(np.sqrt(priors)[:, None] * (means - center) @ whiten, False)
    scalings = normalize_signs(axes[values > fitted.tol * values[0]] @ whiten.T).T
    projected = (means - center) @ scalings
    coefficients = projected @ scalings.T
    return {
        "xbar_": center,
        "scalings_": scalings,
        "explained_variance_ratio_": _compute_ratios(values**2, fitted),
        "coef_": coefficients,
        "intercept_": np.log(priors) - (projected**2).sum(axis=1) / 2 - coefficients @ center,
    }


def _solve_covariance(
    within: Array, overall: Array, means: Array, priors: Array, fitted: Any
) -> dict[str, Array]:
    attributes = {}
    if fitted.solver == "lsqr":
        coefficients = linalg.lstsq(within, means.T)[0].T
    else:
        values, axes = (part[..., ::-1] for part in linalg.eigh(overall - within, within))
        attributes["scalings_"] = normalize_signs(axes.T).T
        attributes["explained_variance_ratio_"] = _compute_ratios(values, fitted)
        coefficients = means @ axes @ axes.T
    intercepts = np.log(priors) - (means * coefficients).sum(axis=1) / 2
    return attributes | {"coef_": coefficients, "intercept_": intercepts}


def _compute_ratios(values: Array, fitted: Any) -> Array:
    return np.asarray(values[: fitted._max_components] / values.sum())
