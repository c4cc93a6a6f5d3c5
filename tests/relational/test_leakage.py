"""Cross-validation refuses prepared features that aggregate the target, and no others."""

import numpy as np
import pandas as pd
import pytest
from sklearn.compose import make_column_transformer
from sklearn.dummy import DummyRegressor
from sklearn.linear_model import Ridge, RidgeClassifier
from sklearn.pipeline import make_pipeline

import foldwise as fw
from foldwise.flows.relational.leakage import check_target_leakage
from foldwise.relational import (
    Aggregate,
    Alias,
    ConcatFeatures,
    Filter,
    GroupBy,
    Join,
    Map,
    OrderBy,
    Project,
    Scan,
    col,
    nth,
    prepare,
    replace,
    when,
)

ROWS = np.arange(40)
DAYS = pd.DataFrame({"shop": ROWS % 4, "week": ROWS // 8, "visits": ROWS % 7 + 1, "y": ROWS % 3})
OPTIONS = {"target": "y", "orchestrate": False}
Y = col("y")


def join_aggregate(expression, *steps, table="days", key="shop"):
    return Join([Scan(table), *steps, GroupBy(key), Aggregate({"total": expression})], on=key)


def add_columns(**expressions):
    return Map(expressions, remainder="passthrough")


def check_steps(steps, target="y", **tables):
    source = prepare([Scan("days"), *steps], {"days": DAYS, **tables})
    check_target_leakage(source, [target], [name for name in source.schema.names if name != target])


WEEKLY = [GroupBy(["shop", "week"]), Aggregate({"y": Y.sum(), "peak": Y.max()}), Alias("weeks")]
LEAKING_STEPS = {
    "mean": [join_aggregate(Y.mean())],
    "renamed before": [join_aggregate(col("z").median(), add_columns(z=nth(-1) * 2))],
    "renamed after": [join_aggregate(Y.sum()), Map({"y": "y", "total": col("total") - 1})],
    "operand": [join_aggregate(when(col("visits") > 2).then("y").otherwise(0).sum())],
    "default": [join_aggregate(col("week").replace_strict({0: 1}, default=Y).sum())],
    "filtered count": [join_aggregate(col("shop").len(), Filter(Y > 1))],
    "grouped by target": [join_aggregate(col("visits").mean(), key="y")],
    "derived target": [join_aggregate(Y.mean()), add_columns(y=replace("y", {2: 1}))],
    "aggregated target": [*WEEKLY, join_aggregate(Y.mean(), table="weeks")],
    "concatenated": [
        ConcatFeatures(Project("y"), [join_aggregate(Y.first()), OrderBy("week"), Project("total")])
    ],
}
SAFE_STEPS = {
    "other column": [join_aggregate(col("visits").mean())],
    "row count": [join_aggregate(Y.len())],
    "dropped": [join_aggregate(Y.mean()), Project(drop_columns=["total"])],
    "replaced": [join_aggregate(Y.mean()), add_columns(total=col("visits"))],
    "shared filter": [Filter(Y > 0), join_aggregate(col("visits").sum(), Filter(Y > 0))],
    "known denominator": [join_aggregate(col("visits").mean()), add_columns(y=Y / col("visits"))],
    "same groups as target": WEEKLY,
}


@pytest.mark.parametrize("name", LEAKING_STEPS)
def test_aggregate_of_target_raises(name):
    with pytest.raises(fw.FoldwiseError, match=r"\['total'\] aggregate the target 'y'"):
        check_steps(LEAKING_STEPS[name])


@pytest.mark.parametrize("name", SAFE_STEPS)
def test_aggregate_without_leak_is_accepted(name):
    check_steps(SAFE_STEPS[name])


def test_lineage_follows_data_across_names_and_preparations(tmp_path):
    steps = [join_aggregate(Y.mean(), table="other")]
    check_steps(steps, other=DAYS.assign(y=ROWS))
    with pytest.raises(fw.FoldwiseError, match="aggregate the target"):
        check_steps(steps, other=DAYS.copy())
    DAYS.to_csv(path := tmp_path / "days.csv", index=False)
    means = prepare([GroupBy("shop"), Aggregate({"y": Y.mean()})], path)
    with pytest.raises(fw.FoldwiseError, match=r"\['y_means'\]"):
        check_steps([Join("means", on="shop")], days=path, means=means)


def test_leak_raises_only_in_validation_of_used_feature():
    data = prepare([join_aggregate(Y.mean())], {"days": DAYS})
    for job in (
        lambda: fw.cross_validate(Ridge(), data, **OPTIONS),
        lambda: fw.search(Ridge(), {"alpha": [1, 2]}, data, **OPTIONS),
        lambda: fw.recommend(RidgeClassifier(), data, **OPTIONS),
    ):
        with pytest.raises(fw.FoldwiseError, match="TargetEncoder"):
            job()
    assert fw.fit(Ridge(), data, **OPTIONS).n_features_in_ == 4
    pipeline = make_pipeline(make_column_transformer(("passthrough", ["visits"])), DummyRegressor())
    assert np.isfinite(fw.cross_val_score(pipeline, data, cv=2, **OPTIONS)).all()
