"""The examples and the commands of docs/store.md run."""

import re
from functools import partial

import numpy as np
import pandas as pd
from sklearn.linear_model import Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from support.doc_examples import ROOT, extract_python_examples
from support.s3 import s3  # noqa: F401

import foldwise as fw
from foldwise.cli import main
from foldwise.storage.store.store import Store

DOC_PATH = "docs/store.md"


def test_examples_and_commands_run(s3, tmp_path, monkeypatch, capsys):  # noqa: F811
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("FOLDWISE_HOME", str(tmp_path / "home"))
    monkeypatch.setattr(fw, "fit", partial(fw.fit, orchestrate=False))
    (tmp_path / "data").mkdir()
    rows = pd.DataFrame(np.random.default_rng(0).normal(size=(50, 2)), columns=["x", "label"])
    rows.to_csv("data/rows.csv", index=False)
    bucket = s3.create_bucket()
    script = extract_python_examples(DOC_PATH).replace("s3://bucket", bucket)
    exec(script, {"fw": fw, "pipeline": make_pipeline(StandardScaler(), Ridge())})
    for store in (None, "scratch", f"{bucket}/foldwise"):
        assert Store(store, create=False).results.list_keys()

    for command in re.findall(
        r"^\| `foldwise (store.*?)`", (ROOT / DOC_PATH).read_text(), re.MULTILINE
    ):
        capsys.readouterr()
        assert main(command.split()) == 0
    assert {"cap: 20 GB", "results: 0"} <= set(capsys.readouterr().out.splitlines())
