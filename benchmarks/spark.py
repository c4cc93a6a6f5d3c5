"""Compare foldwise on Spark with Spark ML and with the pandas backend, in one local session.

python benchmarks/spark.py [--rows 4900000] [--cv-rows 1000000] [--heap 8g] [fit] [cv] [backends]

Each job starts with an empty store, after a warm-up of both sides on a small table. Spark stops
Python workers that idle for a minute, so foldwise warms up again after Spark ML has run.
"""

import argparse
import os
import sys
import tempfile
import time
from functools import partial

import numpy as np
import tables
from baselines import workloads
from pyspark import ml
from pyspark.ml import classification, evaluation, feature, regression, tuning
from pyspark.sql import SparkSession
from sklearn.linear_model import Ridge

import foldwise as fw

CHUNK, SMALL, BILLION = 100_000, 10_000, 10**9
# Spark ML has no ridge classifier, so cross-validation predicts a number: one pass there too.
REGRESSION_TARGET = "n1"


def write_table(rows):
    if name := {4_900_000: "generated", 1_000_000: "million"}.get(rows):
        return str(tables.get_csv(name))
    starts = enumerate(range(0, rows, CHUNK))
    frames = (tables.generate_frame(min(CHUNK, rows - offset), seed) for seed, offset in starts)
    return str(tables.write_csv(tables.WORK_DIRECTORY / f"generated-{rows}.csv", frames))


def start_session(heap):
    os.environ.update(PYSPARK_PYTHON=sys.executable, SPARK_LOCAL_IP="127.0.0.1")
    settings = {
        "spark.master": "local[*]",
        "spark.driver.memory": heap,
        "spark.ui.enabled": "false",
        "spark.ui.showConsoleProgress": "false",
        "spark.log.level": "ERROR",
        "spark.sql.shuffle.partitions": str(os.cpu_count()),
    }
    return SparkSession.builder.config(map=settings).getOrCreate()


def read_frame(spark, path):
    """Read the CSV file with an explicit schema, which saves both sides a pass."""
    numbers, text = workloads.read_column_names(path)
    kinds = [f"{name} double" for name in numbers]
    kinds += [f"{name} string" for name in (*text, workloads.TARGET)]
    return spark.read.csv(path, ", ".join(kinds), header=True)


def add_suffix(names, stage):
    return [f"{name}_{stage}" for name in names]


def make_cleaning_stages(numbers, text):
    """Return the imputer and indexer. Missing text gets its own index, as if imputed."""
    return [
        feature.Imputer(inputCols=numbers, outputCols=add_suffix(numbers, "filled")),
        feature.StringIndexer(
            inputCols=text,
            outputCols=add_suffix(text, "index"),
            stringOrderType="alphabetAsc",
            handleInvalid="keep",
        ),
    ]


def fit_spark_ml(path, frame):
    """Spark ML has no SGD; one iteration of its logistic regression stands for the epoch."""
    numbers, text = workloads.read_column_names(path)
    inputs = [*add_suffix(numbers, "filled"), *add_suffix(text, "index")]
    impute, index = make_cleaning_stages(numbers, [*text, workloads.TARGET])
    index.setHandleInvalid("error")
    select = feature.UnivariateFeatureSelector(
        featuresCol="all", outputCol="features", labelCol="label_index"
    )
    select.setFeatureType("continuous").setLabelType("categorical").setSelectionThreshold(10)
    stages = [
        impute,
        index,
        feature.VectorAssembler(inputCols=inputs, outputCol="all"),
        select,
        classification.LogisticRegression(labelCol="label_index", maxIter=1),
    ]
    model = ml.Pipeline(stages=stages).fit(frame.fillna("missing", text))
    return f"columns {sorted(model.stages[3].selectedFeatures)}"


def run_spark_ml_cv(path, frame):
    numbers, text = workloads.read_column_names(path)
    numbers.remove(REGRESSION_TARGET)
    ridge = regression.LinearRegression(labelCol=REGRESSION_TARGET, solver="normal")
    stages = [
        *make_cleaning_stages(numbers, text),
        feature.VectorAssembler(inputCols=add_suffix(numbers, "filled"), outputCol="numbers"),
        feature.StandardScaler(inputCol="numbers", outputCol="scaled", withMean=True),
        feature.OneHotEncoder(
            inputCols=add_suffix(text, "index"), outputCols=add_suffix(text, "hot")
        ),
        feature.VectorAssembler(
            inputCols=["scaled", *add_suffix(text, "hot")], outputCol="features"
        ),
        ridge,
    ]
    validator = tuning.CrossValidator(
        estimator=ml.Pipeline(stages=stages),
        estimatorParamMaps=[{ridge.regParam: 1e-6}],
        evaluator=evaluation.RegressionEvaluator(labelCol=REGRESSION_TARGET, metricName="rmse"),
        numFolds=5,
        seed=0,
    )
    return f"RMSE {validator.fit(frame).avgMetrics[0]:.5f}"


