"""The logical task graph and the executed nodes match the paper's figures and task counts."""

from collections import Counter
from itertools import product

import numpy as np
import pytest
from sklearn.impute import SimpleImputer
from sklearn.linear_model import Ridge, SGDRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import MinMaxScaler
from support.jobs import ONE_EPOCH, RecordingTracker, run_job
from support.server import get_last_run, running_server, server  # noqa: F401
from support.tables import NULLABLE_COLUMNS, make_table_subset

import foldwise as fw
from foldwise.backends.columnar.table import Table
from foldwise.flows.api.score import create_scoring_step
from foldwise.flows.folds.base import Folds, make_k_fold_splits
from foldwise.flows.planning.plan import Plan
from foldwise.flows.planning.rules import Chainer
from foldwise.flows.planning.tasks import Task
from foldwise.flows.runtime import node_runner
from foldwise.monoids.metrics.classification import CONFUSION

FRAME = make_table_subset(NULLABLE_COLUMNS, "amount", rows=300).sample(frac=1, random_state=0)
PIPELINE = make_pipeline(SimpleImputer(), MinMaxScaler(), Ridge())
OPTIONS = {"target": "amount", "orchestrate": True, "algebra": False}
A, B, C = "SimpleImputer", "MinMaxScaler", "Ridge"


def build_logical_graph(regime, batches, folds=0):
    planned = Plan(Table.from_pandas(FRAME)).add_estimator(PIPELINE)
    goals = [Task("combine", planned.output, training=True)]
    if regime == "partial-transform":
        goals = [Task("combine", planned.output, batches - 1, prefix=True)]
    elif folds:
        step = create_scoring_step(planned)
        goals = [
            Task("combine", step, None, fold, fold, request=CONFUSION) for fold in range(folds)
        ]
    return Chainer(regime, Folds(make_k_fold_splits(folds))).build_graph(goals, range(batches))


def get_edges(graph):
    return {
        (dependency.name, task.name)
        for task, dependencies in graph.items()
        for dependency in dependencies
    }


def make_path_edges(*names):
    return set(zip(names, names[1:]))  # noqa: B905, RUF007


def build_figure_6(model=lambda step, batch: f"combine {step}(d*)"):
    expected = set()
    for i in range(3):
        outputs = f"scan INP(d{i})", f"transform {A}(d{i})", f"transform {B}(d{i})"
        expected |= make_path_edges(*outputs)
        for step, before, after in zip((A, B, C), outputs, (*outputs[1:], None), strict=True):
            expected |= make_path_edges(
                before, f"to_monoid {step}(d{i})", model(step, i), *filter(None, [after])
            )
    return expected


def build_figure_8():
    def format_prefix_task(step, batch):
        return f"combine {step}({'d0..' if batch else ''}d{batch})"

    return build_figure_6(format_prefix_task).union(
        *(make_path_edges(*(format_prefix_task(step, i) for i in range(3))) for step in (A, B, C))
    )


def build_scoring_edges(h):
    outputs = [
        f"{name}({h}0)\\{h}" for name in (f"transform {A}", f"transform {B}", f"predict {C}")
    ]
    models = {
        (f"combine {step}(d\\{h})\\{h}", output)
        for step, output in zip((A, B, C), outputs, strict=True)
    }
    return models | make_path_edges("scan INP(d0)", f"split INP({h}0)", *outputs)


def build_figure_10():
    expected = set()
    for f, h in product("efg", "efg"):
        expected |= build_scoring_edges(h) | make_path_edges(
            f"predict {C}({h}0)\\{h}", f"to_monoid SCR({h}0)\\{h}", f"combine SCR({h}*)\\{h}"
        )
        if f != h:
            outputs = f"split INP({f}0)", f"transform {A}({f}0)\\{h}", f"transform {B}({f}0)\\{h}"
            expected |= make_path_edges(*outputs)
            for step, before, after in zip((A, B, C), outputs, (*outputs[1:], None), strict=True):
                lift = f"to_monoid {step}({f}0)" + ("" if step == A else f"\\{h}")
                expected |= make_path_edges(
                    before, lift, f"combine {step}(d\\{h})\\{h}", *filter(None, [after])
                )
    return expected


def build_figure_12():
    expected = set()
    for f, h in product("efg", "efg"):
        expected |= build_scoring_edges(h) | make_path_edges(
            f"predict {C}({h}0)\\{h}", f"to_monoid SCR({h}0)", f"combine SCR({h}*)\\{h}"
        )
        if f != h:
            outputs = f"split INP({f}0)", f"transform {A}({f}0)\\{f}", f"transform {B}({f}0)\\{f}"
            for step, before in zip((A, B, C), outputs, strict=True):
                expected |= make_path_edges(
                    before, f"to_monoid {step}({f}0)", f"combine {step}(d\\{h})\\{h}"
                )
    return expected


