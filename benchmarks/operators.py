"""Time every operator's fit and transform or predict against the estimator's own methods.

python benchmarks/operators.py [NAME ...]

foldwise runs its out-of-core path on a DataFrame, without Prefect and with an empty store. Both
sides may use every core, and a call of under 1.5 s is timed as the best of two to five. Each ratio
is the baseline's time divided by foldwise's. The last column is the difference between the outputs
or, where they depend on different random draws, the shortfall of foldwise's score. The exit status
is 1 if that exceeds the tolerance for a million rows, as it can by chance on far fewer.
"""

import argparse
import inspect
import sys
import tempfile
import time
import warnings
from functools import partial

import category_encoders as ce
import lightgbm
import numpy as np
import pandas as pd
import xgboost
from scipy import sparse
from sklearn import (
    cluster,
    decomposition,
    discriminant_analysis,
    dummy,
    ensemble,
    impute,
    naive_bayes,
    neural_network,
    tree,
)
from sklearn import feature_selection as selection
from sklearn import linear_model as linear
from sklearn import preprocessing as pre
from sklearn.base import clone
from sklearn.feature_extraction import text
from sklearn.kernel_approximation import RBFSampler
from sklearn.pipeline import make_pipeline

import foldwise as fw
from foldwise import relational
from foldwise.monoids.registry import create_operator, list_operators

warnings.simplefilter("ignore")

ONE_EPOCH = {"max_iter": 1, "tol": None, "shuffle": False}
SEED = {"random_state": 0}
TREES = {"n_estimators": 20, "random_state": 0}
LEAVES = {"min_samples_leaf": 100, "random_state": 0}
FOREST = {"n_estimators": 4, "n_jobs": -1, **LEAVES}
ROUNDS = {"n_estimators": 4, "random_state": 0}
SMALL_TREE = {"max_depth": 3}
SAMPLE = slice(None, None, 97)
TOLERANCES = {"exact": 1e-7, "converged": 2e-3, "equivalent": 2e-2, "sequential": 2e-2}

