"""Weights and groups reach the estimators and scorers that scikit-learn would give them to."""

import numpy as np
import pandas as pd
import pytest
import sklearn
from sklearn import model_selection
from sklearn.base import clone
from sklearn.compose import TransformedTargetRegressor, make_column_transformer
from sklearn.ensemble import AdaBoostRegressor, StackingRegressor, VotingRegressor
from sklearn.feature_selection import RFE, RFECV, SelectFromModel
from sklearn.linear_model import (
    LarsCV,
    Lasso,
    LassoCV,
    LogisticRegression,
    Ridge,
    RidgeClassifier,
    RidgeCV,
    SGDRegressor,
)
from sklearn.metrics import make_scorer, mean_absolute_error, r2_score
from sklearn.model_selection import FixedThresholdClassifier, GridSearchCV, GroupKFold, KFold
from sklearn.multiclass import OneVsRestClassifier
from sklearn.naive_bayes import GaussianNB
from sklearn.neighbors import KNeighborsRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler, TargetEncoder
from sklearn.tree import DecisionTreeRegressor

import foldwise as fw

generator = np.random.default_rng(0)
X = pd.DataFrame(generator.normal(size=(120, 2)), columns=["a", "b"])
WEIGHTS = np.tile([10.0, 0.1], 60)
GROUPS = generator.integers(0, 9, 120)
Y = X.a * np.tile([2.0, -5.0], 60) + X.b + GROUPS / 3
LABELS = (Y > 1).astype(int)
GRID = {"alpha": [1, 30, 1000]}


@pytest.fixture
def routing():
    with sklearn.config_context(enable_metadata_routing=True):
        yield


def run_job(job, estimator, y=Y, weighted=True, grouped=False, **options):
    metadata = {"weight": WEIGHTS} if weighted else {}
    metadata |= {"group": GROUPS} if grouped else {}
    return job(
        estimator,
        fw.read(X.assign(y=y, **metadata), batch_rows=50),
        target="y",
        sample_weight="weight" if weighted else None,
        groups="group" if grouped else None,
        orchestrate=False,
        **options,
    )


def request_weights(estimator, value=True):
    with sklearn.config_context(enable_metadata_routing=True):
        return estimator.set_fit_request(sample_weight=value)


def compute_weighted_error(estimator, X, y, sample_weight=None):
    return mean_absolute_error(y, estimator.predict(X), sample_weight=sample_weight)


@pytest.mark.parametrize(
    "estimator",
    [
        TransformedTargetRegressor(),
        TransformedTargetRegressor(AdaBoostRegressor(n_estimators=3, random_state=0)),
        VotingRegressor([("ridge", Ridge()), ("lasso", Lasso(0.1))]),
        StackingRegressor([("ridge", Ridge())], Ridge(), cv=2),
        GridSearchCV(Ridge(), GRID, cv=2, scoring=compute_weighted_error),
        RFE(Ridge(), n_features_to_select=1),
    ],
    ids=lambda estimator: type(estimator).__name__,
)
def test_meta_estimator_receives_weights(estimator):
    expected = clone(estimator).fit(X, Y, sample_weight=WEIGHTS).predict(X)
    np.testing.assert_allclose(run_job(fw.fit, estimator).predict(X), expected)


def test_meta_transformer_receives_weights():
    pipeline = make_pipeline(SelectFromModel(Ridge(), threshold=0), Ridge())
    expected = Ridge().fit(X, Y, sample_weight=WEIGHTS).coef_
    np.testing.assert_allclose(run_job(fw.fit, pipeline)[0].estimator_.coef_, expected)


def build_nested_search(request):
    columns = make_column_transformer((request(StandardScaler()), ["a", "b"]))
    grid = {"ridge": [request(Ridge(1)), request(Ridge(300))]}
    return GridSearchCV(make_pipeline(columns, request(Ridge())), grid, cv=2, scoring="r2")


@pytest.mark.parametrize(
    ("build", "y"),
    [
        (lambda request: OneVsRestClassifier(request(RidgeClassifier())), LABELS),
        (lambda request: FixedThresholdClassifier(request(GaussianNB()), threshold=0.4), LABELS),
        (lambda request: RFECV(request(Ridge()), cv=2, scoring="r2"), Y),
        (build_nested_search, Y),
    ],
)
def test_routing_only_meta_estimator_receives_weights_without_routing(build, y):
    with sklearn.config_context(enable_metadata_routing=True):
        expected = build(request_weights).fit(X, y, sample_weight=WEIGHTS)
    actual = run_job(fw.fit, build(lambda estimator: estimator), y)
    np.testing.assert_allclose(actual.predict(X), expected.predict(X))
    assert getattr(actual, "best_score_", 0) == pytest.approx(getattr(expected, "best_score_", 0))


