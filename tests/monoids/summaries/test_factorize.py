"""Factorization in buckets gives the same result as Arrow's dictionary encoding."""

import numpy as np
import pyarrow as pa
import pytest

from foldwise.backends.columnar import factorize

INTEGERS = np.random.default_rng(0).integers(0, 300, 1001)
WORDS = [*(f"é{value}" * (value % 4) for value in INTEGERS[1:]), ""]


@pytest.mark.parametrize(
    "values",
    [
        pa.array(WORDS),
        pa.array(WORDS, pa.large_binary()),
        pa.array(["skipped", *WORDS])[1:],
        pa.array(INTEGERS),
        pa.array(INTEGERS / 7),
        pa.array(INTEGERS, pa.timestamp("s", "Europe/Paris")),
        pa.array(["same"] * 1001),
    ],
)
def test_bucketed_factorization_matches_arrow(monkeypatch, values):
    monkeypatch.setattr(factorize, "_CHUNK_SIZE", 100)
    distinct, indices = factorize.factorize_values(values)
    expected = values.dictionary_encode()
    assert distinct == expected.dictionary
    assert indices.tolist() == expected.indices.to_pylist()
