"""Operators for HashingVectorizer, CountVectorizer and TfidfVectorizer."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from itertools import repeat
from numbers import Integral
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from scipy import sparse
from sklearn.base import clone
from sklearn.feature_extraction.text import CountVectorizer, HashingVectorizer, TfidfVectorizer
from sklearn.preprocessing import normalize

from foldwise.backends.columnar import columns, features
from foldwise.backends.columnar.batch import Batch
from foldwise.backends.columnar.columns import Array
from foldwise.backends.columnar.features import Features
from foldwise.backends.errors import BudgetError, DataError
from foldwise.backends.runtime.sizes import format_size
from foldwise.monoids.compat.sklearn import hash_features
from foldwise.monoids.fallback import InMemoryOperator
from foldwise.monoids.monoid import ReductionTree
from foldwise.monoids.operator import (
    FitContext,
    Kernel,
    Operator,
    StatelessOperator,
    suppress_warnings,
)
from foldwise.monoids.operators.feature_extraction.tfidf import set_idf
from foldwise.monoids.operators.feature_extraction.tokens import Tokens, get_documents, tokenize
from foldwise.monoids.registry import register
from foldwise.monoids.requests import AggregateRequest, FitGenerator
from foldwise.monoids.summaries.counts import ROW_COUNT, Sum
from foldwise.monoids.summaries.grouped import GroupedSummary

type CountFunction = Callable[[Iterable[Tokens]], Iterable[Features]]

# The parameters that determine a document's terms: those that all vectorizers share, except for
# the source of the documents and the format of the output.
_SHARED_PARAMETERS = CountVectorizer().get_params().keys() & HashingVectorizer().get_params().keys()
_ANALYZER_PARAMETERS = sorted(_SHARED_PARAMETERS - {"input", "binary", "dtype"})
# A term's string, index and dictionary entry, and the copies made to hash and serialize them.
_BYTES_PER_TERM = 250


class VectorizerOperator(Operator):
    """Base class that analyzes each distinct document of a batch once."""

    @classmethod
    def accepts(cls, estimator: Any) -> bool:
        return bool(estimator.input == "content")

    def apply_estimator(self, fitted: Any, method: str, *inputs: Batch) -> Features:
        return super().apply_estimator(fitted, method, _to_documents(inputs[0]))

    def fit_witness(self, dummy_batch: Batch, y: Any = None, **parameters: Any) -> Any:
        return super().fit_witness(_to_documents(dummy_batch), y, **parameters)

    def get_fingerprint_state(self, fitted: Any) -> Any:
        """Omit the fitted vectorizer, which stores a memory address that differs between runs."""
        return clone(fitted), _get_vocabulary(fitted), getattr(fitted, "idf_", None)

    def make_kernel(self, fitted: Any, method: str, example: Batch) -> Kernel | None:
        if not self.has_text_terms(example):
            return None
        return partial(_vectorize, _make_analyzer_vectorizer(fitted), self.make_counter(fitted))

    def make_counter(self, fitted: Any) -> CountFunction:
        """Return the function that converts chunks of tokens to output matrices."""
        raise NotImplementedError

    def has_text_terms(self, example: Batch) -> bool:
        """Return whether the example's terms are strings. A custom analyzer may yield any object."""
        with suppress_warnings():
            analyzer = _make_analyzer_vectorizer(self.estimator).build_analyzer()
            texts = features.to_native(get_documents(example.X))
            return all(isinstance(term, str) for text in texts for term in analyzer(text))


@register(HashingVectorizer)
class HashingVectorizerOperator(VectorizerOperator, StatelessOperator):
    """A frame with one column is treated as that column."""

    def make_counter(self, fitted: Any) -> CountFunction:
        return partial(map, partial(_hash_tokens, fitted))