@pytest.mark.parametrize("job", [fw.fit, fw.cross_val_score])
@pytest.mark.parametrize(
    "estimator",
    [
        KNeighborsRegressor(),
        LarsCV(),
        VotingRegressor([("ridge", make_pipeline(Ridge())), ("knn", KNeighborsRegressor())]),
        GridSearchCV(make_pipeline(StandardScaler(), KNeighborsRegressor()), {}),
    ],
)
def test_unweighted_final_model_raises(job, estimator):
    with pytest.raises(
        fw.FoldwiseError, match="takes no weights; leave out sample_weight='weight'"
    ):
        run_job(job, estimator)


def test_callable_scorer_receives_weights():
    search = GridSearchCV(Ridge(), {}, cv=3, scoring=compute_weighted_error)
    expected = search.fit(X, Y, sample_weight=WEIGHTS).best_score_
    actual = run_job(fw.cross_val_score, Ridge(), cv=3, scoring=compute_weighted_error)
    assert actual.mean() == pytest.approx(expected)


def test_scorer_without_weights_parameter_warns():
    with pytest.warns(UserWarning, match="'score' does not take sample_weight"):
        run_job(fw.cross_val_score, Ridge(), cv=2, scoring=lambda model, X, y: model.score(X, y))


def test_fairness_scorer_receives_weights_in_inner_search():
    scorer = fw.accuracy_and_disparate_impact([1], {"b": [(0, 9)]})
    expected = run_job(fw.cross_val_score, RidgeClassifier(), LABELS, cv=2, scoring=scorer).mean()
    for estimator in (RidgeClassifier(), make_pipeline(RidgeClassifier())):
        search = GridSearchCV(estimator, {}, cv=2, scoring=scorer)
        assert run_job(fw.fit, search, LABELS).best_score_ == pytest.approx(expected)


@pytest.mark.parametrize(
    ("scaler_request", "model_request", "score_request"),
    [(True, False, False), (False, True, False), (False, False, True), ("weight", True, "weight")],
)
@pytest.mark.parametrize("model", [Ridge(50), DecisionTreeRegressor(max_depth=2, random_state=0)])
def test_routing_requests_select_consumers(
    routing, model, scaler_request, model_request, score_request
):
    scaler = StandardScaler().set_fit_request(sample_weight=scaler_request)
    model = clone(model).set_fit_request(sample_weight=model_request)
    pipeline = make_pipeline(make_pipeline(scaler), model.set_score_request(sample_weight=False))
    scorer = make_scorer(r2_score).set_score_request(sample_weight=score_request)
    options = {"cv": 2, "scoring": {"r2": scorer, "default": None}}
    params = {"sample_weight": WEIGHTS} | ({"weight": WEIGHTS} if score_request == "weight" else {})
    expected = model_selection.cross_validate(pipeline, X, Y, params=params, cv=2, scoring=scorer)
    actual = run_job(fw.cross_validate, pipeline, return_estimator=True, **options)
    np.testing.assert_allclose(actual["test_r2"], expected["test_score"])
    assert actual["test_default"][0] == pytest.approx(actual["estimator"][0].score(X[:60], Y[:60]))


@pytest.mark.parametrize("options", [{"collect": False}, {"regime": "partial-transform"}])
def test_false_request_hides_weights_from_sequential_step(routing, options):
    def fit_model(request, weighted):
        scaler = StandardScaler().set_fit_request(sample_weight=True)
        model = SGDRegressor(max_iter=2, tol=None, random_state=0)
        pipeline = make_pipeline(scaler.set_params(with_mean=False, with_std=False), model)
        model.set_fit_request(sample_weight=request)
        return run_job(fw.fit, pipeline, weighted=weighted, **options)[-1].coef_

    expected = fit_model(False, weighted=False)
    np.testing.assert_array_equal(fit_model(False, weighted=True), expected)
    assert not np.allclose(fit_model(True, weighted=True), expected)


def test_alias_inside_meta_estimator_receives_weights(routing):
    model = VotingRegressor([("a", request_weights(Ridge(), "weight"))])
    model.estimators.append(("b", request_weights(Ridge(), False)))
    expected = clone(model).fit(X, Y, weight=WEIGHTS).predict(X)
    np.testing.assert_allclose(run_job(fw.fit, model).predict(X), expected)


