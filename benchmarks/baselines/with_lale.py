"""Lale's batched task graphs, given the classes and 600 MB for resident batches."""

import sys

import pandas as pd
from lale.lib import rasl
from lale.lib.sklearn import SGDClassifier
from workloads import CONSTANT_FILL, ONE_EPOCH, TARGET, print_result, read_column_names

workload, path = sys.argv[1:]
numbers, text = read_column_names(path)
with open(f"{path}.classes") as file:
    classes = file.read().split()
numeric = rasl.Project(columns=numbers) >> rasl.SimpleImputer()
textual = rasl.Project(columns=text) >> rasl.SimpleImputer(**CONSTANT_FILL)
batches = ((frame, frame.pop(TARGET)) for frame in pd.read_csv(path, chunksize=100_000))
shared = {
    "unique_class_labels": classes,
    "max_resident": 600_000_000,
    "prio": rasl.PrioResourceAware(),
    "verbose": 0,
}
if workload == "fit":
    encoder = rasl.OrdinalEncoder(handle_unknown="use_encoded_value", unknown_value=-1)
    features = (numeric & (textual >> encoder)) >> rasl.ConcatFeatures >> rasl.SelectKBest(k=10)
    model = rasl.fit_with_batches(
        features >> SGDClassifier(**ONE_EPOCH),
        batches,
        None,
        None,
        partial_transform=False,
        progress_callback=None,
        **shared,
    )
    print_result(model.get_last().impl.coef_)
else:
    encoder = rasl.OneHotEncoder(handle_unknown="ignore", sparse=False)
    features = ((numeric >> rasl.StandardScaler()) & (textual >> encoder)) >> rasl.ConcatFeatures
    scorer = rasl.get_scorer("accuracy")
    print_result(
        rasl.cross_val_score(
            features >> SGDClassifier(**ONE_EPOCH), batches, scorer, 5, same_fold=True, **shared
        )
    )
