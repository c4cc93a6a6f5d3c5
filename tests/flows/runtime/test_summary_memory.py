"""A summary with one entry per class is refused before a batch with many classes allocates it."""

import tracemalloc

import numpy as np
import pandas as pd
import psutil
import pytest
from sklearn.compose import make_column_transformer
from sklearn.feature_extraction.text import HashingVectorizer
from sklearn.feature_selection import SelectKBest
from sklearn.pipeline import make_pipeline
from support.jobs import run_job

import foldwise as fw


def test_many_classes_raise_before_allocation():
    frame = pd.DataFrame({"text": ["red fox"] * 2000, "y": np.arange(2000) // 2})
    vectorizer = make_column_transformer((HashingVectorizer(n_features=20_000), "text"))
    memory = psutil.Process().memory_info().rss + 400_000_000  # the summary takes 480 MB
    tracemalloc.start()
    try:
        with pytest.raises(fw.BudgetError, match="Raise memory="):
            run_job(
                fw.fit, make_pipeline(vectorizer, SelectKBest()), frame, target="y", memory=memory
            )
        assert tracemalloc.get_traced_memory()[1] < 100_000_000
    finally:
        tracemalloc.stop()
