import pickle
import warnings
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone
from sklearn.cluster import FeatureAgglomeration, KMeans, MiniBatchKMeans
from sklearn.compose import make_column_transformer
from sklearn.covariance import OAS, LedoitWolf, ShrunkCovariance
from sklearn.decomposition import PCA
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis as LDA
from sklearn.discriminant_analysis import QuadraticDiscriminantAnalysis as QDA
from sklearn.dummy import DummyClassifier, DummyRegressor
from sklearn.feature_selection import VarianceThreshold
from sklearn.impute import MissingIndicator, SimpleImputer
from sklearn.kernel_approximation import RBFSampler
from sklearn.linear_model import ElasticNet, Lasso, LinearRegression, PoissonRegressor, Ridge
from sklearn.naive_bayes import BernoulliNB, CategoricalNB, ComplementNB, GaussianNB, MultinomialNB
from sklearn.pipeline import make_pipeline, make_union
from sklearn.preprocessing import (
    Binarizer,
    KBinsDiscretizer,
    MaxAbsScaler,
    Normalizer,
    OneHotEncoder,
    OrdinalEncoder,
    PolynomialFeatures,
    StandardScaler,
)
from support.operators import (
    Case,
    check_case,
    check_scores,
    fit_in_batches,
    format_case_id,
    make_one_hot_pipeline,
)
from support.tables import (
    NULLABLE_COLUMNS,
    NUMERIC_COLUMNS,
    TEXT_COLUMNS,
    make_table,
    make_table_subset,
)

import foldwise as fw
from foldwise.backends.errors import BudgetError
from foldwise.flows.api.check_operator import assert_close
from foldwise.flows.runtime.budget import MemoryBudget
from foldwise.monoids.summaries.spectrum import normalize_signs

POSITIVE = ["skewed", "count"]
CHAIN = np.eye(4, k=1) + np.eye(4, k=-1)
BATCH_ROWS = pytest.mark.parametrize("batch_rows", [57, 399])


class OrientedLDA(LDA):
    """LDA with normalized signs, which otherwise depend on rounding and on the row order."""

    def fit(self, X, y):
        super().fit(X, y)
        self.scalings_ = normalize_signs(self.scalings_.T).T
        return self


class OrientedQDA(QDA):
    def fit(self, X, y):
        super().fit(X, y)
        self.rotations_ = [normalize_signs(axes.T).T for axes in self.rotations_]
        return self


def make_oriented_case(estimator, features, target):
    oriented = (OrientedLDA if isinstance(estimator, LDA) else OrientedQDA)()
    return Case(estimator, features, target, reference=oriented.set_params(**vars(estimator)))


def make_dense_pipeline(step):
    return make_one_hot_pipeline(step, sparse_output=False)


