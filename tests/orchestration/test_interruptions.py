"""Real jobs that are cancelled or killed, or that lose their server."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from prefect.settings import PREFECT_CLIENT_MAX_RETRIES, temporary_settings
from support.project import BLOCKING_PIPELINE, DAY_ROWS
from support.server import get_last_run, set_state, use_server, wait_until

import foldwise as fw
from foldwise.flows.deployment.object_loader import load_object
from foldwise.flows.orchestration import RunCancelledError, ServerLostWarning
from foldwise.flows.orchestration.client import event_sender
from foldwise.flows.orchestration.server.process import ServerProcess
from foldwise.flows.orchestration.server.run_lock import iter_orphaned_runs


def fit_pipeline():
    return fw.fit(
        load_object(BLOCKING_PIPELINE), fw.read("data/days", batch_rows=DAY_ROWS), target="left"
    )


def fit_with_action(project, action):
    """Call `action` while the job is blocked, and return the fitted model."""

    def run_action():
        try:
            assert wait_until(project.is_pipeline_blocked)
            action()
        finally:
            project.unblock_pipeline()

    project.block_pipeline()
    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(run_action)
        try:
            return fit_pipeline()
        finally:
            future.result()


def test_cancelled_job_stops_and_resumes(project, server, monkeypatch):
    senders, begin = [], event_sender.EventSender.__init__
    monkeypatch.setattr(
        event_sender.EventSender, "__init__", lambda *call: senders.append(call[0]) or begin(*call)
    )

    def cancel():
        set_state(server, get_last_run(server).run["id"], type="CANCELLING")
        assert wait_until(lambda: senders[0].is_cancelled)

    with pytest.raises(RunCancelledError):
        fit_with_action(project, cancel)
    cancelled = get_last_run(server)
    assert cancelled.state == "Cancelled"
    assert not any("RidgeClassifier" in name for name in cancelled.states)

    project.assert_matches_sklearn(fit_pipeline(), BLOCKING_PIPELINE)
    assert get_last_run(server).states["to_monoid SimpleImputer(d0)"] == "Cached"


def test_killed_job_becomes_crashed_and_live_job_stays_running(project, server):
    project.block_pipeline()
    job = [
        "fit",
        "data/days",
        "--target=left",
        f"--pipeline={BLOCKING_PIPELINE}",
        f"--batch-rows={DAY_ROWS}",
    ]
    with project.start_process("foldwise", *job) as process:
        assert wait_until(project.is_pipeline_blocked)
        assert wait_until(lambda: "Running" in get_last_run(server).states.values())
        assert not list(iter_orphaned_runs())
        assert get_last_run(server).state == "Running"
        process.kill()
        assert wait_until(lambda: get_last_run(server).state == "Crashed")
    assert set(get_last_run(server).states.values()) == {"Completed", "Crashed"}


def test_job_outlives_server_and_next_server_ends_run(project, running_server, monkeypatch):
    server_process = ServerProcess(full=False)
    try:
        use_server(server_process.wait_until_ready(), monkeypatch)
        with temporary_settings({PREFECT_CLIENT_MAX_RETRIES: 1}), pytest.warns(ServerLostWarning):
            model = fit_with_action(
                project, lambda: (server_process.process.kill(), server_process.process.wait())
            )
    finally:
        server_process.stop()
    project.assert_matches_sklearn(model, BLOCKING_PIPELINE)
    assert wait_until(lambda: get_last_run(running_server).state == "Crashed")