def run_job(function, *arguments, backend="spark", **keywords):
    with tempfile.TemporaryDirectory(dir=tables.WORK_DIRECTORY) as store:
        return function(*arguments, backend=backend, store=store, orchestrate=False, **keywords)


def fit_foldwise(path, data, **keywords):
    model = run_job(
        fw.fit, workloads.build_pipeline("fit", path), data, target=workloads.TARGET, **keywords
    )
    return f"columns {model[1].get_support(indices=True).tolist()}"


def run_foldwise_cv(path, data, **keywords):
    """A search with one candidate, since CrossValidator too ends with a fit on all rows."""
    pipeline = workloads.build_pipeline("cv", path).set_params(model=Ridge())
    pipeline["columns"].transformers[0][2].remove(REGRESSION_TARGET)
    scoring = "neg_root_mean_squared_error"
    result = run_job(
        fw.search, pipeline, {}, data, target=REGRESSION_TARGET, cv=5, scoring=scoring, **keywords
    )
    return f"RMSE {-result.best_score_:.5f}"


def time_call(work):
    start_time = time.perf_counter()
    result = work()
    return time.perf_counter() - start_time, result


def compare_with_spark_ml(spark, path, run_spark_ml, run_foldwise):
    """Return (seconds, Spark ML's seconds from the same input, result) by label."""
    cached = read_frame(spark, path).cache()
    loading, _ = time_call(cached.count)
    fitting, result = time_call(partial(run_spark_ml, path, cached))
    lines = {
        "Spark ML, cached DataFrame": (fitting, fitting, result),
        "Spark ML, reading and caching too": (loading + fitting, loading + fitting, result),
    }
    run_foldwise(
        write_table(SMALL), read_frame(spark, write_table(SMALL)).repartition(os.cpu_count())
    )
    seconds, result = time_call(partial(run_foldwise, path, cached))
    lines["foldwise, cached DataFrame"] = seconds, fitting, result
    cached.unpersist(blocking=True)
    for name, data in (("DataFrame of the file", read_frame(spark, path)), ("path", path)):
        seconds, result = time_call(partial(run_foldwise, path, data))
        lines[f"foldwise, {name}"] = seconds, loading + fitting, result
    return lines


def compare_backends(sizes):
    print("\n| job | rows | pandas, s | Spark, s | bytes to the driver |\n|---|---|---|---|---|")
    for name, run_foldwise in (("fit", fit_foldwise), ("cv", run_foldwise_cv)):
        received = []
        for rows, path in zip(sizes, map(write_table, sizes), strict=True):
            pandas_seconds, _ = time_call(partial(run_foldwise, path, path, backend="pandas"))
            spark_seconds, _ = time_call(partial(run_foldwise, path, path))
            received.append(fw.last_report().received)
            print(
                f"| {name} | {rows:,} | {pandas_seconds:.1f} | {spark_seconds:.1f} | {received[-1]:,} |",
                flush=True,
            )
        if sizes[-1] > 1_000_000:  # smaller tables have too few batches to show the slope
            line = np.polynomial.Polynomial.fit(sizes[-2:], received[-2:], 1)
            # If the bytes do not grow with the rows, noise can make the slope negative.
            max_bytes = max(line(BILLION), *received)
            print(f"| {name} | {BILLION:,}, extrapolated | | | {max_bytes:,.0f} |")


def main():
    workloads_by_name = {
        "fit": (fit_spark_ml, fit_foldwise),
        "cv": (run_spark_ml_cv, run_foldwise_cv),
    }
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("parts", nargs="*", default=[*workloads_by_name, "backends"])
    parser.add_argument("--rows", type=int, default=4_900_000)
    parser.add_argument(
        "--cv-rows", type=int, default=1_000_000, help="at most, for CrossValidator"
    )
    parser.add_argument("--heap", default="8g", help="for the JVM, and so for Spark's cache")
    arguments = parser.parse_args()
    spark = start_session(arguments.heap)
    for name in (name for name in workloads_by_name if name in arguments.parts):
        rows = min(arguments.rows, arguments.cv_rows) if name == "cv" else arguments.rows
        compare_with_spark_ml(spark, write_table(SMALL), *workloads_by_name[name])
        print(f"\n| {name}, {rows:,} rows | s | Spark ML / this | result |\n|---|---|---|---|")
        lines = compare_with_spark_ml(spark, write_table(rows), *workloads_by_name[name])
        for line, (seconds, baseline_seconds, result) in lines.items():
            print(
                f"| {line} | {seconds:.1f} | {baseline_seconds / seconds:.1f} | {result} |",
                flush=True,
            )
    if "backends" in arguments.parts:
        fit_foldwise(write_table(SMALL), write_table(SMALL))
        compare_backends(
            [*(rows for rows in (SMALL, CHUNK, 1_000_000) if rows < arguments.rows), arguments.rows]
        )


if __name__ == "__main__":
    main()