CASES = [
    Case(MaxAbsScaler(), NUMERIC_COLUMNS + NULLABLE_COLUMNS),
    Case(MaxAbsScaler(clip=True).set_output(transform="pandas"), NUMERIC_COLUMNS),
    Case(make_one_hot_pipeline(MaxAbsScaler()), TEXT_COLUMNS),
    Case(MissingIndicator(), NUMERIC_COLUMNS + NULLABLE_COLUMNS),
    Case(MissingIndicator(), NUMERIC_COLUMNS),
    Case(MissingIndicator(sparse=True), NULLABLE_COLUMNS + TEXT_COLUMNS),
    Case(
        MissingIndicator(features="all").set_output(transform="pandas"),
        NULLABLE_COLUMNS + TEXT_COLUMNS,
    ),
    Case(MissingIndicator(missing_values=6), ["count", "normal"]),
    Case(MissingIndicator(missing_values="amber", features="all"), ["colour"]),
    Case(VarianceThreshold(), NUMERIC_COLUMNS + NULLABLE_COLUMNS),
    Case(VarianceThreshold(3).set_output(transform="pandas"), NUMERIC_COLUMNS + NULLABLE_COLUMNS),
    Case(make_one_hot_pipeline(VarianceThreshold(0.03)), TEXT_COLUMNS),
    Case(Normalizer("l1"), NUMERIC_COLUMNS),
    Case(Normalizer(), ["count"]),
    Case(Normalizer("max").set_output(transform="pandas"), NUMERIC_COLUMNS),
    Case(make_one_hot_pipeline(Normalizer()), TEXT_COLUMNS),
    Case(PolynomialFeatures(3), NUMERIC_COLUMNS),
    Case(Binarizer(threshold=2), NUMERIC_COLUMNS),
    Case(PolynomialFeatures((2, 3), interaction_only=True), NUMERIC_COLUMNS),
    Case(make_one_hot_pipeline(PolynomialFeatures()), ["colour", "binary"]),
    Case(RBFSampler(n_components=5, random_state=0), NUMERIC_COLUMNS),
    Case(RBFSampler(gamma="scale", random_state=1), NUMERIC_COLUMNS),
    Case(
        make_one_hot_pipeline(RBFSampler(gamma="scale", n_components=5, random_state=2)),
        TEXT_COLUMNS,
    ),
    Case(PCA(), NUMERIC_COLUMNS),
    Case(PCA(2, whiten=True, svd_solver="full").set_output(transform="pandas"), NUMERIC_COLUMNS),
    Case(PCA(0.9, svd_solver="covariance_eigh"), NUMERIC_COLUMNS),
    Case(PCA("mle"), [*NUMERIC_COLUMNS, "amount"]),
    Case(PCA(svd_solver="arpack"), NUMERIC_COLUMNS),
    Case(PCA(2, svd_solver="randomized", random_state=0), NUMERIC_COLUMNS),
    Case(make_one_hot_pipeline(PCA(3)), TEXT_COLUMNS),
    Case(FeatureAgglomeration(compute_distances=True), NUMERIC_COLUMNS),
    Case(FeatureAgglomeration(None, distance_threshold=70, pooling_func=np.max), NUMERIC_COLUMNS),
    Case(FeatureAgglomeration(connectivity=CHAIN, compute_distances=True), NUMERIC_COLUMNS),
    Case(FeatureAgglomeration(3, linkage="single", compute_distances=True), NUMERIC_COLUMNS),
    Case(
        FeatureAgglomeration(linkage="complete", metric="l1", connectivity=CHAIN), NUMERIC_COLUMNS
    ),
    Case(
        FeatureAgglomeration(linkage="average", metric="cosine", compute_distances=True),
        NUMERIC_COLUMNS,
    ),
    Case(
        FeatureAgglomeration(linkage="average", metric="correlation", compute_distances=True),
        NUMERIC_COLUMNS,
    ),
    Case(make_dense_pipeline(FeatureAgglomeration(12)), TEXT_COLUMNS),
    Case(
        make_dense_pipeline(FeatureAgglomeration(12, linkage="single", metric="manhattan")),
        TEXT_COLUMNS,
    ),
    Case(LinearRegression(), NUMERIC_COLUMNS, "amount"),
    Case(LinearRegression(fit_intercept=False), NUMERIC_COLUMNS, ["amount"], weighted=True),
    Case(LinearRegression(positive=True), NUMERIC_COLUMNS[:3], ["amount", "drifting"]),
    Case(LinearRegression(tol=0.3), NUMERIC_COLUMNS[:2] + NUMERIC_COLUMNS[3:], "count"),
    Case(make_dense_pipeline(LinearRegression()), TEXT_COLUMNS, "amount"),
    Case(make_one_hot_pipeline(LinearRegression(tol=1e-14)), TEXT_COLUMNS, "amount", weighted=True),
    Case(Lasso(0.3), NUMERIC_COLUMNS, "amount"),
    Case(Lasso(0.01, positive=True, fit_intercept=False), NUMERIC_COLUMNS, "amount", weighted=True),
    Case(Lasso(0.1, precompute=True), NUMERIC_COLUMNS[:3], ["amount", "drifting"]),
    Case(ElasticNet(0.1, selection="random", random_state=3), NUMERIC_COLUMNS, "amount"),
    Case(ElasticNet(l1_ratio=0), NUMERIC_COLUMNS, ["amount"]),
    Case(make_one_hot_pipeline(ElasticNet(0.01)), TEXT_COLUMNS, "amount", weighted=True),
    make_oriented_case(LDA(), NUMERIC_COLUMNS, "label"),
    make_oriented_case(LDA(priors=[0.2, 0.8], store_covariance=True), NUMERIC_COLUMNS, "binary"),
    make_oriented_case(LDA(n_components=1, priors=[1, 2, 3]), NUMERIC_COLUMNS, "label"),
    make_oriented_case(LDA("eigen", 0.2), NUMERIC_COLUMNS, "label"),
    make_oriented_case(LDA("eigen", "auto"), NUMERIC_COLUMNS, "colour"),
    make_oriented_case(LDA("eigen", covariance_estimator=OAS()), NUMERIC_COLUMNS, "label"),
    make_oriented_case(
        LDA("eigen", covariance_estimator=ShrunkCovariance()), NUMERIC_COLUMNS, "label"
    ),
    make_oriented_case(QDA(), NUMERIC_COLUMNS, "label"),
    make_oriented_case(
        QDA(reg_param=0.3, priors=[0.3, 0.7], store_covariance=True), NUMERIC_COLUMNS, "binary"
    ),
    make_oriented_case(
        QDA(solver="eigen", shrinkage="auto", store_covariance=True), NUMERIC_COLUMNS, "label"
    ),
    make_oriented_case(
        QDA(solver="eigen", covariance_estimator=LedoitWolf()), NUMERIC_COLUMNS, "binary"
    ),
    Case(GaussianNB(var_smoothing=0.1), NUMERIC_COLUMNS, "colour"),
    Case(
        GaussianNB(priors=[0.1, 0.9], var_smoothing=0.1), NUMERIC_COLUMNS, "binary", weighted=True
    ),
    Case(MultinomialNB(alpha=[0.5, 2]), POSITIVE, "colour"),
    Case(
        make_one_hot_pipeline(MultinomialNB(fit_prior=False)), TEXT_COLUMNS, "count", weighted=True
    ),
    Case(ComplementNB(norm=True), POSITIVE, "label", weighted=True),
    Case(BernoulliNB(binarize=2, class_prior=[0.4, 0.6]), NUMERIC_COLUMNS, "binary"),
    Case(make_one_hot_pipeline(BernoulliNB()), TEXT_COLUMNS, "label", weighted=True),
    Case(make_dense_pipeline(BernoulliNB(binarize=None)), TEXT_COLUMNS, "label"),
    Case(CategoricalNB(), POSITIVE, "colour"),
    Case(CategoricalNB(alpha=0.1, min_categories=[3, 40]), POSITIVE, "binary", weighted=True),
    Case(make_pipeline(OrdinalEncoder(), CategoricalNB()), ["colour"], "label"),
    Case(DummyClassifier(), TEXT_COLUMNS, "colour", weighted=True),
    Case(DummyClassifier(strategy="most_frequent"), NULLABLE_COLUMNS, "count"),
    Case(DummyClassifier(strategy="constant", constant="blue"), NULLABLE_COLUMNS, "colour"),
    Case(DummyRegressor(), TEXT_COLUMNS, ["amount", "count"], weighted=True),
    Case(DummyRegressor(strategy="constant", constant=2), TEXT_COLUMNS, "amount"),
    Case(DummyRegressor(strategy="median"), TEXT_COLUMNS, ["amount", "count"]),
    Case(DummyRegressor(strategy="quantile", quantile=0.83), TEXT_COLUMNS, "amount"),
    Case(DummyRegressor(strategy="quantile", quantile=0.2), TEXT_COLUMNS, "amount", weighted=True),
]
CASES = [
    replace(case, features=[name for name in case.features if name != case.target])
    for case in CASES
]


