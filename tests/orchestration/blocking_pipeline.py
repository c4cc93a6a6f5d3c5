"""A pipeline that blocks on rows with `months == 999` while the file `block` exists."""

import os
import time
from pathlib import Path

from sklearn.compose import make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.linear_model import RidgeClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer

import foldwise as fw


def wait_until_unblocked(frame):
    directory = Path(os.environ["BLOCKING_DIRECTORY"])
    while (frame.months == 999).any() and (directory / "block").exists():
        (directory / "blocked").touch()
        time.sleep(0.1)
    return frame


def create_pipeline():
    # The blocking step reads files, so a resume reuses only the results of the other branch.
    blocking_step = fw.declare_rowwise(FunctionTransformer(wait_until_unblocked))
    branch = make_pipeline(blocking_step, SimpleImputer())
    columns = make_column_transformer((SimpleImputer(), ["spend"]), (branch, ["months"]))
    return make_pipeline(columns, RidgeClassifier())
