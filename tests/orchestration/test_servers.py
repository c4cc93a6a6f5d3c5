"""The servers that foldwise starts, and jobs on a default or lost server."""

import os
import signal
import socket
import sqlite3
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from textwrap import dedent
from types import SimpleNamespace

import httpx
import psutil
import pytest
from prefect.settings import PREFECT_CLIENT_MAX_RETRIES, temporary_settings
from sklearn.linear_model import SGDRegressor
from support.project import get_documented_command
from support.server import (
    create_api_client,
    get_last_run,
    get_shared_server,
    has_ended,
    use_server,
    wait_until,
)
from support.tables import make_table
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect

import foldwise as fw
from foldwise.flows.orchestration import (
    Server,
    ServerError,
    ServerLostWarning,
    run_flow,
    run_local_server,
)
from foldwise.flows.orchestration.client import rate_limiter
from foldwise.flows.orchestration.client.tasks import PrefectTracker
from foldwise.flows.orchestration.server.process import ServerProcess
from foldwise.flows.orchestration.server.ui import find_ui_server
from foldwise.flows.runtime.tracker import NodeResult
from foldwise.storage.home import get_home_directory

JOB = """
    import sys
    from foldwise.flows.orchestration import prestart_server, run_flow
    prestart_server()
    assert not {"prefect", "pandas", "numpy"} & set(sys.modules)
    from foldwise.flows.runtime.tracker import NodeResult
    run_flow(sys.argv[1], {}, lambda job: [
        job.run_task(f"scan d{i}", [], NodeResult) for i in range(50)
    ])
"""
EXPECTED_STATES = {f"scan d{i}": "Completed" for i in range(50)}


@contextmanager
def start_python(code: str, *arguments: str) -> Iterator[subprocess.Popen[str]]:
    command = [sys.executable, "-c", dedent(code), *arguments]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, text=True, **pipes) as process:
        try:
            yield process
        finally:
            process.kill()


def test_api_requires_secret(server):
    with httpx.Client(base_url=f"{server.url}/api", trust_env=False) as client:
        assert client.post("/flow_runs/filter", json={}).status_code == 401
        assert client.post("/events", json=[]).status_code == 401
    with create_api_client(server) as client:
        assert client.post("/events", json=[]).status_code == 204
        settings = client.get("/admin/settings").json()
    assert settings["server"]["analytics_enabled"] is False


def test_foreign_origins_rejected(server):
    with create_api_client(server) as client:
        assert client.get("/hello", headers={"Origin": server.url}).status_code == 200
        for headers in (
            {"Origin": "http://other.example"},
            {"Origin": "http://127.0.0.1:1"},
            {"Origin": "null"},
            {"Host": "other.example", "Origin": "http://other.example"},
        ):
            assert client.get("/hello", headers=headers).status_code == 403
    events = f"ws://127.0.0.1:{server.port}/api/events/in"
    with pytest.raises(InvalidStatus, match="403"):
        connect(events, origin="http://other.example", subprotocols=["prefect"], proxy=None)


def test_run_created_during_concurrent_write(server):
    path = get_home_directory() / "prefect" / "prefect.db"
    with (
        create_api_client(server) as client,
        closing(sqlite3.connect(path, timeout=60, check_same_thread=False)) as database,
    ):
        flow = client.post("/flows/", json={"name": "locked"}).json()["id"]
        deployed = client.post("/deployments/", json={"name": "out", "flow_id": flow}).json()["id"]
        database.execute("BEGIN IMMEDIATE")
        (timer := threading.Timer(0.5, database.rollback)).start()
        response = client.post(f"/deployments/{deployed}/create_flow_run", json={"name": "retried"})
        timer.join()
    assert (response.status_code, response.json().get("name")) == (201, "retried")


def test_port_in_use_raises(server):
    with pytest.raises(ServerError, match="Choose another"), run_local_server(server.port):
        pass


def test_concurrent_first_runs_appear_in_later_ui(tmp_path, monkeypatch):
    monkeypatch.setenv("FOLDWISE_HOME", str(tmp_path))
    with start_python(JOB, "first") as first, start_python(JOB, "second") as second:
        for job in (first, second):
            assert (*job.communicate(timeout=200), job.returncode) == ("", "", 0)

    monkeypatch.setenv("BROWSER", "echo")
    _, *arguments = get_documented_command("foldwise ui")
    with start_python("from foldwise.cli import main; main()", *arguments, "--port=0") as ui:
        assert ui.stdout.readline() == f"{(tmp_path / 'ui.html').as_uri()}\n"
        server = find_ui_server()
        with start_python(JOB, "third") as third:
            link = third.communicate(timeout=200)[1]
        for name in ("first", "second", "third"):
            assert get_last_run(server, name).states == EXPECTED_STATES
        assert link == f"Watch at {server.url}/v2/runs/flow-run/{get_last_run(server).run['id']}\n"
        page = httpx.get(link.split()[-1], headers={"Accept": "text/html"}, trust_env=False)
        assert '<div id="root">' in page.text

        (child,) = psutil.Process(ui.pid).children()
        assert {c.laddr.ip for c in child.net_connections()} == {"127.0.0.1"}
        assert server.secret not in " ".join(child.cmdline())
        for name in ("ui.html", "ui-secret", "prefect/prefect.db"):
            assert (tmp_path / name).stat().st_mode & 0o077 == 0
        ui.kill()
        assert server.secret not in "".join(ui.communicate())
        assert wait_until(lambda: has_ended(child))
    assert find_ui_server() is None
    assert (tmp_path / "prefect" / "server.log").read_text() == ""


