"""Jobs on a real server, and its records of them."""

import asyncio
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from prefect import flow, runtime, task
from prefect.events.worker import EventsWorker
from prefect.settings import (
    PREFECT_API_AUTH_STRING,
    PREFECT_API_URL,
    get_current_settings,
    temporary_settings,
)
from support.server import create_api_client, get_last_run

from foldwise.flows.orchestration import (
    RunCancelledError,
    ServerError,
    run_flow,
    run_in_current_flow,
)
from foldwise.flows.runtime.tracker import NodeResult


def run_one_task(tracker):
    return tracker.run_task("scan d0", [], NodeResult)


def test_nodes_record_names_states_and_edges(server):
    unusual_name = "to_monoid Pick({x}, {0!r}, 'é')(d3)"
    observed = []

    def record_context():
        observed.append((runtime.task_run.name, threading.current_thread().name))
        return NodeResult()

    def run_body(tracker):
        assert tracker.is_recording
        with ThreadPoolExecutor(2, "worker") as pool:
            scan = pool.submit(tracker.run_task, "scan d0", [], record_context).result()
            left = pool.submit(
                tracker.run_task, unusual_name, [scan], lambda: NodeResult(cached=True)
            )
            right = pool.submit(tracker.run_task, "to_monoid B(d0)", [scan, scan], NodeResult)
        tracker.run_task("combine", [left.result(), right.result()], NodeResult)

    run_flow("foldwise-fit", {"data": "a.csv", "cv": 5, "tol": float("nan")}, run_body)

    record = get_last_run(server, "foldwise-fit")
    assert observed == [("scan d0", "worker_0")]
    assert record.state == "Completed"
    assert record.run["parameters"] == {"data": "a.csv", "cv": 5, "tol": "nan"}
    assert record.states == {
        "scan d0": "Completed",
        unusual_name: "Cached",
        "to_monoid B(d0)": "Completed",
        "combine": "Completed",
    }
    assert record.edges == {
        ("scan d0", unusual_name),
        ("scan d0", "to_monoid B(d0)"),
        (unusual_name, "combine"),
        ("to_monoid B(d0)", "combine"),
    }
    assert all(task["start_time"] <= task["end_time"] for task in record.tasks)


def test_two_thousand_tasks_recorded_before_return(server):
    def run_body(tracker):
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(lambda i: tracker.run_task(f"scan d{i}", [], NodeResult), range(2000)))

    run_flow("many", {}, run_body)
    assert get_last_run(server).states == {f"scan d{i}": "Completed" for i in range(2000)}


def test_long_task_shows_running_state_and_progress(server):
    def run_body(tracker):
        def run_node():
            tracker.report_progress("pass <1>", 0, 4)
            tracker.report_progress("pass <1>", 1, 4)
            while not (record := get_last_run(server)).tasks or not record.artifacts:
                time.sleep(0.2)
            assert record.states == {"scan d0": "Running"}
            assert record.artifacts[0]["data"] == 25
            assert record.artifacts[0]["description"].endswith(" left")
            return NodeResult()

        tracker.run_task("scan d0", [], run_node)
        tracker.report_progress("pass <1>", 4, 4)
        tracker.publish_markdown("Fit report", "# Done")

    run_flow("shown", {}, run_body)
    record = get_last_run(server)
    assert record.states == {"scan d0": "Completed"}
    assert {(a["type"], a["key"], a["data"], a["description"]) for a in record.artifacts} == {
        ("progress", None, 100, r"pass \<1\>: done"),
        ("markdown", "fit-report", "# Done", None),
    }


def test_job_preserves_result_and_user_settings(server, monkeypatch):
    monkeypatch.delenv("DO_NOT_TRACK")
    environment, settings = dict(os.environ), get_current_settings()
    result = (number for number in range(3))

    def run_body(tracker):
        assert os.environ["DO_NOT_TRACK"] == "1"
        return result

    assert run_flow("plain", {}, run_body) is result
    assert list(result) == [0, 1, 2]
    assert dict(os.environ) == environment
    assert get_current_settings() is settings


