"""Peak memory, as the operating system measures it, stays within the budget for any data size."""

import subprocess
import sys

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet
import pytest
from sklearn.linear_model import Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, OrdinalEncoder, TargetEncoder
from support.jobs import FEATURES, run_job
from support.tables import make_table_subset

import foldwise as fw
from foldwise.flows.runtime.budget import MemoryBudget
from foldwise.flows.training import request_resolver
from foldwise.monoids.monoid import get_summary_size

JOB = """
import sys
from sklearn.feature_selection import SelectKBest
from sklearn.linear_model import SGDClassifier
from sklearn.preprocessing import OneHotEncoder
from support.jobs import ONE_EPOCH, make_preprocessed_pipeline
import foldwise as fw
# The dense one-hot encoding of one batch would exceed the budget.
encoder = OneHotEncoder(sparse_output=False)
pipeline = make_preprocessed_pipeline(SelectKBest(k=5), SGDClassifier(**ONE_EPOCH), encoder=encoder)
fw.fit(pipeline, sys.argv[1], target="label", memory="480MB", orchestrate=False, store=sys.argv[2])
print(fw.last_report().peak_memory, fw.last_report().spilled)
"""


def test_csv_fit_stays_within_budget(tmp_path, request):
    frame = make_table_subset(FEATURES, "label", rows=50_000).round(2)
    frame["city"] = (frame.index % 250).map("town {}".format)
    pa.csv.write_csv(pa.concat_tables([pa.table(frame)] * 16), tmp_path / "table.csv")
    command = [sys.executable, "-c", JOB, tmp_path / "table.csv", tmp_path / "store"]
    result = subprocess.run(
        command, capture_output=True, text=True, check=True, cwd=request.config.rootpath / "tests"
    )
    peak, spilled = map(int, result.stdout.split())
    assert 200e6 < peak < 480e6
    assert spilled > 10e6


@pytest.mark.parametrize("encoder", [OrdinalEncoder(), OneHotEncoder()])
def test_category_limit_depends_on_count_and_length(encoder, monkeypatch):
    monkeypatch.setattr(MemoryBudget, "step_limit", 4_000_000)
    users = pd.Series(np.arange(40_000).astype(str))
    assert len(run_job(fw.fit, encoder, users[:20_000].to_frame("user")).categories_[0]) == 20_000
    for oversized in (users, users[:20_000].str.zfill(30)):
        with pytest.raises(fw.BudgetError, match=f"'user' has {len(oversized):,} distinct values"):
            run_job(fw.fit, encoder, oversized.to_frame("user"))


def test_category_limit_counts_every_fold(monkeypatch):
    monkeypatch.setattr(MemoryBudget, "step_limit", 4_000_000)
    frame = pd.DataFrame({"user": np.arange(10_000).astype(str), "y": np.arange(10_000.0)})
    encoder = OrdinalEncoder(handle_unknown="use_encoded_value", unknown_value=-1)
    pipeline = make_pipeline(encoder, Ridge())
    with pytest.raises(fw.BudgetError, match=r"'user' has 9,000 distinct .* in 10 folds"):
        run_job(fw.cross_val_score, pipeline, frame, target="y", cv=10, algebra=False)


CATEGORIES_JOB = """
import sys
from sklearn.compose import make_column_transformer
from sklearn.preprocessing import OrdinalEncoder
import foldwise as fw
pipeline = make_column_transformer((OrdinalEncoder(), ["user"]))
fitted = fw.fit(pipeline, sys.argv[1], memory="560MB", orchestrate=False, store=sys.argv[2])
print(len(fitted["ordinalencoder"].categories_[0]), fw.last_report().peak_memory)
"""


def test_million_categories_stay_within_budget(tmp_path):
    pa.csv.write_csv(
        pa.table({"user": [f"u{index}" for index in range(10**6)]}), tmp_path / "users.csv"
    )
    command = [sys.executable, "-c", CATEGORIES_JOB, tmp_path / "users.csv", tmp_path / "store"]
    count, peak = map(int, subprocess.check_output(command).split())
    assert count == 10**6
    assert 200e6 < peak < 560e6


def test_oversized_merge_raises_before_allocation(monkeypatch):
    frame = pd.DataFrame({"user": np.arange(20_000).astype(str), "y": np.linspace(0, 1, 20_000)})
    merged_sizes, combine = [], request_resolver.combine
    monkeypatch.setattr(
        request_resolver,
        "combine",
        lambda *operands: merged_sizes.append(get_summary_size(operands)) or combine(*operands),
    )
    monkeypatch.setattr(MemoryBudget, "step_limit", 2_000_000)
    with pytest.raises(fw.BudgetError, match="the summary of column 'user'"):
        run_job(fw.fit, TargetEncoder(), frame, target="y", rows=5000)
    assert 250_000 < max(merged_sizes) <= 500_000


def test_multi_stage_category_merge_preserves_means():
    users = np.random.default_rng(0).integers(0, 60_000, 120_000)
    frame = pd.DataFrame({"user": users, "y": np.sin(users) + np.linspace(0, 1, len(users))})
    [actual] = run_job(fw.fit, TargetEncoder(), frame, target="y", rows=40_000).encodings_
    assert np.allclose(actual, TargetEncoder().fit(frame[["user"]], frame.y).encodings_[0])


WIDE_JOB = """
import sys
from sklearn.preprocessing import StandardScaler
import foldwise as fw
fw.fit(StandardScaler(), sys.argv[1], memory="600MB", orchestrate=False, store=sys.argv[2])
print(fw.last_report().peak_memory)
"""


def test_wide_row_group_stays_within_budget(tmp_path):
    column = np.random.default_rng(0).normal(size=50_000)
    table = pa.table(dict.fromkeys(map(str, range(600)), column))
    pa.parquet.write_table(table, tmp_path / "wide.parquet")
    command = [sys.executable, "-c", WIDE_JOB, tmp_path / "wide.parquet", tmp_path / "store"]
    assert 200e6 < int(subprocess.check_output(command)) < 600e6


WIDE_OUTPUT_JOB = """
import sys
import numpy as np
from sklearn.preprocessing import OneHotEncoder
import foldwise as fw
values = np.arange(20_000)[:, None]
options = {"memory": "500MB", "orchestrate": False, "store": sys.argv[1]}
try:
    fw.transform(OneHotEncoder().fit(values), values, output=sys.argv[2], **options)
except fw.BudgetError as error:
    print(open("/proc/self/status").read().partition("VmHWM:")[2].split()[0], error)
"""


def test_wide_parquet_output_raises_within_budget(tmp_path):
    command = [sys.executable, "-c", WIDE_OUTPUT_JOB, tmp_path / "store", tmp_path / "wide.parquet"]
    peak_kibibytes, message = subprocess.check_output(command, text=True).split(maxsplit=1)
    assert "Writing 20,000 columns" in message
    assert int(peak_kibibytes) * 1024 < 500e6
