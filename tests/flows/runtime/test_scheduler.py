"""Results are bit-identical for every schedule. Also unit tests of the scheduler."""

import random
import threading
import time

import numpy as np
import pytest
from sklearn.feature_selection import SelectKBest
from sklearn.linear_model import RidgeClassifier, SGDClassifier
from sklearn.model_selection import KFold
from sklearn.preprocessing import OrdinalEncoder
from support.jobs import (
    FEATURES,
    ONE_EPOCH,
    call_without_warnings,
    make_preprocessed_pipeline,
    run_job,
)
from support.server import running_server, server  # noqa: F401
from support.tables import make_table_subset

import foldwise as fw
from foldwise.flows.data.manifest import Manifest
from foldwise.flows.runtime import scheduler
from foldwise.flows.runtime.budget import MemoryBudget
from foldwise.flows.runtime.scheduler import PRIORITIES, Node, Scheduler
from foldwise.flows.runtime.tracker import NodeResult, Tracker
from foldwise.storage.hashing.keys import compute_fingerprint
from foldwise.storage.sources.source import Partition

FRAME = make_table_subset(FEATURES, "label")
PIPELINES = {
    "algebra": make_preprocessed_pipeline(RidgeClassifier()),
    "plain": make_preprocessed_pipeline(SelectKBest(k=5), RidgeClassifier()),
    "chain": make_preprocessed_pipeline(
        SelectKBest(k=4),
        SGDClassifier(**ONE_EPOCH),
        encoder=OrdinalEncoder(handle_unknown="use_encoded_value", unknown_value=-1),
    ),
    "shuffled epochs": make_preprocessed_pipeline(
        SGDClassifier(max_iter=2, tol=None, random_state=0)
    ),
}


def compute_result_fingerprint(pipeline, data, **kwargs):
    kwargs |= {"target": "label", "rows": 70, "collect": False}
    model = call_without_warnings(run_job, fw.fit, pipeline, data, **kwargs)
    cv = KFold(2, shuffle=True, random_state=0)
    folds = call_without_warnings(
        run_job, fw.cross_validate, pipeline, data, cv=cv, return_estimator=True, **kwargs
    )
    scores = [
        estimator.decision_function(FRAME[FEATURES]) for estimator in (model, *folds["estimator"])
    ]
    return compute_fingerprint(scores, folds["test_score"])


@pytest.mark.parametrize("name", PIPELINES)
def test_result_is_bit_identical_for_any_schedule(name, monkeypatch, tmp_path):
    FRAME.to_csv(path := tmp_path / "table.csv", index=False)
    fingerprints = {
        compute_result_fingerprint(
            PIPELINES[name], path, priority=priority, fuse=priority == "batch"
        )
        for priority in PRIORITIES
    }
    for seed in range(3):
        generator = random.Random(seed)
        monkeypatch.setitem(
            scheduler.PRIORITIES, "step", lambda node, generator=generator: generator.random()
        )
        monkeypatch.setattr(MemoryBudget, "cache_capacity", [0, 20_000, 10**9][seed])
        monkeypatch.setattr("joblib.cpu_count", lambda seed=seed, **_: [1, 2, 4][seed])
        fingerprints.add(
            compute_result_fingerprint(PIPELINES[name], path, priority="step", fuse=bool(seed % 2))
        )
    assert len(fingerprints) == 1


@pytest.mark.usefixtures("server")
@pytest.mark.parametrize("name", ["plain", "chain"])
def test_result_is_bit_identical_with_prefect(name):
    expected = compute_result_fingerprint(PIPELINES[name], FRAME)
    assert {
        compute_result_fingerprint(PIPELINES[name], FRAME, orchestrate=True, fuse=fuse)
        for fuse in ("auto", True)
    } == {expected}


def make_logging_nodes(log, positions, **fields):
    def make_function(position):
        return lambda: log.append(position) or NodeResult()

    return [
        Node(str(position), make_function(position), step=position[0], batch=position[1], **fields)
        for position in positions
    ]


@pytest.mark.parametrize(
    ("priority", "expected"),
    [
        ("step", [(0, 0), (0, 1), (1, 0), (1, 1)]),
        ("batch", [(0, 0), (1, 0), (0, 1), (1, 1)]),
        ("resource-aware", [(0, 1), (1, 1), (0, 0), (1, 0)]),
    ],
)
def test_priorities(priority, expected):
    log = []
    nodes = make_logging_nodes(log, [(1, 1), (1, 0), (0, 1), (0, 0)])
    for node in nodes:
        node.get_load_size = lambda node=node: 100 * (node.batch == 0)
    Scheduler(1, 0, PRIORITIES[priority]).run_nodes(nodes, Tracker(), 10)
    assert log == expected


@pytest.mark.parametrize(
    ("memory", "is_memory_low", "expected_concurrency"),
    [(1000, False, 4), (25, False, 2), (5, False, 1), (1000, True, 1)],
)
def test_concurrency_follows_memory_limit(memory, is_memory_low, expected_concurrency):
    running, peak, lock = set(), [0], threading.Lock()
    barrier = threading.Barrier(expected_concurrency)

    def run_node():
        with lock:
            running.add(threading.get_ident())
            peak[0] = max(peak[0], len(running))
        barrier.wait(20)
        time.sleep(0.005)
        with lock:
            running.discard(threading.get_ident())
        return NodeResult()

    nodes = [Node(str(index), run_node, memory=10) for index in range(8)]
    Scheduler(4, memory, PRIORITIES["batch"], is_memory_low=lambda: is_memory_low).run_nodes(
        nodes, Tracker(), 10
    )
    assert peak == [expected_concurrency]


def test_node_generation_is_bounded_and_respects_dependencies():
    log, lookahead = [], []

    def generate_nodes():
        before = []
        for node in make_logging_nodes(log, [(-index, index) for index in range(50)]):
            lookahead.append(node.batch - len(log))
            node.dependencies, before = before, [node]
            yield node

    Scheduler(2, 0, PRIORITIES["step"]).run_nodes(generate_nodes(), Tracker(), 3)
    assert [batch for _, batch in log] == list(range(50))
    assert np.max(lookahead) <= 4


def test_failure_cancels_pending_nodes():
    log = []
    nodes = [Node("bad", lambda: 1 / 0), *make_logging_nodes(log, [(1, 1), (1, 2)])]
    with pytest.raises(ZeroDivisionError):
        Scheduler(1, 0, PRIORITIES["step"]).run_nodes(nodes, Tracker(), 10)
    assert log == []


def test_manifest_repeats_partition_error():
    def iter_partitions():
        yield Partition("first", list, 1)
        raise fw.DataError("a quote is not closed")

    manifest = Manifest(iter_partitions())
    for _ in range(2):
        with pytest.raises(fw.DataError, match="not closed"):
            list(manifest)