@register(CountVectorizer, TfidfVectorizer)
class CountVectorizerOperator(VectorizerOperator):
    """Every term counts against the memory budget until the pass ends, even if `min_df` then drops
    it. A frame with one column is treated as that column. If the terms are not strings, it is
    fitted in memory.
    """

    def learn(self, context: FitContext) -> FitGenerator[Any]:
        is_fixed = self.estimator.vocabulary is not None
        fitted = self.fit_witness(context.example, **({} if is_fixed else {"vocabulary": ["term"]}))
        if not self.has_text_terms(context.example):
            return (yield from InMemoryOperator(self.estimator).learn(context))
        use_idf = getattr(fitted, "use_idf", False)
        if is_fixed and not use_idf:
            return fitted
        vocabulary = pa.array(fitted.get_feature_names_out(), pa.string()) if is_fixed else None
        options = {"vectorizer": _make_analyzer_vectorizer(fitted), "vocabulary": vocabulary}
        row_count, summary = yield ROW_COUNT, AggregateRequest(_count_terms, options)
        terms, counts = summary.values, summary.parts[0].value[:-2]
        if is_fixed:
            frequencies = np.zeros(len(fitted.vocabulary_))
            frequencies[pc.index_in(terms, vocabulary).to_numpy()] = counts[:, 0]
        else:
            selected = self._select_terms(terms, counts, row_count.value)
            _check_term_memory(terms := terms.take(selected), context)
            fitted.vocabulary_ = dict(zip(terms.to_pylist(), range(len(terms)), strict=True))
            fitted.fixed_vocabulary_, frequencies = False, counts[selected, 0]
        if isinstance(fitted, TfidfVectorizer):
            fitted._tfidf.n_features_in_ = len(frequencies)
            if use_idf:
                set_idf(fitted._tfidf, frequencies, row_count.value)
        return fitted

    def make_counter(self, fitted: Any) -> CountFunction:
        terms, indices = _get_vocabulary(fitted)
        is_text = np.fromiter(map(isinstance, terms, repeat(str)), bool, len(terms))
        vocabulary = pa.array(terms[is_text], pa.string())
        return partial(_iter_count_matrices, fitted, vocabulary, indices[is_text])

    def _select_terms(self, terms: pa.Array, counts: Array, row_count: int) -> Array:
        """Return the indices of the terms to keep, in the order of the output columns."""
        estimator = self.estimator
        if not len(terms):
            raise DataError("the vocabulary is empty; perhaps the documents hold only stop words.")
        min_count, max_count = (
            bound if isinstance(bound, Integral) else bound * row_count
            for bound in (estimator.min_df, estimator.max_df)
        )
        if max_count < min_count:
            raise DataError(f"max_df means fewer documents than min_df: {max_count} < {min_count}.")
        selected = np.flatnonzero((min_count <= counts[:, 0]) & (counts[:, 0] <= max_count))
        if not len(selected):
            raise DataError("no terms remain after pruning; lower min_df or raise max_df.")
        selected = selected[pc.sort_indices(terms.take(selected)).to_numpy()]
        if estimator.max_features is None:
            return np.asarray(selected)
        # Ties break as in scikit-learn only if the same sort runs on the same dtype.
        dtype = sparse.csr_matrix((1, 1), dtype=estimator.dtype).sum(axis=0).dtype
        totals = counts[selected, 0 if estimator.binary else 1].astype(dtype)
        return np.asarray(selected[np.sort((-totals).argsort()[: estimator.max_features])])


def _to_documents(batch: Batch) -> Batch:
    return replace(batch, X=get_documents(batch.X))


def _get_vocabulary(fitted: Any) -> tuple[Array, Array]:
    vocabulary = getattr(fitted, "vocabulary_", {})
    return np.fromiter(vocabulary, object), np.fromiter(vocabulary.values(), np.int64)


def _make_analyzer_vectorizer(vectorizer: Any) -> Any:
    return CountVectorizer(**{name: getattr(vectorizer, name) for name in _ANALYZER_PARAMETERS})