@pytest.mark.parametrize("case", CASES, ids=format_case_id)
def test_operator_matches_sklearn(case):
    check_case(case)


def assert_attributes_close(actual, expected, tolerance=1e-7):
    for name, value in vars(expected).items():
        if name.endswith("_") and not name.startswith("_"):
            assert_close(getattr(actual, name), value, tolerance, name)


@pytest.mark.parametrize("shrinkage", [None, 0.4, "auto"])
def test_discriminant_lsqr_solver(shrinkage):
    frame, model = make_table(), LDA("lsqr", shrinkage)
    fitted = fit_in_batches(model, frame[[*NUMERIC_COLUMNS, "label"]], "label")
    assert_attributes_close(fitted, model.fit(frame[NUMERIC_COLUMNS], frame.label))


def test_discriminant_on_dependent_columns():
    frame = make_table_subset(TEXT_COLUMNS, "label")
    fw.check_operator(
        make_dense_pipeline(LDA()),
        frame,
        target="label",
        reference=make_dense_pipeline(OrientedLDA()),
    )


@pytest.mark.parametrize("seed", [1, 2])
def test_collinear_codes_give_minimum_norm_solution(seed):
    frame = make_table_subset(TEXT_COLUMNS, "amount", "weight", seed=seed).assign(constant="same")
    pipeline = make_one_hot_pipeline(LinearRegression(tol=1e-14))
    fw.check_operator(pipeline, frame, target="amount", sample_weight="weight", batch_counts=[3])