def test_logical_graphs_match_paper():
    assert get_edges(build_logical_graph("full-transform", 3)) == build_figure_6()
    assert get_edges(build_logical_graph("partial-transform", 3)) == build_figure_8()
    assert get_edges(build_logical_graph("in-fold", 1, 3)) == build_figure_10()
    assert get_edges(build_logical_graph("out-of-fold", 1, 3)) == build_figure_12()


@pytest.mark.parametrize(("k", "n"), [(3, 1), (5, 4), (2, 7)])
def test_task_counts(k, n):
    def count_tasks(regime):
        return Counter(
            (task.operation, task.step.label) for task in build_logical_graph(regime, n, k)
        )

    in_fold, out_of_fold = count_tasks("in-fold"), count_tasks("out-of-fold")
    assert [in_fold["to_monoid", step] for step in (A, B, C)] == [
        k * n,
        (k - 1) * k * n,
        (k - 1) * k * n,
    ]
    assert [in_fold["transform", step] for step in (A, B)] == [
        (k - 1) * k * n + k * n
    ] * 2  # with scoring
    assert [out_of_fold["to_monoid", step] for step in (A, B, C)] == [k * n] * 3
    assert [
        out_of_fold["transform", A],
        out_of_fold["transform", B],
        out_of_fold["predict", C],
    ] == [k * n] * 3


def test_prefect_records_figure_6(server):  # noqa: F811
    run_job(fw.fit, PIPELINE, FRAME, rows=100, **OPTIONS)
    record = get_last_run(server, "foldwise-fit")
    assert record.edges == build_figure_6()
    assert record.state == "Completed"
    assert Counter(task["state_name"] for task in record.tasks) == {"Completed": 21}


def test_unknown_length_stream_matches_figure_6(monkeypatch):
    recorder = RecordingTracker(monkeypatch)
    run_job(fw.fit, PIPELINE, (FRAME[start : start + 100] for start in (0, 100, 200)), **OPTIONS)
    assert recorder.edges == build_figure_6()


def test_partial_transform_matches_figure_8_in_batch_order(monkeypatch):
    recorder = RecordingTracker(monkeypatch)
    run_job(
        fw.fit, PIPELINE, FRAME, rows=100, regime="partial-transform", priority="batch", **OPTIONS
    )
    assert recorder.edges == build_figure_8()
    batches = [int(name[-2]) for name in recorder.names]
    assert batches == sorted(batches)


@pytest.mark.parametrize(
    ("regime", "figure"), [("in-fold", build_figure_10), ("out-of-fold", build_figure_12)]
)
def test_cross_validation_matches_paper_figure(monkeypatch, regime, figure):
    recorder = RecordingTracker(monkeypatch)
    # A step with equal state under two holdouts would share its downstream tasks.
    frame = FRAME.assign(gapped=FRAME.gapped + np.arange(len(FRAME)))
    run_job(
        fw.cross_validate,
        PIPELINE,
        frame,
        cv=fw.HashedKFold(3),
        regime=regime,
        fuse=False,
        **OPTIONS,
    )
    assert recorder.edges == figure()


def test_incremental_step_tasks_form_chain(monkeypatch):
    recorder = RecordingTracker(monkeypatch)
    run_job(
        fw.fit,
        make_pipeline(SimpleImputer(), SGDRegressor(**ONE_EPOCH)),
        FRAME,
        rows=100,
        **OPTIONS,
    )
    links = [f"partial_fit SGDRegressor({batches})" for batches in ("d0", "d0..d1", "d0..d2")]
    assert make_path_edges(*links) | {(f"transform {A}(d1)", links[1])} <= recorder.edges


def test_large_graph_is_fused_and_task_count_is_capped(monkeypatch):
    recorder = RecordingTracker(monkeypatch)
    run_job(fw.fit, PIPELINE, FRAME, rows=5, **OPTIONS)
    assert len(recorder.names) == 3 * (60 + 1)
    assert {
        (f"combine {A}(d*)", f"to_monoid {B}(d7)"),
        (f"to_monoid {B}(d7)", f"combine {B}(d*)"),
    } <= recorder.edges
    monkeypatch.setattr(node_runner, "_MAX_TRACKED_TASKS", 20)
    recorder = RecordingTracker(monkeypatch)
    run_job(fw.fit, PIPELINE, FRAME, rows=5, **OPTIONS)
    assert len(recorder.names) == 20 + 3 + 3
    assert (f"to_monoid {B}(d0..)", f"combine {B}(d*)") in recorder.edges


def test_second_run_is_fully_cached_regardless_of_fusion(monkeypatch, tmp_path):
    run_job(
        fw.fit,
        PIPELINE,
        FRAME,
        rows=100,
        fuse=True,
        store=tmp_path,
        **{**OPTIONS, "orchestrate": False},
    )
    recorder = RecordingTracker(monkeypatch)
    run_job(fw.fit, PIPELINE, FRAME, rows=100, fuse=False, store=tmp_path, **OPTIONS)
    assert recorder.cached == set(recorder.names) >= {f"combine {C}(d*)"}
