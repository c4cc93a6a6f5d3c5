"""The default pipeline on data whose first rows are not representative."""

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import Ridge, RidgeClassifier
from support.jobs import run_job

import foldwise as fw

ROWS = np.arange(4000)


@pytest.mark.parametrize(
    ("target", "model"),
    [
        (ROWS // 100, Ridge),
        (-ROWS // 100, Ridge),
        (np.where(ROWS < 1500, np.nan, ROWS % 50), Ridge),
        (np.where(ROWS < 1500, 0, 0.5), Ridge),
        (ROWS // 1500, RidgeClassifier),
        (np.where(ROWS < 1500, np.nan, ROWS % 2), RidgeClassifier),
    ],
)
def test_sorted_target_uses_all_rows_to_select_task(target, model):
    source = fw.read(pd.DataFrame({"x": ROWS % 7, "y": target}), batch_rows=1000)
    assert type(fw.default_pipeline(source, target="y")[-1]) is model


def test_type_inference_reads_past_first_megabyte(tmp_path):
    late = ROWS >= 3000
    frame = pd.DataFrame({"padding": "x" * 600, "kind": np.where(late, "b", None)})
    frame.assign(y=np.where(late, "0.5", "0")).to_csv(path := tmp_path / "late.csv", index=False)
    model = run_job(fw.fit, fw.default_pipeline(path, target="y"), path, target="y")
    assert model.predict(fw.read(path).to_pandas()) == pytest.approx(late / 2, abs=1e-3)
    frame.assign(kind="b", y=np.where(late, "0.5", "0")).to_csv(path, index=False)
    assert type(fw.default_pipeline(path, target="y")[-1]) is Ridge


def test_multiple_targets_raise():
    with pytest.raises(fw.FoldwiseError, match="predicts one column"):
        fw.default_pipeline(pd.DataFrame({"x": ROWS, "y": 1, "z": 2}), target=["y", "z"])
