"""Tokenization of a batch's documents, equivalent to a vectorizer's analyzer."""

import array
import string
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import count, pairwise
from typing import Any, Self

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from scipy import sparse

from foldwise.backends.columnar import columns, features
from foldwise.backends.columnar.columns import Array, DictionaryColumn
from foldwise.backends.columnar.features import Features
from foldwise.backends.columnar.table import Table
from foldwise.backends.errors import DataError

# Token patterns that match maximal runs of word characters, with the minimum length of a match.
_MIN_TOKEN_LENGTHS = {
    flags + pattern: length
    for flags in ("", "(?u)")
    for pattern, length in ((r"\b\w\w+\b", 2), (r"\b\w+\b", 1), (r"\w+", 1))
}
_CHUNK_BYTES = 2_000_000
_WORD_CHARS = string.ascii_letters + string.digits + "_"
# The lowercase form of a capital sigma depends on its neighbors, even across these characters.
_SIGMA, _CASE_IGNORABLE = "\N{GREEK CAPITAL LETTER SIGMA}".encode(), "'.:^`"


@dataclass(frozen=True)
class Tokens:
    """Tokenized documents. Document `i` is the `terms` at `codes[starts[i]:starts[i + 1]]`."""

    terms: pa.Array
    codes: Array
    starts: Array

    def filter(self, mask: Array) -> Self:
        """Return the token occurrences that `mask` selects."""
        starts = self.starts - np.searchsorted(np.flatnonzero(~mask), self.starts)
        return type(self)(self.terms, self.codes[mask], starts)

    def to_matrix(self, term_columns: Array, width: int, values: Array) -> sparse.csr_matrix:
        """Sum each term's `values` per document into its column. Column -1 drops the term."""
        tokens = self if (term_columns >= 0).all() else self.filter((term_columns >= 0)[self.codes])
        indices = term_columns.astype(np.int32)[tokens.codes]
        parts = values[tokens.codes], indices, tokens.starts.copy()
        matrix = sparse.csr_matrix(parts, (len(self.starts) - 1, width))
        matrix.sum_duplicates()
        return matrix


def get_documents(X: Features) -> Features:
    """Convert a one-column frame to a series, because files are always read as frames."""
    if not (isinstance(X, Table) and X.form == "frame"):
        return X
    if len(X.columns) != 1:
        raise DataError(
            f"it takes one column of text, and got {len(X.columns)}. Choose one by its name, "
            "not by a list, in a ColumnTransformer."
        )
    return Table(X.columns, X.names, X.row_count, "series")


def tokenize(vectorizer: Any, X: Features) -> tuple[Iterable[Tokens], Array | None]:
    """Return the tokens of the distinct documents in chunks, and each row's document index.

    The indices are None if row `i` is document `i`.
    """
    X = get_documents(X)
    column = X.columns[0] if isinstance(X, Table) and X.form == "series" else None
    if isinstance(column, pd.Series) and column.dtype != object:
        column = columns.from_arrow(pa.array(column))
    if not isinstance(column, DictionaryColumn) or (column.codes < 0).any():
        return [_run_analyzer(vectorizer.build_analyzer(), features.to_native(X))], None
    column = column.compact()
    is_identity = len(column.values) == len(column) and (np.diff(column.codes) > 0).all()
    return _iter_chunks(vectorizer, column.values), None if is_identity else column.codes


def _iter_chunks(vectorizer: Any, texts: pa.Array) -> Iterator[Tokens]:
    """Tokenize `texts` in chunks, since tokens take many times the memory of their text."""
    min_n, max_n = vectorizer.ngram_range
    size = _CHUNK_BYTES // max(max_n, 1) // (1 if vectorizer.analyzer == "word" else 4)
    chunk_ids = np.cumsum(pc.binary_length(texts).to_numpy()) // size
    for start, stop in pairwise([0, *np.flatnonzero(np.diff(chunk_ids)) + 1, len(texts)]):
        if _can_split_ascii(vectorizer):
            yield _build_ngrams(_extract_words(vectorizer, texts[start:stop]), min_n, max_n)
        else:
            yield _run_analyzer(vectorizer.build_analyzer(), texts[start:stop].to_pylist())


def _run_analyzer(analyzer: Any, texts: Iterable[Any]) -> Tokens:
    term_ids: defaultdict[str, int] = defaultdict(count().__next__)
    codes, starts = array.array("i"), array.array("q", [0])
    for text in texts:
        codes.extend(map(term_ids.__getitem__, analyzer(text)))
        starts.append(len(codes))
    return Tokens(pa.array(list(term_ids), pa.string()), np.asarray(codes), np.asarray(starts))


def _can_split_ascii(vectorizer: Any) -> bool:
    return bool(
        vectorizer.analyzer == "word"
        and vectorizer.preprocessor is None
        and vectorizer.tokenizer is None
        and not callable(vectorizer.strip_accents)
        and vectorizer.token_pattern in _MIN_TOKEN_LENGTHS
        and vectorizer.ngram_range[0] >= 1
    )


