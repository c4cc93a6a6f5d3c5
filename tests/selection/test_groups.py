"""The successive halving of `recommend` keeps each group in one fold."""

import numpy as np
import pandas as pd
import pytest
from sklearn.naive_bayes import GaussianNB
from support.jobs import run_job

import foldwise as fw
from foldwise.selection import successive_halving


def build_frame(group_count):
    """Feature x identifies the group."""
    groups = np.arange(120) % group_count
    return pd.DataFrame({"user": groups * 10, "x": groups / 7, "y": np.arange(120) // 60})


def test_halving_tests_on_unseen_groups(monkeypatch):
    splits = []

    def record_split(self, choice, split, seed):
        splits.append(split)
        return np.ones(24)

    monkeypatch.setattr(successive_halving.SuccessiveHalving, "_score_choice", record_split)
    run_job(fw.recommend, GaussianNB(), build_frame(20), target="y", groups="user")
    assert splits
    for split in splits:
        assert split.X.shape[1] == 1
        assert not np.isin(split.X_test, split.X).any()


def test_fewer_groups_than_folds_raises():
    with pytest.raises(fw.FoldwiseError, match=r"needs 5 groups.*groups= has 3"):
        run_job(fw.recommend, GaussianNB(), build_frame(3), target="y", groups="user")
