"""The partial-transform regime: single-pass training, learning curves and early stopping."""

import numpy as np
import pytest
from sklearn.ensemble import RandomForestClassifier
from sklearn.impute import SimpleImputer
from sklearn.linear_model import Ridge, RidgeClassifier, SGDClassifier
from sklearn.pipeline import make_pipeline, make_union
from sklearn.preprocessing import MinMaxScaler, StandardScaler
from sklearn.svm import SVC
from support.jobs import FEATURES, ONE_EPOCH, make_preprocessed_pipeline, run_job
from support.tables import NUMERIC_COLUMNS, make_table_subset

import foldwise as fw

FRAME, VALIDATION = (
    make_table_subset(NUMERIC_COLUMNS, "label"),
    make_table_subset(NUMERIC_COLUMNS, "label", seed=1),
)
PARTIAL = {"target": "label", "regime": "partial-transform"}


def iter_partial_fit_models(frame, rows):
    """Train with scikit-learn's `partial_fit`, and yield the model after each batch."""
    scaler, model = StandardScaler(), SGDClassifier(**ONE_EPOCH)
    for start in range(0, len(frame), rows):
        batch = frame[start : start + rows]
        scaled = scaler.partial_fit(batch[NUMERIC_COLUMNS]).transform(batch[NUMERIC_COLUMNS])
        model.partial_fit(scaled, batch.label, np.unique(frame.label))
        yield make_pipeline(scaler, model)


def make_sgd_pipeline():
    return make_pipeline(StandardScaler(), SGDClassifier(**ONE_EPOCH))


@pytest.mark.parametrize("fuse", [True, False])
@pytest.mark.parametrize("frame", [FRAME, FRAME.sort_values("label")], ids=["mixed", "sorted"])
def test_training_matches_manual_partial_fit(frame, fuse):
    fitted = run_job(
        fw.fit, make_sgd_pipeline(), frame, rows=80, validation=VALIDATION, fuse=fuse, **PARTIAL
    )
    models = iter_partial_fit_models(frame, 80)
    expected = [
        (last := model).score(VALIDATION[NUMERIC_COLUMNS], VALIDATION.label) for model in models
    ]
    assert fitted.learning_curve_ == [
        {"rows": 80 * (index + 1), "score": pytest.approx(score)}
        for index, score in enumerate(expected)
    ]
    assert fitted[-1].coef_ == pytest.approx(last[-1].coef_, 1e-7)


def test_batch_is_scored_before_training_without_validation():
    fitted = run_job(fw.fit, make_sgd_pipeline(), FRAME, rows=100, **PARTIAL)
    later = (FRAME[start : start + 100] for start in (100, 200, 300))
    expected = [
        model.score(batch[NUMERIC_COLUMNS], batch.label)
        for model, batch in zip(iter_partial_fit_models(FRAME, 100), later, strict=False)
    ]
    assert [point["score"] for point in fitted.learning_curve_] == pytest.approx(expected)


def test_early_stopping_stops_reading_and_returns_best_model():
    consumed = []

    def stream():
        for index in range(40):
            consumed.append(index)
            batch = make_table_subset(NUMERIC_COLUMNS, "label", seed=index + 2)
            yield (
                batch
                if index < 2
                else batch.assign(label=batch.label.to_numpy()[::-1], normal=-9 * batch.normal)
            )

    model = make_pipeline(StandardScaler(), RidgeClassifier())
    fitted = run_job(
        fw.fit, model, stream(), validation=VALIDATION, scoring="f1_macro", patience=3, **PARTIAL
    )
    scores = [point["score"] for point in fitted.learning_curve_]
    assert len(consumed) <= len(scores) + 2 < 10
    assert len(scores) - 1 - np.argmax(scores) == 3
    assert run_job(
        fw.score, fitted, VALIDATION, target="label", scoring="f1_macro"
    ) == pytest.approx(max(scores))


def test_monoidal_steps_train_on_all_rows():
    frame = make_table_subset(["gapped", "normal"], "amount")
    steps = make_pipeline(
        make_union(SimpleImputer(), make_pipeline(SimpleImputer(), MinMaxScaler())), Ridge()
    )
    fitted = run_job(fw.fit, steps, frame, rows=90, **PARTIAL | {"target": "amount"})
    assert fitted[0].transformer_list[0][1].statistics_ == pytest.approx(frame.iloc[:, :2].mean())
    assert fitted.score(frame.iloc[:, :2], frame.amount) > 0.2


def test_interrupted_job_resumes_from_last_batch(tmp_path):
    calls = []

    class InterruptingScorer:
        def __call__(self, model, X, y):
            calls.append(len(X))
            if len(calls) == 3:
                raise KeyboardInterrupt
            return model.score(X, y)

        def __reduce__(self):
            return str, ("the same scorer in both runs",)

    options = {"rows": 50, "scoring": InterruptingScorer(), "store": tmp_path, **PARTIAL}
    with pytest.raises(KeyboardInterrupt):
        run_job(fw.fit, make_sgd_pipeline(), FRAME, **options)
    resumed = run_job(fw.fit, make_sgd_pipeline(), FRAME, **options)
    assert len(calls) == 7 + 1
    uninterrupted = run_job(fw.fit, make_sgd_pipeline(), FRAME, rows=50, **PARTIAL)
    assert resumed.learning_curve_ == uninterrupted.learning_curve_
    assert resumed[-1].coef_.tolist() == uninterrupted[-1].coef_.tolist()


def test_unsupported_step_error_names_step():
    with pytest.raises(fw.FoldwiseError, match=r"\(OneHotEncoder\) is not convergent"):
        run_job(
            fw.fit,
            make_preprocessed_pipeline(RidgeClassifier()),
            make_table_subset(FEATURES, "label"),
            **PARTIAL,
        )
    with pytest.raises(fw.FoldwiseError, match="SVC has no partial_fit"):
        run_job(fw.fit, SVC(), FRAME, **PARTIAL)
    with pytest.raises(fw.FoldwiseError, match="RandomForestClassifier does not learn batch by"):
        run_job(fw.fit, RandomForestClassifier(), FRAME, **PARTIAL)
    with pytest.raises(fw.FoldwiseError, match="StandardScaler has no score for patience="):
        run_job(fw.fit, StandardScaler(), FRAME, rows=100, patience=2, **PARTIAL)
