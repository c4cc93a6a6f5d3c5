import sys
from operator import itemgetter

import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone
from sklearn.compose import make_column_transformer
from sklearn.feature_extraction.text import (
    CountVectorizer,
    HashingVectorizer,
    TfidfTransformer,
    TfidfVectorizer,
)
from sklearn.linear_model import RidgeClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer
from support.operators import Case, check_case, check_scores, fit_in_batches, format_case_id
from support.tables import make_table, make_table_subset

import foldwise as fw
from foldwise.backends.columnar.batch import Batch
from foldwise.backends.columnar.table import Table
from foldwise.flows.api.check_operator import assert_close
from foldwise.monoids.operator import FitContext
from foldwise.monoids.operators.feature_extraction.tokens import tokenize
from foldwise.monoids.registry import create_operator
from foldwise.monoids.requests import run_generator

VOCABULARY = ["snow", "jfk", "absent", "late crew"]
VECTORIZERS = [
    CountVectorizer(),
    CountVectorizer(ngram_range=(1, 3), min_df=2, max_df=0.3),
    CountVectorizer(ngram_range=(2, 2), max_features=17, stop_words="english"),
    CountVectorizer(binary=True, max_features=30, ngram_range=(1, 2), dtype=np.float32),
    CountVectorizer(lowercase=False, strip_accents="ascii", token_pattern=r"\w+"),
    CountVectorizer(analyzer="char_wb", ngram_range=(2, 3), min_df=0.05),
    CountVectorizer(
        tokenizer=lambda text: text.split(), token_pattern=None, preprocessor=str.upper
    ),
    CountVectorizer(vocabulary=VOCABULARY),
    TfidfVectorizer(),
    TfidfVectorizer(sublinear_tf=True, smooth_idf=False, norm="l1", max_features=9),
    TfidfVectorizer(vocabulary=VOCABULARY, ngram_range=(1, 2), binary=True),
    TfidfVectorizer(use_idf=False, analyzer=str.split),
    HashingVectorizer(n_features=64),
    HashingVectorizer(n_features=4, binary=True, norm=None, ngram_range=(1, 2)),
    HashingVectorizer(n_features=32, alternate_sign=False, analyzer="char", dtype=np.float32),
]


def make_notes_pipeline(*steps):
    """Declare the column selection row-wise, since checking that takes longer than the `steps`."""
    return make_pipeline(fw.declare_rowwise(FunctionTransformer(itemgetter("note"))), *steps)


def extract_tuple_terms(text):
    return [(len(text), text[:1])]


CASES = [
    *(Case(make_notes_pipeline(vectorizer), ["note"]) for vectorizer in VECTORIZERS),
    Case(make_notes_pipeline(CountVectorizer(), TfidfTransformer()), ["note"]),
    Case(make_notes_pipeline(HashingVectorizer(n_features=99), TfidfTransformer()), ["note"]),
    Case(TfidfTransformer(norm=None, smooth_idf=False, sublinear_tf=True), ["count", "skewed"]),
    Case(TfidfTransformer(use_idf=False), ["count", "skewed"]),
]


@pytest.mark.parametrize("case", CASES, ids=format_case_id)
def test_operator_matches_sklearn(case):
    check_case(case)


@pytest.mark.parametrize("vectorizer", VECTORIZERS[::4], ids=repr)
def test_single_column_frame_is_read_as_documents(vectorizer):
    frame = make_table_subset(["note"])
    fitted, expected = fit_in_batches(vectorizer, frame, rows=90), clone(vectorizer).fit(frame.note)
    assert fitted.get_params() == expected.get_params()
    new = make_table(seed=1).note + " unheard"
    output = fw.transform(fitted, fw.read(new.to_frame(), batch_rows=90), orchestrate=False)
    assert_close(output, expected.transform(new), 1e-7, "transform")


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"strip_accents": "unicode", "ngram_range": (1, 2)},
        {"strip_accents": "ascii", "lowercase": False, "token_pattern": r"(?u)\b\w+\b"},
        {"ngram_range": (2, 3), "stop_words": ["aa", "ab"]},
    ],
    ids=str,
)
@pytest.mark.parametrize("sigma", ["", "\u03a3" * 9])
def test_tokens_match_sklearn_analyzer(options, sigma):
    rng = np.random.default_rng(0)
    special_characters = (
        "\u0130\u0301\u0338\xa0\u2019\xdf\ufb01\xbd\u212a\u2028\x85\u0391\u4e2d\U0001f600"
    )
    alphabet = [*map(chr, range(128)), *"abAB '.:" * 9, *special_characters * 2, *sigma]
    drawn = [rng.integers(len(alphabet), size=rng.integers(30)) for _ in range(3000)]
    texts = ["".join(alphabet[index] for index in indices) for indices in drawn]
    points = (point for point in range(0, sys.maxunicode, 37) if not 0xD800 <= point < 0xE000)
    texts += [f"a{chr(point)}b {chr(point) * 2}" for point in points if point < 0x20000]
    vectorizer = CountVectorizer(**options)
    [tokens], rows = tokenize(vectorizer, Table.from_pandas(pd.Series(texts, dtype="str")))
    terms = np.split(tokens.terms.to_numpy(zero_copy_only=False)[tokens.codes], tokens.starts[1:-1])
    analyzer = vectorizer.build_analyzer()
    assert [sorted(terms[row]) for row in rows] == [sorted(analyzer(text)) for text in texts]


