"""High-cardinality encoders match scikit-learn without indexing all categories."""

import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone
from sklearn.compose import make_column_transformer
from sklearn.preprocessing import OneHotEncoder, OrdinalEncoder, TargetEncoder, _encoders
from support.jobs import call_without_warnings, run_job

import foldwise as fw
from foldwise.backends.columnar import columns
from foldwise.backends.columnar.lookup import UNKNOWN, CategoryLookup
from foldwise.flows.api.check_operator import assert_close
from foldwise.monoids.operators.preprocessing.encoders import make_low_memory_encoder

UNKNOWN_OPTIONS = {"handle_unknown": "use_encoded_value", "unknown_value": -1}


def make_users(rows, seed):
    rng = np.random.default_rng(seed)
    names = pd.Series([f"é{user_id}" for user_id in rng.integers(0, 30_000, rows)], dtype=object)
    names[::50], names[1::50] = None, np.nan
    return pd.DataFrame({"user": names, "age": rng.integers(0, 90, rows)})


@pytest.mark.parametrize(
    "encoder",
    [
        OrdinalEncoder(**UNKNOWN_OPTIONS, encoded_missing_value=-2),
        OrdinalEncoder(**UNKNOWN_OPTIONS, min_frequency=3),
        OneHotEncoder(handle_unknown="ignore", drop="first"),
        OneHotEncoder(handle_unknown="infrequent_if_exist", max_categories=200),
        TargetEncoder(),
    ],
)
def test_low_memory_encoder_matches_sklearn(encoder):
    X, new = make_users(20_000, 0), make_users(300, 1)
    fitted = clone(encoder).fit(X, np.linspace(0, 1, len(X)))
    assert make_low_memory_encoder(fitted) is not fitted
    actual, expected = (
        call_without_warnings(model.transform, new)
        for model in (make_low_memory_encoder(fitted), fitted)
    )
    assert_close(actual, expected, 0, "the output")


def test_low_memory_encoder_rejects_unknown_value():
    X = make_users(20_000, 0)
    with pytest.raises(ValueError, match=r"unknown categories \['nobody'\]"):
        make_low_memory_encoder(OrdinalEncoder().fit(X)).transform(X[:3].assign(user="nobody"))


def test_sklearn_never_indexes_all_categories(monkeypatch):
    X, sizes, encode = make_users(20_000, 0), [], _encoders._encode
    pipeline = make_column_transformer((OrdinalEncoder(), ["user"]), remainder="passthrough")
    expected = clone(pipeline).fit_transform(X)

    def record_size(values, *, uniques, **options):
        sizes.append(len(uniques))
        return encode(values, uniques=uniques, **options)

    monkeypatch.setattr(_encoders, "_encode", record_size)
    fitted = run_job(fw.fit, pipeline, X, rows=5000)
    assert_close(run_job(fw.transform, fitted, X, rows=5000), expected, 0, "the output")
    assert 0 < max(sizes) < 100


@pytest.mark.parametrize(
    "categories",
    [["b", "", "é", "a", None, np.nan], ["z"], ["1", "a", np.nan], [1, "a", 2.5], [None], [3, 1]],
)
@pytest.mark.parametrize(
    "values", [["é", "zz", "a", "", "0", "b", "z"], [1, "a", "1", 2.5], [3, 1, 7], [None], []]
)
def test_lookup_matches_linear_search(categories, values):
    column = columns.dictionary_encode(pd.Series(values, dtype=object), allow_mixed=True)
    expected = [
        next(
            (index for index, category in enumerate(categories) if repr(category) == repr(value)),
            UNKNOWN,
        )
        for value in column.get_dictionary().tolist()
    ]
    assert CategoryLookup(np.array(categories, object))(column).tolist() == expected