@pytest.mark.parametrize(
    ("error", "state"), [(KeyError("age"), "Failed"), (KeyboardInterrupt(), "Cancelled")]
)
def test_exception_propagates_unchanged_without_output(server, capfd, caplog, error, state):
    started, release = threading.Event(), threading.Event()

    def wait_for_release():
        started.set()
        release.wait()
        return NodeResult()

    def run_body(tracker):
        pool.submit(tracker.run_task, "scan d0", [], wait_for_release)
        started.wait()
        raise error

    with ThreadPoolExecutor(1) as pool:
        try:
            with pytest.raises(type(error)) as raised:
                run_flow("failing", {}, run_body)
        finally:
            release.set()
    assert raised.value is error
    record = get_last_run(server)
    assert (record.state, record.states) == (state, {"scan d0": "Cancelled"})
    assert capfd.readouterr() == ("", "")
    assert not [line for line in caplog.records if line.name.startswith("prefect")]


def test_failure_records_traceback(server):
    def run_node():
        raise ValueError("bad \0 byte \udcff")

    with pytest.raises(ValueError, match="bad"):
        run_flow("failing", {}, lambda tracker: tracker.run_task("scan d0", [], run_node))
    record = get_last_run(server)
    assert record.states == {"scan d0": "Failed"}
    assert record.run["state"]["message"] == "ValueError: bad   byte ?"
    with create_api_client(server) as client:
        query = {"logs": {"flow_run_id": {"any_": [record.run["id"]]}}}
        (line,) = client.post("/logs/filter", json=query).json()
    assert "in run_node" in line["message"]


def test_server_cancellation_stops_job(server):
    def run_body(tracker):
        with create_api_client(server) as client:
            state = {"state": {"type": "CANCELLING"}}
            client.post(f"/flow_runs/{runtime.flow_run.id}/set_state", json=state)
        for _ in range(600):
            run_one_task(tracker)
            time.sleep(0.1)

    with pytest.raises(RunCancelledError):
        run_flow("cancelled", {}, run_body)
    assert get_last_run(server).state == "Cancelled"


def test_job_runs_inside_event_loop(server):
    async def run_notebook_cell():
        run_flow("notebook", {}, run_one_task)

    asyncio.run(run_notebook_cell())
    assert get_last_run(server, "notebook").states == {"scan d0": "Completed"}


def test_concurrent_jobs_record_separate_tasks(server):
    barrier = threading.Barrier(2)

    def run_job(name):
        run_flow(name, {}, lambda tracker: (barrier.wait(), tracker.run_task(name, [], NodeResult)))

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(run_job, ["left", "right"]))
    for name in ("left", "right"):
        assert get_last_run(server, name).states == {name: "Completed"}


def test_job_runs_inside_user_flow(server):
    @task(task_run_name="user task")
    def run_user_task():
        return 1

    @flow(name="outer")
    def run_outer():
        run_flow("inner", {}, run_one_task)
        run_in_current_flow(lambda tracker: tracker.run_task("scan d1", [], NodeResult))
        return run_user_task()

    settings = {PREFECT_API_URL: f"{server.url}/api", PREFECT_API_AUTH_STRING: server.secret}
    with temporary_settings(settings):
        assert run_outer() == 1
        EventsWorker.drain_all()
    while (record := get_last_run(server, "outer")).states.get("user task") != "Completed":
        time.sleep(0.2)
    inner = get_last_run(server, "inner")
    assert inner.states == {"scan d0": "Completed"}
    assert inner.run["parent_task_run_id"] in {task["id"] for task in record.tasks}
    assert record.states["scan d1"] == "Completed"


def test_wrong_secret_raises_before_job_starts(server, monkeypatch):
    monkeypatch.setenv("PREFECT_API_AUTH_STRING", "wrong")
    with pytest.raises(ServerError, match=r"^Cannot start a run .*HTTP 401.*orchestrate=False\.$"):
        run_flow("refused", {}, lambda tracker: pytest.fail("The job began."))
