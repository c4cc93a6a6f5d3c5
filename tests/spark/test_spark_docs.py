"""The examples of docs/spark.md run as a separate script, with a real Prefect server."""

import re
import subprocess
import sys

from support.doc_examples import extract_python_examples
from support.server import get_last_run, running_server, server  # noqa: F401
from support.spark import require_spark
from support.tables import load_flights

# Classes of `__main__` are pickled by value, and must return to the driver as the same classes.
CUSTOM_OPERATOR = """
import pickle
from sklearn.base import BaseEstimator

class Maximum(fw.Monoid):
    value: float
    def combine(self, other):
        return Maximum(max(self.value, other.value))

class Longest(BaseEstimator):
    def fit(self, X, y=None):
        return self

@fw.register(Longest)
class LongestOperator(fw.Operator):
    def to_monoid(self, batch):
        return Maximum(float(batch.X["distance"].max()))
    def from_monoid(self, summary, context):
        fitted = Longest()
        fitted.top_ = summary
        return fitted

model = fw.fit(Longest(), fw.read("flights.csv", batch_rows=9000), backend="spark")
print("longest", pickle.loads(pickle.dumps(model)).top_.value)
"""


def test_examples_run(server, tmp_path):  # noqa: F811
    require_spark()
    load_flights()[::20].to_csv(tmp_path / "flights.csv", index=False)
    (tmp_path / "manual.py").write_text(extract_python_examples("docs/spark.md") + CUSTOM_OPERATOR)
    result = subprocess.run(
        [sys.executable, "manual.py"], cwd=tmp_path, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    assert re.search(r"flight\| +prediction", result.stdout)
    assert f"longest {float(load_flights()[::20].distance.max())}" in result.stdout
    assert get_last_run(server).edges == {
        ("scan INP(d*)", "to_monoid Longest(d*)"),
        ("to_monoid Longest(d*)", "combine Longest(d*)"),
    }