def test_search_distinguishes_candidates_by_request(routing):
    candidates = [
        request_weights(DecisionTreeRegressor(max_depth=1), value) for value in (True, False)
    ]
    result = run_job(
        lambda estimators, data, **options: fw.search(estimators, None, data, **options),
        candidates,
        cv=2,
        scoring="r2",
    )
    params = {"sample_weight": WEIGHTS}
    expected = [
        model_selection.cross_val_score(model, X, Y, cv=2, scoring="r2", params=params).mean()
        for model in candidates
    ]
    np.testing.assert_allclose(result.cv_results_["mean_test_score"], expected)


def test_stored_fit_is_not_reused_when_routing_is_enabled():
    members = [("a", request_weights(Ridge())), ("b", request_weights(Ridge(), False))]
    model = VotingRegressor(members)
    run_job(fw.fit, model)
    with sklearn.config_context(enable_metadata_routing=True):
        actual = run_job(fw.fit, model).estimators_[1].coef_
    np.testing.assert_allclose(actual, Ridge().fit(X, Y).coef_)


@pytest.mark.parametrize(
    ("value", "message"),
    [(None, r"Ridge\(\) is unset"), ("other", "alias 'other'"), (False, "nothing requests")],
)
def test_ambiguous_request_raises(routing, value, message):
    pipeline = make_pipeline(
        request_weights(StandardScaler(), False), request_weights(Ridge(), value)
    )
    with pytest.raises(fw.FoldwiseError, match=message):
        run_job(fw.fit, pipeline)


def test_unset_request_of_lone_estimator_receives_weights(routing):
    expected = Ridge().fit(X, Y, sample_weight=WEIGHTS)
    model = run_job(fw.fit, Ridge())
    np.testing.assert_allclose(model.coef_, expected.coef_)
    assert run_job(fw.score, model) == pytest.approx(expected.score(X, Y, sample_weight=WEIGHTS))


def test_scorer_receives_requested_groups(routing):
    scorer = make_scorer(lambda y, predicted, groups: groups @ predicted)
    options = {"cv": GroupKFold(2), "scoring": scorer.set_score_request(groups=True)}
    expected = model_selection.cross_val_score(Ridge(), X, Y, params={"groups": GROUPS}, **options)
    actual = run_job(fw.cross_val_score, Ridge(), weighted=False, grouped=True, **options)
    np.testing.assert_allclose(actual, expected)


@pytest.mark.parametrize("is_routing_enabled", [False, True])
@pytest.mark.parametrize(
    "estimator",
    [
        GridSearchCV(Ridge(), GRID, cv=GroupKFold(2)),
        GridSearchCV(Ridge(), GRID, cv=fw.HashedKFold(2)),
        TransformedTargetRegressor(RidgeCV(cv=GroupKFold(2))),
        LassoCV(alphas=3, cv=GroupKFold(2)),
        make_pipeline(TargetEncoder(cv=GroupKFold(2)), Ridge()),
    ],
    ids=lambda estimator: type(estimator).__name__,
)
def test_inner_splitter_receives_groups(estimator, is_routing_enabled):
    with sklearn.config_context(enable_metadata_routing=True):
        params = {"groups": GROUPS}
        expected = model_selection.cross_val_score(estimator, X, Y, cv=GroupKFold(2), params=params)
    with sklearn.config_context(enable_metadata_routing=is_routing_enabled):
        actual = run_job(
            fw.cross_val_score, estimator, weighted=False, grouped=True, cv=GroupKFold(2)
        )
    np.testing.assert_allclose(actual, expected)


def test_inner_cv_estimator_receives_weights_and_groups():
    model = LassoCV(alphas=3, cv=GroupKFold(2))
    with sklearn.config_context(enable_metadata_routing=True):
        expected = clone(model).fit(X, Y, sample_weight=WEIGHTS, groups=GROUPS).mse_path_
    np.testing.assert_allclose(run_job(fw.fit, model, grouped=True).mse_path_, expected)


def test_protected_column_is_not_passed_as_groups():
    search = GridSearchCV(LogisticRegression(), {}, cv=fw.HashedKFold(2), scoring="neg_log_loss")
    options = {"cv": KFold(2), "scoring": fw.disparate_impact([1], {"b": [(0, 9)]})}
    result = run_job(fw.cross_validate, search, LABELS, False, return_estimator=True, **options)
    expected = search.fit(X[60:], LABELS[60:]).best_score_
    assert result["estimator"][0].best_score_ == pytest.approx(expected)