# By input and target.
OPERATORS = {
    ("incomplete", None): [
        impute.SimpleImputer(),
        impute.SimpleImputer(strategy="median"),
        impute.MissingIndicator(),
    ],
    ("numbers", None): [
        pre.StandardScaler(),
        pre.MinMaxScaler(),
        pre.MaxAbsScaler(),
        pre.RobustScaler(),
        pre.KBinsDiscretizer(**SEED),
        pre.KBinsDiscretizer(subsample=None),
        pre.QuantileTransformer(**SEED),
        pre.QuantileTransformer(subsample=None),
        pre.Normalizer(),
        pre.Binarizer(),
        pre.FunctionTransformer(np.log1p),
        RBFSampler(n_components=50, **SEED),
        RBFSampler(n_components=50, gamma="scale", **SEED),
        selection.VarianceThreshold(),
        decomposition.PCA(5),
        decomposition.FastICA(5, **SEED),
        cluster.FeatureAgglomeration(),
        cluster.KMeans(**SEED),
        cluster.MiniBatchKMeans(**SEED),
    ],
    ("few", None): [
        pre.PolynomialFeatures(),
        relational.Map({"ratio": relational.col("x0") / (relational.col("x1") + 1)}),
        relational.Alias("few"),
    ],
    ("few", "label"): [
        fw.BatchedBaggingClassifier(tree.DecisionTreeClassifier(**SMALL_TREE), **SEED)
    ],
    ("few", "amount"): [
        fw.BatchedBaggingRegressor(tree.DecisionTreeRegressor(**SMALL_TREE), **SEED)
    ],
    ("codes", None): [fw.Project(fw.categorical(12))],
    ("codes", "label"): [naive_bayes.CategoricalNB()],
    ("numbers", "label"): [
        selection.SelectKBest(),
        selection.SelectPercentile(selection.chi2),
        selection.SelectFpr(),
        selection.SelectFwe(),
        selection.GenericUnivariateSelect(mode="k_best", param=5),
        linear.RidgeClassifier(),
        linear.LogisticRegression(),
        linear.SGDClassifier(**ONE_EPOCH),
        linear.Perceptron(**ONE_EPOCH),
        discriminant_analysis.LinearDiscriminantAnalysis(),
        discriminant_analysis.QuadraticDiscriminantAnalysis(),
        naive_bayes.GaussianNB(),
        naive_bayes.MultinomialNB(),
        naive_bayes.ComplementNB(),
        naive_bayes.BernoulliNB(binarize=1.0),
        dummy.DummyClassifier(),
        dummy.DummyClassifier(strategy="stratified", **SEED),
        neural_network.MLPClassifier(max_iter=1, **SEED),
    ],
    ("numbers", "won"): [
        linear.SGDClassifier(**SEED),
        tree.DecisionTreeClassifier(**LEAVES),
        tree.ExtraTreeClassifier(**LEAVES),
        ensemble.RandomForestClassifier(**FOREST),
        ensemble.ExtraTreesClassifier(**FOREST),
        ensemble.BaggingClassifier(tree.DecisionTreeClassifier(**SMALL_TREE), n_jobs=-1, **ROUNDS),
        ensemble.AdaBoostClassifier(**ROUNDS),
        ensemble.GradientBoostingClassifier(**ROUNDS),
        ensemble.HistGradientBoostingClassifier(max_iter=20, **SEED),
        xgboost.XGBClassifier(**TREES),
        xgboost.XGBRFClassifier(**TREES),
        lightgbm.LGBMClassifier(**TREES, verbose=-1),
    ],
    ("numbers", "amount"): [
        selection.SelectFdr(selection.f_regression),
        linear.Ridge(),
        linear.LinearRegression(),
        linear.Lasso(0.01),
        linear.ElasticNet(0.01, selection="random", **SEED),
        linear.PoissonRegressor(),
        linear.GammaRegressor(),
        linear.TweedieRegressor(power=1.5),
        linear.SGDRegressor(**SEED),
        dummy.DummyRegressor(),
        tree.DecisionTreeRegressor(**LEAVES),
        tree.ExtraTreeRegressor(**LEAVES),
        ensemble.RandomForestRegressor(**FOREST),
        ensemble.ExtraTreesRegressor(**FOREST),
        ensemble.BaggingRegressor(tree.DecisionTreeRegressor(**SMALL_TREE), n_jobs=-1, **ROUNDS),
        ensemble.AdaBoostRegressor(**ROUNDS),
        ensemble.GradientBoostingRegressor(**ROUNDS),
        ensemble.HistGradientBoostingRegressor(max_iter=20, **SEED),
        neural_network.MLPRegressor(max_iter=1, **SEED),
        xgboost.XGBRegressor(**TREES),
        xgboost.XGBRFRegressor(**TREES),
        lightgbm.LGBMRegressor(**TREES, verbose=-1),
    ],
    ("text", "won"): [
        impute.SimpleImputer(strategy="most_frequent"),
        pre.OrdinalEncoder(),
        pre.OneHotEncoder(),
        pre.TargetEncoder(),
        ce.OrdinalEncoder(),
        ce.OneHotEncoder(cols=["t0", "t1"]),
        ce.BinaryEncoder(),
        ce.BaseNEncoder(base=3),
        ce.CountEncoder(),
        ce.TargetEncoder(),
        ce.MEstimateEncoder(),
        ce.WOEEncoder(),
        ce.JamesSteinEncoder(),
        ce.LeaveOneOutEncoder(),
        ce.CatBoostEncoder(),
        ce.HashingEncoder(),
    ],
    ("note", None): [
        text.HashingVectorizer(),
        text.CountVectorizer(),
        text.CountVectorizer(ngram_range=(1, 2)),
        text.TfidfVectorizer(),
        # A job does not read sparse matrices, so the counts are made on the way.
        make_pipeline(text.CountVectorizer(), text.TfidfTransformer()),
    ],
}


def generate_inputs(rows):
    """Return the inputs by kind, and the targets."""
    rng = np.random.default_rng(0)
    values = rng.gamma(2, 0.5, (rows, 20)) + rng.integers(3, size=(rows, 1)) * rng.random(20)
    numbers = pd.DataFrame(values).add_prefix("x")
    signal = values @ rng.normal(0, 0.2, 20) + rng.normal(0, 0.3, rows)
    vocabulary = np.array([f"word{index}" for index in range(5000)], object)
    drawn = [vocabulary[rng.zipf(1.3, rows) % size] for size in (5, 40, 300, 5000, *[5000] * 8)]
    inputs = {
        "numbers": numbers,
        "few": numbers.iloc[:, :10],
        "incomplete": numbers.mask(rng.random(values.shape) < 0.1),
        "codes": numbers.astype(int),
        "text": pd.DataFrame({f"t{index}": part for index, part in enumerate(drawn[:4])}),
        "note": pd.DataFrame({"note": list(map(" ".join, zip(*drawn[4:], strict=True)))}),
    }
    targets = {
        "label": pd.qcut(signal, 3, ["low", "mid", "high"]).astype(str),
        "won": (signal > np.median(signal)).astype(int),
        "amount": np.exp(signal / 3),
    }
    return inputs, pd.DataFrame(targets)


def time_best_run(function):
    """Return the result of `function` and its minimum time over up to five runs."""
    times = []
    while len(times) < 5 and len(times) * sum(times) < 1.5:
        result = None  # free its memory before the next run
        with tempfile.TemporaryDirectory() as store:
            start = time.perf_counter()
            result = function(store)
            times.append(time.perf_counter() - start)
    return result, min(times)