def _extract_words(vectorizer: Any, texts: pa.Array) -> Tokens:
    """Return the words of each text, without the stop words.

    Neither a token, nor lowercasing, nor accent stripping spans an ASCII non-word character, so the
    texts are split there. A segment of ASCII word characters is already a token. Every other
    distinct segment goes through the vectorizer's preprocessor and tokenizer once.
    """
    segments = _split_ascii(texts, vectorizer.lowercase)
    matches = pc.match_substring_regex(segments.terms, "^[A-Za-z0-9_]*$")
    lengths = pc.binary_length(segments.terms).to_numpy()
    is_ascii = matches.to_numpy(zero_copy_only=False)
    is_word = is_ascii & (lengths >= _MIN_TOKEN_LENGTHS[vectorizer.token_pattern])
    prepare, split = vectorizer.build_preprocessor(), vectorizer.build_tokenizer()
    others = segments.terms.filter(~is_ascii).to_pylist()
    inner = _run_analyzer(lambda segment: split(prepare(segment)), others)
    dictionaries = [segments.terms.filter(is_word), inner.terms]
    terms, (word_ids, inner_ids) = columns.unify_dictionaries(dictionaries)
    # Each distinct segment expands to `sizes` entries of `term_ids`, starting at `offsets`.
    term_ids = np.concatenate([word_ids, inner_ids[inner.codes], [0]]).astype(np.int32)
    sizes, offsets = is_word.astype(np.int32), np.cumsum(is_word) - 1
    sizes[~is_ascii], offsets[~is_ascii] = np.diff(inner.starts), len(word_ids) + inner.starts[:-1]
    if sizes.max(initial=0) <= 1:
        segments = segments.filter((sizes > 0)[segments.codes])
        words = Tokens(terms, term_ids[offsets][segments.codes], segments.starts)
    else:
        counts = sizes[segments.codes]
        ends = np.append(0, np.cumsum(counts))
        indices = (offsets[segments.codes] - ends[:-1]).repeat(counts) + np.arange(ends[-1])
        words = Tokens(terms, term_ids[indices], ends[segments.starts])
    if not (stop_words := vectorizer.get_stop_words()):
        return words
    strings = [word for word in stop_words if isinstance(word, str)]
    is_stop_word = pc.is_in(terms, pa.array(strings, pa.string()))
    return words.filter(~is_stop_word.to_numpy(zero_copy_only=False)[words.codes])


def _split_ascii(texts: pa.Array, lower: bool) -> Tokens:
    # Copy, because a slice shares the buffers of the entire column.
    _, offsets, data = pa.concat_arrays([texts.cast(pa.string())]).buffers()
    content = data.to_pybytes()
    preserved = _WORD_CHARS + _CASE_IGNORABLE * (lower and _SIGMA in content)
    table = bytes(byte if byte > 127 or chr(byte) in preserved else ord(" ") for byte in range(256))
    spaced = pa.py_buffer(content.translate(table.lower() if lower else table))
    lists = pc.ascii_split_whitespace(pa.StringArray.from_buffers(len(texts), offsets, spaced))
    coded = lists.flatten().dictionary_encode()
    return Tokens(coded.dictionary, coded.indices.to_numpy(), lists.offsets.to_numpy())


def _build_ngrams(words: Tokens, min_n: int, max_n: int) -> Tokens:
    """Return the n-grams of `min_n` to `max_n` words. Each distinct n-gram is joined once."""
    if max_n == 1:
        return words
    remaining = words.starts[1:].repeat(np.diff(words.starts)) - np.arange(len(words.codes))
    levels, terms, codes = [], words.terms, words.codes
    for size in range(1, max_n + 1):
        if size > 1:
            indices = np.flatnonzero(remaining >= size)
            last_words = words.codes[indices + size - 1]
            keys = codes[indices].astype(np.int64) * len(words.terms) + last_words
            codes = np.full(len(remaining), -1, np.int32)
            codes[indices], pairs = pd.factorize(keys)
            heads, tails = np.divmod(pairs, max(len(words.terms), 1))
            terms = pc.binary_join_element_wise(terms.take(heads), words.terms.take(tails), " ")
        if size >= min_n:
            levels.append((terms, codes))
    return _merge_ngrams(levels, words.starts)


def _merge_ngrams(levels: Sequence[tuple[pa.Array, Array]], starts: Array) -> Tokens:
    """Interleave the n-grams of all sizes by their first word. Code -1 means no n-gram."""
    offsets = np.cumsum([0, *(len(terms) for terms, _ in levels[:-1])], dtype=np.int32)
    codes = np.column_stack([codes for _, codes in levels])
    terms = pa.concat_arrays([terms for terms, _ in levels])
    tokens = Tokens(terms, (codes + offsets).ravel(), starts.astype(np.int64) * len(levels))
    return tokens.filter(codes.ravel() >= 0)