@pytest.mark.parametrize("model", [PCA(5), LinearRegression()], ids=repr)
def test_fewer_rows_than_columns(model):
    frame = pd.DataFrame(np.random.default_rng(0).normal(size=(12, 30))).add_prefix("x")
    fw.check_operator(model, frame, target="x0", batch_counts=[3])


def test_classes_far_apart():
    frame = make_table_subset(NUMERIC_COLUMNS, "binary")
    frame["normal"] += 1e6 * (frame.binary == "yes")
    expected = LDA().fit(frame[NUMERIC_COLUMNS], frame.binary)
    assert_close(fit_in_batches(LDA(), frame, "binary").coef_, expected.coef_, 1e-7, "coef_")


@BATCH_ROWS
@pytest.mark.parametrize("dtype", [int, float])
@pytest.mark.parametrize(
    ("model", "target", "attribute"),
    [
        (PCA(svd_solver="full"), None, "components_"),
        (VarianceThreshold(1), None, "variances_"),
        (LinearRegression(), "amount", "coef_"),
        (Lasso(0.01), "amount", "coef_"),
        (LDA(), "label", "coef_"),
        (QDA(), "label", "scalings_"),
        (GaussianNB(), "label", "var_"),
    ],
    ids=repr,
)
@pytest.mark.usefixtures("one_worker")
def test_timestamp_column_is_precise(model, target, attribute, dtype, batch_rows):
    frame = make_table_subset(NUMERIC_COLUMNS, *[target] * bool(target))
    frame["drifting"] = (3 * frame.drifting).round().astype(dtype)
    expected = clone(model).fit(frame[NUMERIC_COLUMNS], frame.get(target))
    fitted = fit_in_batches(
        model, frame.assign(drifting=frame.drifting + 1_700_000_000), target, batch_rows
    )
    assert_close(getattr(fitted, attribute), getattr(expected, attribute), 1e-6, attribute)


@pytest.mark.parametrize("model", [PCA(svd_solver="full"), LinearRegression(tol=1e-14)], ids=repr)
def test_columns_of_very_different_sizes(model):
    frame = make_table_subset(NUMERIC_COLUMNS, "amount") * [1e6, 1, 1e-3, 1, 1]
    fitted, expected = (
        fit_in_batches(model, frame, "amount"),
        clone(model).fit(frame[NUMERIC_COLUMNS], frame.amount),
    )
    for name in {"singular_values_", "singular_", "coef_"} & vars(expected).keys():
        np.testing.assert_allclose(getattr(fitted, name), getattr(expected, name), rtol=1e-6)


@BATCH_ROWS
def test_constant_and_empty_columns(batch_rows):
    frame = make_table_subset(NUMERIC_COLUMNS, "amount").assign(constant=0.1 + 0.2)
    assert fit_in_batches(LinearRegression(), frame, "amount", batch_rows).coef_[-1] == 0
    frame = frame.assign(empty=np.nan)
    with warnings.catch_warnings(action="ignore"):
        selected = fit_in_batches(
            VarianceThreshold(), frame, None, batch_rows
        ).get_feature_names_out()
    assert list(selected) == [*NUMERIC_COLUMNS, "amount"]


def test_pca_signs_independent_of_batch_size():
    pipeline = make_pipeline(StandardScaler(), PCA())  # its two loadings have equal magnitude
    first, *others = (
        fit_in_batches(pipeline, make_table_subset(NUMERIC_COLUMNS[:2]), None, rows)
        for rows in (31, 57, 99, 400)
    )
    for other in others:
        np.testing.assert_allclose(other[-1].components_, first[-1].components_)


@pytest.mark.parametrize(
    "model", [PCA(2), Lasso(0.1), LinearRegression(), LDA(), GaussianNB()], ids=repr
)
def test_float32_is_preserved(model):
    frame = (
        make_table_subset(NUMERIC_COLUMNS)
        .astype(np.float32)
        .assign(y=make_table().binary.eq("yes").astype(np.float32))
    )
    fitted, expected = (
        fit_in_batches(model, frame, "y"),
        clone(model).fit(frame[NUMERIC_COLUMNS], frame.y),
    )
    for name in {"components_", "coef_", "theta_"} & vars(expected).keys():
        assert getattr(fitted, name).dtype == np.float32
        np.testing.assert_allclose(getattr(fitted, name), getattr(expected, name), atol=1e-4)
    assert b"foldwise." not in pickle.dumps(fitted)