def test_killed_job_leaves_no_server():
    code = """
        import time
        from foldwise.flows.orchestration import run_flow
        run_flow("killed", {}, lambda job: (print("running", flush=True), time.sleep(600)))
    """
    with start_python(code) as job:
        assert job.stdout.readline() == "running\n"
        (child,) = psutil.Process(job.pid).children()
        job.kill()
        assert wait_until(lambda: has_ended(child))


def test_lost_server_warns_once(monkeypatch, capfd):
    process = ServerProcess(full=False)

    def run_body(tracker):
        task_id = tracker.run_task("scan d0", [], NodeResult)
        process.process.send_signal(signal.SIGKILL)
        process.process.wait()
        tracker.run_task("scan d1", [task_id], NodeResult)
        tracker.publish_markdown("report", "text")
        return "model"

    try:
        use_server(process.wait_until_ready(), monkeypatch)
        single_retry = temporary_settings({PREFECT_CLIENT_MAX_RETRIES: 1})
        with single_retry, pytest.warns(ServerLostWarning) as warned:
            assert run_flow("lost", {}, run_body) == "model"
    finally:
        process.stop()
    assert [warning.category for warning in warned].count(ServerLostWarning) == 1
    assert capfd.readouterr() == ("", "")


@contextmanager
def run_default_server(directory: Path) -> Iterator[Server]:
    """Run a server with default settings, on a copy of our database to skip the migration."""
    with (
        closing(sqlite3.connect(get_home_directory() / "prefect" / "prefect.db")) as original,
        closing(sqlite3.connect(directory / "prefect.db")) as copy,
    ):
        original.backup(copy)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        server = Server(probe.getsockname()[1], "secret")
    command = [sys.executable, "-m", "uvicorn", "--factory", "prefect.server.api.server:create_app"]
    command += ["--host=127.0.0.1", f"--port={server.port}", "--log-level=error"]
    environment = os.environ | {
        "PREFECT_HOME": str(directory),
        "PREFECT_SERVER_API_AUTH_STRING": server.secret,
        "PREFECT_SERVER_UI_ENABLED": "false",
    }

    def is_listening() -> bool:
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", server.port)) == 0

    with subprocess.Popen(command, env=environment) as process:
        try:
            assert wait_until(is_listening)
            yield server
        finally:
            process.kill()


@pytest.fixture(scope="module")
def default_server(tmp_path_factory):
    get_shared_server()  # migrates the database
    with run_default_server(tmp_path_factory.mktemp("stock")) as server:
        yield server


def test_default_server_receives_all_rate_limited_events(default_server, monkeypatch):
    monkeypatch.setattr(rate_limiter, "MAX_QUEUED_EVENTS", 150)
    use_server(default_server, monkeypatch)
    run_flow(
        "paced", {}, lambda job: [job.run_task(f"scan d{i}", [], NodeResult) for i in range(200)]
    )
    assert (
        rate_limiter.get_rate_limiter(f"{default_server.url}/api/").get_capacity()
        < rate_limiter.MAX_QUEUED_EVENTS
    )
    expected = {f"scan d{i}": "Completed" for i in range(200)}
    assert wait_until(lambda: get_last_run(default_server).states == expected)


@pytest.mark.usefixtures("one_worker")
def test_default_server_records_400_batches_in_30_passes(default_server, monkeypatch):
    use_server(default_server, monkeypatch)
    names, run = [], PrefectTracker.run_task
    monkeypatch.setattr(
        PrefectTracker, "run_task", lambda *call: names.append(call[1]) or run(*call)
    )
    data = fw.read(make_table(rows=800)[["normal", "amount"]], batch_rows=2)
    learner = SGDRegressor(max_iter=30, tol=None, shuffle=False, random_state=0)
    fw.fit(learner, data, target="amount", collect=False)

    report = fw.last_report()
    assert (report.batches, report.passes >= 30) == (400, True)
    assert len(names) < 600
    with create_api_client(default_server) as client:
        query = {
            "flow_runs": {"id": {"any_": [get_last_run(default_server).run["id"]]}},
            "task_runs": {"state": {"type": {"any_": ["COMPLETED"]}}},
        }
        assert wait_until(lambda: client.post("/task_runs/count", json=query).json() == len(names))
    record = get_last_run(default_server)
    assert sorted(task["name"] for task in record.tasks) == sorted(names)
    assert record.edges
    assert len(record.artifacts) == 2


def test_rate_limiter_allows_burst_then_steady_rate(monkeypatch):
    now = 0.0
    monkeypatch.setattr(rate_limiter, "time", SimpleNamespace(monotonic=lambda: now))
    limiter = rate_limiter.RateLimiter()
    assert limiter.get_capacity() == rate_limiter.MAX_QUEUED_EVENTS
    limiter.add(rate_limiter.MAX_QUEUED_EVENTS)
    assert limiter.get_capacity() == pytest.approx(0, abs=1)
    now = 10.0
    assert limiter.get_capacity() == pytest.approx(10 * rate_limiter.EVENTS_PER_SECOND, abs=1)
    now = 1e6
    assert limiter.get_capacity() == rate_limiter.MAX_QUEUED_EVENTS
