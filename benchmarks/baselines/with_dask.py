"""dask-ml, given the classes and column types. It has no SelectKBest, so it keeps every column."""

import sys

import dask
import dask.dataframe as dd
from dask_ml.impute import SimpleImputer
from dask_ml.preprocessing import Categorizer, OrdinalEncoder
from dask_ml.wrappers import Incremental
from sklearn.linear_model import SGDClassifier
from workloads import CONSTANT_FILL, ONE_EPOCH, TARGET, print_result, read_column_names

workload, path = sys.argv[1:]
numbers, text = read_column_names(path)
with open(f"{path}.classes") as file:
    classes = file.read().split()
frame = dd.read_csv(path, blocksize="32MB", dtype=dict.fromkeys(numbers, "float64"))
filled = SimpleImputer(**CONSTANT_FILL).fit_transform(frame[text])
encoded = OrdinalEncoder().fit_transform(Categorizer(columns=text).fit_transform(filled))
X = SimpleImputer().fit_transform(frame[numbers]).assign(**{name: encoded[name] for name in text})
with dask.config.set(scheduler="threads"):
    model = Incremental(SGDClassifier(**ONE_EPOCH), shuffle_blocks=False).fit(
        X, frame[TARGET], classes=classes
    )
print_result(model.coef_)