@pytest.mark.parametrize(
    ("model", "value"),
    [
        (PCA(), np.nan),
        (RBFSampler(gamma="scale"), np.nan),
        (FeatureAgglomeration(metric="l1", linkage="average"), np.nan),
        (MissingIndicator(missing_values=-1), np.nan),
        (VarianceThreshold(), np.inf),
        (MaxAbsScaler(), np.inf),
        (LinearRegression(), np.nan),
        (Lasso(), np.inf),
        (LDA(), np.nan),
        (QDA(), np.nan),
        (GaussianNB(), np.nan),
        (BernoulliNB(), np.nan),
        (MultinomialNB(), -1),
        (ComplementNB(), np.inf),
        (CategoricalNB(), -1),
        (CategoricalNB(), np.nan),
    ],
    ids=repr,
)
def test_invalid_value_in_last_batch_raises(model, value):
    frame = make_table_subset(POSITIVE[::-1]).assign(y=make_table().binary.eq("yes").astype(int))
    frame.loc[398, "skewed"] = value
    with pytest.raises(ValueError, match="'skewed'"):
        fit_in_batches(model, frame, "y")


@pytest.mark.parametrize(
    ("model", "target", "message"),
    [
        (PCA(5), "label", "between 0 and 4"),
        (PCA(4, svd_solver="arpack"), "label", "between 1 and 3"),
        (PCA("mle", svd_solver="randomized"), "label", "mle"),
        (VarianceThreshold(1e6), "label", "threshold"),
        (FeatureAgglomeration(metric="l1"), "label", "Ward"),
        (LDA(n_components=3), "label", "n_components"),
        (LDA(), "amount", "continuous"),
        (MultinomialNB(), "amount", "continuous"),
        (QDA(), "colour", "amber"),
        (QDA(tol=100), "label", "full rank"),
        (DummyClassifier(strategy="constant", constant="none"), "label", "must be present"),
    ],
    ids=repr,
)
def test_input_rejected_by_sklearn_raises(model, target, message):
    frame = make_table_subset(NUMERIC_COLUMNS, target)
    with pytest.raises(ValueError):
        clone(model).fit(frame[NUMERIC_COLUMNS], frame[target])
    with pytest.raises(ValueError, match=message):
        fit_in_batches(model, frame, target)


@pytest.mark.parametrize(
    "model",
    [Normalizer(), PCA(), QDA(), GaussianNB(), BernoulliNB(), MultinomialNB(), CategoricalNB()],
    ids=repr,
)
def test_invalid_value_in_new_data_raises(model):
    frame = make_table_subset(POSITIVE, "binary")
    fitted = fit_in_batches(model, frame, "binary")
    frame.loc[398, "skewed"] = np.nan
    apply = fw.predict if hasattr(model, "predict") else fw.transform
    with pytest.raises(ValueError, match="NaN"):
        apply(fitted, frame[POSITIVE], orchestrate=False)


def test_class_with_zero_weight():
    frame = make_table_subset(POSITIVE, "label", "weight")
    frame.loc[frame.label == "mid", "weight"] = 0
    for model in (GaussianNB(), MultinomialNB(), CategoricalNB(), DummyClassifier()):
        with warnings.catch_warnings(action="ignore"):
            fw.check_operator(
                model, frame, target="label", sample_weight="weight", batch_counts=[3]
            )


@pytest.mark.parametrize(
    "model",
    [
        Ridge(),
        LinearRegression(),
        Lasso(),
        GaussianNB(),
        MultinomialNB(),
        CategoricalNB(),
        DummyClassifier(),
        DummyRegressor(),
        DummyRegressor(strategy="median"),
        KBinsDiscretizer(),
        KBinsDiscretizer(subsample=50),
        KMeans(2),
        KMeans(2, init=np.eye(2)),
        MiniBatchKMeans(2),
        PoissonRegressor(),
    ],
    ids=repr,
)
def test_all_zero_weights_raise(model):
    frame = make_table_subset(POSITIVE).assign(y=np.arange(400) % 2, weight=0.0)
    with pytest.raises(ValueError, match="weight of zero"):
        fit_in_batches(model, frame, "y", sample_weight="weight")


def test_indicator_rejects_new_missing_column():
    model = fit_in_batches(MissingIndicator(), make_table_subset(["colour", "gapped"]))
    frame = make_table_subset(["colour", "gapped"])
    frame.loc[390, "colour"] = np.nan
    with pytest.raises(ValueError, match="no missing values in fit"):
        fw.transform(model, frame, orchestrate=False)