def bind_job(job, *arguments, **keywords):
    return lambda store: job(*arguments, orchestrate=False, collect=False, store=store, **keywords)


def bind_call(call, *arguments):
    return lambda store: call(*arguments)


def compare_estimator(estimator, X, y, timer=time_best_run):
    """Return the fit and apply seconds of both sides, the difference and its tolerance."""
    method = "predict" if hasattr(estimator, "predict") else "transform"
    fitted, fitting = timer(bind_job(fw.fit, estimator, X if y is None else (X, y)))
    fidelity = fw.last_report().steps[-1].fidelity
    output, applying = timer(bind_job(fw.predict, fitted, X, method=method))
    output = sample_output(output)
    native_X = X.get("note", X)
    baseline, baseline_fit = timer(bind_call(lambda: clone(estimator).fit(native_X, y)))
    expected, baseline_apply = timer(bind_call(getattr(baseline, method), native_X))
    is_random = getattr(estimator, "strategy", None) == "stratified"
    if method == "transform" or (fidelity == "exact" and not is_random):
        difference = compute_difference(output, sample_output(expected))
    else:
        score, best = (model.score(*take_rows(X, y, 200_000)) for model in (fitted, baseline))
        difference = max((best - score) / max(abs(best), 1), 0)
        if not is_random:
            difference = max(difference, compute_difference(output, fitted.predict(X[SAMPLE])))
    tolerance = TOLERANCES["sequential" if is_random else fidelity]
    return (fitting, baseline_fit, applying, baseline_apply), difference, tolerance


def take_rows(X, y, rows):
    return X[:rows], None if y is None else y[:rows]


def sample_output(output):
    return output[SAMPLE].copy()


def compute_difference(output, expected):
    """Return the maximum relative difference, or the fraction of unequal labels."""
    if output.shape != expected.shape:
        return np.inf
    if isinstance(expected, pd.DataFrame):
        return max(
            compute_difference(output[column].to_numpy(), expected[column].to_numpy())
            for column in expected
        )
    if not sparse.issparse(expected) and expected.dtype.kind in "OUb":
        return np.mean(output != expected)
    return abs(output - expected).max() / (abs(expected).max() or 1)


def format_name(estimator):
    last = estimator[-1] if hasattr(estimator, "steps") else estimator
    library = "category_encoders." * type(last).__module__.startswith("category_encoders")
    shown = ("strategy", "subsample", "gamma", "ngram_range", "max_iter")
    parameters, defaults = last.get_params(), inspect.signature(type(last)).parameters
    changed = [
        f"{key}={parameters[key]!r}"
        for key in shown
        if key in defaults and parameters[key] != defaults[key].default
    ]
    return f"{library}{type(last).__name__}({', '.join(changed)})".removesuffix("()")


def list_uncovered():
    """List the registered estimators and operators that `OPERATORS` lacks."""
    entries = [estimator for group in OPERATORS.values() for estimator in group]
    steps = [estimator[-1] if hasattr(estimator, "steps") else estimator for estimator in entries]
    covered = {kind for step in steps for kind in (type(step), type(create_operator(step)))}
    required = {kind for cls, operators in list_operators().items() for kind in (cls, *operators)}
    return sorted(kind.__name__ for kind in required - covered)


def iter_cases(rows, names):
    inputs, targets = generate_inputs(rows)
    for (kind, target), estimators in OPERATORS.items():
        for estimator in estimators:
            if not names or any(part in format_name(estimator) for part in names):
                yield estimator, inputs[kind], target and targets[target]


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("names", nargs="*", help="only operators whose name holds one of these")
    parser.add_argument("--rows", type=int, default=1_000_000)
    arguments = parser.parse_args()
    failures = [f"{missing} is not in the benchmark." for missing in list_uncovered()]
    print("| operator | fit | baseline | ratio | apply | baseline | ratio | both | difference |")
    print("|---" * 9 + "|")
    for estimator, X, y in iter_cases(arguments.rows, arguments.names):
        with tempfile.TemporaryDirectory() as store:  # so that neither side pays for imports
            compare_estimator(estimator, *take_rows(X, y, 2000), partial(run_once, store))
        (fit, base_fit, apply, base_apply), difference, tolerance = compare_estimator(
            estimator, X, y
        )
        print(
            f"| {format_name(estimator)} | {fit:.3f} | {base_fit:.3f} | {base_fit / fit:.1f} | {apply:.3f} "
            f"| {base_apply:.3f} | {base_apply / apply:.1f} "
            f"| {(base_fit + base_apply) / (fit + apply):.1f} | {difference:.0e} |",
            flush=True,
        )
        if not difference <= tolerance:
            failures.append(f"{format_name(estimator)} is off by {difference:.1e}.")
    sys.exit("\n".join(failures) or None)


def run_once(store, function):
    return function(store), 0


if __name__ == "__main__":
    main()
