"""The paper's RQ5 and RQ6, and the spills and loads of each scheduler priority.

python benchmarks/regimes.py partial ranking priorities --corpus DIRECTORY

The directory has a Parquet file per data set, with a column `target`, and an `index.csv` whose
column `table6` marks the ten data sets of the paper's Table 6.
"""

import argparse
import tempfile
import time
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import tables
from category_encoders import HashingEncoder
from sklearn.base import clone
from sklearn.compose import make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.linear_model import Perceptron, SGDClassifier
from sklearn.model_selection import train_test_split
from sklearn.naive_bayes import BernoulliNB, GaussianNB
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import MinMaxScaler

import foldwise as fw

ONE_EPOCH = {"max_iter": 1, "tol": None, "shuffle": False, "random_state": 0}
CLASSIFIERS = {
    "SGD, hinge": SGDClassifier(),
    "SGD, log loss": SGDClassifier("log_loss"),
    "SGD, modified Huber": SGDClassifier("modified_huber"),
    "SGD, averaged": SGDClassifier(average=True),
    "passive-aggressive": SGDClassifier(learning_rate="pa1", eta0=1.0, penalty=None),
    "Perceptron": Perceptron(),
    "MLP": MLPClassifier((30,), learning_rate_init=0.01),
    "BernoulliNB": BernoulliNB(binarize=0.5),
    "GaussianNB": GaussianNB(),
    "batched bagging": fw.BatchedBaggingClassifier(),
}
MAX_ROWS = 5_000


def iter_datasets(corpus):
    for name in pd.read_csv(corpus / "index.csv").query("table6").name:
        frame = pd.read_parquet(corpus / f"{name}.parquet")
        yield frame.sample(min(len(frame), MAX_ROWS), random_state=0)


def build_pipeline(frame, classifier, **settings):
    """Return convergent steps followed by `classifier`, with the `settings` that it accepts."""
    numbers = list(frame.drop(columns="target").select_dtypes("number"))
    text = [name for name in frame if name not in (*numbers, "target")]
    columns = make_column_transformer(
        (make_pipeline(SimpleImputer(keep_empty_features=True), MinMaxScaler()), numbers),
        (HashingEncoder(cols=text, n_components=32, max_process=1), text),
    )
    parameters = {
        name: value for name, value in settings.items() if name in classifier.get_params()
    }
    if isinstance(classifier, MLPClassifier):
        parameters.pop("tol", None)
    return make_pipeline(columns, clone(classifier).set_params(**parameters))


def run_job(job, model, frame, batches, **keywords):
    source = fw.read(frame, batch_rows=-(-len(frame) // batches))
    with tempfile.TemporaryDirectory() as store:
        return job(model, source, target="target", store=store, orchestrate=False, **keywords)


def split_frame(frame, seed):
    return train_test_split(frame, test_size=0.2, random_state=seed)


def compute_accuracy(model, frame):
    return model.score(frame.drop(columns="target"), frame.target)


def measure_partial_transform(corpus, splits):
    """Compare one pass over five batches in each regime with scikit-learn's `fit` on all rows."""
    rows = []
    for index, frame in enumerate(iter_datasets(corpus)):
        for train, test in (split_frame(frame, seed) for seed in range(splits)):
            for name, classifier in CLASSIFIERS.items():
                full_fit = build_pipeline(frame, classifier, random_state=0)
                one_epoch = build_pipeline(frame, classifier, **ONE_EPOCH)
                models = {
                    "scikit-learn": full_fit.fit(train.drop(columns="target"), train.target),
                    "full-transform": run_job(fw.fit, one_epoch, train, 5, collect=False),
                    "partial-transform": run_job(
                        fw.fit, one_epoch, train, 5, regime="partial-transform"
                    ),
                }
                scores = {regime: compute_accuracy(model, test) for regime, model in models.items()}
                rows.append({"set": index, "classifier": name, **scores})
    means = pd.DataFrame(rows).groupby(["classifier", "set"], sort=False).mean()
    relative = means.div(means.pop("scikit-learn"), axis=0).groupby("classifier", sort=False).mean()
    return pd.concat([relative, relative.mean().to_frame("mean").T])


def measure_ranking(corpus, splits):
    """Rank the classifier that each regime selects among all ten, on held-out rows."""
    rows = []
    for frame in iter_datasets(corpus):
        for train, test in (split_frame(frame, seed) for seed in range(splits)):
            models = [
                build_pipeline(frame, classifier, random_state=0)
                for classifier in CLASSIFIERS.values()
            ]
            start = time.process_time()
            scores = [compute_accuracy(run_job(fw.fit, model, train, 3), test) for model in models]
            holdout = time.process_time() - start
            ranks = pd.Series(scores).rank(ascending=False, method="min")
            for regime, folds in ((name, k) for k in (3, 5) for name in ("in-fold", "out-of-fold")):
                start = time.process_time()
                cv_scores = [
                    run_job(fw.cross_val_score, model, train, 3, cv=folds, regime=regime).mean()
                    for model in models
                ]
                slowdown = (time.process_time() - start) / holdout
                rows.append((regime, folds, ranks[np.nanargmax(cv_scores)], slowdown))
    table = pd.DataFrame(rows, columns=["regime", "folds", "rank", "slowdown"])
    return table.groupby(["folds", "regime"]).agg(["mean", "std"])


def measure_priorities(corpus, splits):
    """Cross-validate a million rows in 3 folds, unfused, in a budget that cannot hold them."""
    path, rows = tables.get_csv("million"), {}
    frame = pd.read_csv(path, nrows=100).rename(columns={"label": "target"})
    model = build_pipeline(frame, SGDClassifier(), **ONE_EPOCH)
    for priority in ("resource-aware", "batch", "step") * 2:  # the first round warms up
        with tempfile.TemporaryDirectory() as store:
            job = {"store": store, "orchestrate": False, "fuse": False, "algebra": False}
            fw.cross_val_score(
                model, path, target="label", cv=3, memory="800MB", priority=priority, **job
            )
        report = fw.last_report()
        rows[priority] = {
            "spills": report.spills,
            "spilled MB": report.spilled / 1e6,
            "loads": report.loads,
            "loaded MB": report.loaded / 1e6,
            "seconds": report.seconds,
        }
    return pd.DataFrame(rows).T


def main():
    studies = {
        "partial": measure_partial_transform,
        "ranking": measure_ranking,
        "priorities": measure_priorities,
    }
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("studies", nargs="+", choices=studies)
    parser.add_argument("--corpus", type=Path)
    parser.add_argument("--splits", type=int, default=5)
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    for name in arguments.studies:
        print(studies[name](arguments.corpus, arguments.splits).round(3).to_string(), flush=True)


if __name__ == "__main__":
    main()