def test_oversized_category_code_raises():
    frame = make_table_subset(["count"], "binary")
    frame.loc[3, "count"] = 10**12
    with pytest.raises(BudgetError, match="column 'count'"):
        fit_in_batches(make_pipeline(SimpleImputer(), CategoricalNB()), frame, "binary")


def test_dummy_classifier_multioutput():
    frame = make_table_subset(["normal"], "colour", "binary")
    expected = DummyClassifier().fit(frame[["normal"]], frame[["colour", "binary"]])
    assert_attributes_close(
        fit_in_batches(DummyClassifier(), frame, ["colour", "binary"]), expected
    )


@pytest.mark.parametrize(("strategy", "fraction"), [("stratified", 0.8), ("uniform", 0.5)])
def test_random_predictions_differ_between_batches(strategy, fraction):
    frame = pd.DataFrame({"x": 0.0, "y": np.resize(list("aaaab"), 4000)})
    model = fit_in_batches(DummyClassifier(strategy=strategy, random_state=0), frame, "y", 1000)
    source = fw.read(frame, batch_rows=1000)
    predictions, repeated = (fw.predict(model, source, orchestrate=False) for _ in range(2))
    assert (predictions == repeated).all()
    assert (predictions == "a").mean() == pytest.approx(fraction, abs=0.03)
    agreement = (predictions[:2000] == predictions[2000:]).mean()
    assert agreement == pytest.approx(fraction**2 + (1 - fraction) ** 2, abs=0.04)
    probabilities = fw.predict(model, source, method="predict_proba", orchestrate=False)
    assert (
        probabilities[:, 0] == ((predictions == "a") if strategy == "stratified" else 0.5)
    ).all()


def make_wide_table():
    frame = make_table_subset(["colour"], "amount", rows=2500)
    frame.insert(0, "id", np.r_[np.arange(1100), np.random.default_rng(0).zipf(1.5, 1400) % 1100])
    return frame


@pytest.mark.parametrize(
    ("model", "ignore"),
    [
        (PCA(3), ()),
        (LinearRegression(tol=1e-12), ()),
        (Lasso(0.003, tol=1e-12), ("n_iter_",)),
        (ElasticNet(0.003, tol=1e-12, positive=True, fit_intercept=False), ("n_iter_",)),
    ],
    ids=repr,
)
def test_input_above_max_gram_width(model, ignore):
    options = {"batch_counts": [2], "tolerance": 1e-6, "ignore": ignore}
    fw.check_operator(make_one_hot_pipeline(model), make_wide_table(), target="amount", **options)


def test_wide_table_falls_back_to_memory(monkeypatch):
    monkeypatch.setattr(MemoryBudget, "step_limit", 50_000_000)
    frame = pd.DataFrame(np.random.default_rng(0).normal(size=(20, 1100))).add_prefix("x")
    with pytest.raises(BudgetError, match="1,100 columns"):
        fit_in_batches(PCA(0.5), frame)
    assert_attributes_close(fit_in_batches(PCA(0.5), frame, collect=True), PCA(0.5).fit(frame))


def make_mixed_pipeline(*steps):
    numbers = make_union(make_pipeline(SimpleImputer(), MaxAbsScaler()), MissingIndicator())
    codes = OneHotEncoder(handle_unknown="ignore", sparse_output=False)
    columns = make_column_transformer(
        (numbers, NUMERIC_COLUMNS + NULLABLE_COLUMNS), (codes, TEXT_COLUMNS)
    )
    return make_pipeline(columns, VarianceThreshold(), *steps)


@pytest.mark.parametrize(
    ("pipeline", "target"),
    [
        (make_mixed_pipeline(LinearRegression()), "amount"),
        (make_mixed_pipeline(Lasso(0.01)), "amount"),
        (make_mixed_pipeline(LDA()), "label"),
        (make_mixed_pipeline(PCA(4), QDA()), "label"),
        (make_mixed_pipeline(FeatureAgglomeration(5), GaussianNB()), "label"),
        (make_mixed_pipeline(DummyRegressor(strategy="median")), "amount"),
    ],
    ids=lambda value: value if isinstance(value, str) else repr(value[-1]),
)
@pytest.mark.usefixtures("one_worker")
def test_cross_validation(pipeline, target):
    check_scores(
        pipeline,
        make_table_subset(NUMERIC_COLUMNS + NULLABLE_COLUMNS + TEXT_COLUMNS, target),
        target,
        rows=250,
    )