def _count_terms(batch: Batch, vectorizer: Any, vocabulary: pa.Array | None) -> GroupedSummary:
    # Use a copy, because building an analyzer modifies the vectorizer.
    chunks, document_ids = tokenize(_make_analyzer_vectorizer(vectorizer), batch.X)
    repeats = None if document_ids is None else np.bincount(document_ids)
    offset, tree = 0, ReductionTree()
    for index, tokens in enumerate(chunks):
        chunk = slice(offset, offset := offset + len(tokens.starts) - 1)
        chunk_repeats = None if repeats is None else repeats[chunk]
        tree.add(index, _count_chunk(tokens, chunk_repeats, vocabulary))
    total: GroupedSummary = tree.pop_total()
    return total


def _count_chunk(
    tokens: Tokens, repeats: Array | None, vocabulary: pa.Array | None
) -> GroupedSummary:
    """Count the rows and occurrences of each term. `repeats` is the rows per distinct document."""
    width = len(tokens.terms)
    matrix = tokens.to_matrix(np.arange(width), width, np.ones(width, np.int32))
    repeats = None if repeats is None else repeats.repeat(np.diff(matrix.indptr))
    occurrences = matrix.data if repeats is None else matrix.data * repeats
    totals = [np.bincount(matrix.indices, weights, width + 2) for weights in (repeats, occurrences)]
    counts = np.column_stack(totals).astype(np.int64)
    used = counts[:-2, 0] > 0
    if vocabulary is not None:
        used &= pc.is_in(tokens.terms, vocabulary).to_numpy(zero_copy_only=False)
    return GroupedSummary(tokens.terms.filter(used), (Sum(counts[np.append(used, (True, True))]),))


def _check_term_memory(terms: pa.Array, context: FitContext) -> None:
    if (size := _BYTES_PER_TERM * len(terms) + 2 * terms.nbytes) > context.memory_limit:
        raise BudgetError(
            f"the {len(terms):,} terms of column {context.column_names[0]!r} take about "
            f"{format_size(size)}, and {format_size(context.memory_limit)} is left. Raise memory=, set "
            "max_features or min_df, or use HashingVectorizer."
        )


def _vectorize(vectorizer: Any, counter: CountFunction, batch: Batch) -> Features:
    chunks, document_ids = tokenize(vectorizer, batch.X)
    output = features.stack(list(counter(chunks)))
    return output if document_ids is None else features.take(output, document_ids)


def _iter_count_matrices(
    fitted: Any, vocabulary: pa.Array, vocabulary_indices: Array, chunks: Iterable[Tokens]
) -> Iterator[Features]:
    """Yield each chunk's matrix. Terms are looked up in Arrow, since a dict would hold the GIL."""
    chunks = list(chunks)
    terms, slots = columns.unify_dictionaries([tokens.terms for tokens in chunks])
    indices = np.full(len(terms) + 1, -1)  # the last entry absorbs absent terms
    indices[pc.index_in(vocabulary, terms).fill_null(-1).to_numpy()] = vocabulary_indices
    for tokens, term_ids in zip(chunks, slots, strict=True):
        ones = np.ones(len(term_ids), fitted.dtype)
        matrix = tokens.to_matrix(indices[term_ids], len(fitted.vocabulary_), ones)
        if fitted.binary:
            matrix.data.fill(1)
        use_idf = isinstance(fitted, TfidfVectorizer)
        yield fitted._tfidf.transform(matrix, copy=False) if use_idf else matrix


def _hash_tokens(fitted: Any, tokens: Tokens) -> Features:
    # Hash the terms as one document. The result keeps their order and does not sum duplicates.
    terms = [zip(tokens.terms.to_pylist(), repeat(1))]
    width = fitted.n_features
    indices, _, signs = hash_features(terms, width, fitted.dtype, fitted.alternate_sign, 0)
    matrix = tokens.to_matrix(indices, width, signs)
    if fitted.binary:
        matrix.data.fill(1)
    return matrix if fitted.norm is None else normalize(matrix, fitted.norm, copy=False)