@pytest.mark.parametrize("vectorizer", [VECTORIZERS[2], VECTORIZERS[5], VECTORIZERS[8]], ids=repr)
def test_batch_tokenized_in_chunks(vectorizer, monkeypatch):
    monkeypatch.setattr(tokenize.__module__ + "._CHUNK_BYTES", 3000)
    fw.check_operator(
        make_notes_pipeline(vectorizer), make_table_subset(["note"]), batch_counts=[1]
    )


@pytest.mark.parametrize("rows", [1, 2, 5])
def test_empty_documents_and_new_term_in_last_row(rows):
    notes = pd.DataFrame({"note": ["", "?", "a", "snow snow", "zebra crossing"]})
    fitted = fit_in_batches(TfidfVectorizer(ngram_range=(1, 2)), notes, rows=rows)
    expected = TfidfVectorizer(ngram_range=(1, 2)).fit(notes.note)
    assert fitted.vocabulary_ == expected.vocabulary_
    np.testing.assert_allclose(fitted.idf_, expected.idf_)


@pytest.mark.parametrize(
    "convert",
    [
        lambda notes: notes.astype("category"),
        lambda notes: notes.astype("string"),
        lambda notes: notes.map(str.encode),
    ],
)
def test_documents_of_any_dtype(convert):
    frame = pd.DataFrame({"note": convert(make_table().note)})
    fw.check_operator(make_notes_pipeline(TfidfVectorizer()), frame, batch_counts=[3])


def test_non_string_terms_fall_back_to_memory():
    vectorizer = CountVectorizer(analyzer=extract_tuple_terms)
    frame = make_table_subset(["note"])
    fitted = fw.fit(make_notes_pipeline(vectorizer), frame, orchestrate=False)
    assert_close(
        fitted.transform(frame), make_notes_pipeline(vectorizer).fit_transform(frame), 0, "counts"
    )


def test_cross_validation():
    frame = make_table_subset(["note"], "binary")
    notes = make_column_transformer((TfidfVectorizer(ngram_range=(1, 2)), "note"))
    model = make_pipeline(notes, RidgeClassifier(tol=1e-12))
    check_scores(model, frame, "binary")


@pytest.mark.parametrize(
    ("estimator", "data", "message"),
    [
        (CountVectorizer(), {"note": ["some text"] * 99 + [np.nan]}, "invalid document"),
        (CountVectorizer(), {"note": ["some text"], "more": ["text"]}, "one column of text"),
        (CountVectorizer(stop_words="english"), {"note": ["the", "and"]}, "vocabulary is empty"),
        (CountVectorizer(min_df=2), {"note": ["snow", "wind"]}, "no terms remain"),
        (CountVectorizer(min_df=2, max_df=1), {"note": ["snow", "wind"]}, "fewer documents"),
        (HashingVectorizer(ngram_range=(2, 1)), {"note": ["snow"]}, "ngram_range"),
        (TfidfTransformer(), {"x": [1.0] * 99 + [np.nan]}, "'x' of its input holds a missing"),
    ],
)
def test_invalid_input_raises(estimator, data, message):
    with pytest.raises(ValueError, match=message):
        fit_in_batches(estimator, pd.DataFrame(data), rows=80)


def test_oversized_vocabulary_raises_budget_error():
    batch = Batch(Table.from_pandas(make_table().note), np.arange(400))
    operator = create_operator(CountVectorizer(ngram_range=(1, 3)))
    generator = operator.learn(FitContext(batch, memory_limit=50_000, column_names=["note"]))
    with pytest.raises(fw.BudgetError, match="terms of column 'note'"):
        run_generator(generator, lambda request: request.to_monoid(batch))
