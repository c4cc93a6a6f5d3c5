"""A job and its host: process-wide settings, Prefect's retries, credentials and Ctrl-C."""

import gc
import os
import signal
import subprocess
import sys
import threading
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx
import numpy as np
import pytest
from prefect.runner import Runner
from sklearn.linear_model import Ridge
from support.server import create_api_client, get_last_run
from threadpoolctl import threadpool_info, threadpool_limits

import foldwise as fw
from foldwise.flows.api import launcher
from foldwise.flows.orchestration import run_flow, serving
from foldwise.flows.reporting.masking import mask_credentials

SECRET = "NOTAREALSECRET"
HOST_PROGRAM = """
import logging, sys
from foldwise.flows.orchestration import run_flow

def get_state():
    loggers = map(logging.getLogger, ["", "uvicorn", "fastapi", "host"])
    return [(logger.level, logger.handlers[:], logger.propagate, logger.disabled) for logger in loggers]

def log_in_run(tracker):
    from prefect import get_run_logger
    get_run_logger().info("from the run")

logging.root.addHandler(logging.FileHandler(sys.argv[1], "w"))
logging.root.setLevel(logging.INFO)
logging.getLogger("host").disabled = True
expected = get_state()
run_flow("host", {}, log_in_run)
assert get_state() == expected, get_state()
logging.info("after the job")
"""


def get_blas_thread_counts():
    return {pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"}


@pytest.mark.parametrize("first_in_main_thread", [True, False])
def test_overlapping_jobs_restore_process_settings(tmp_path, monkeypatch, first_in_main_thread):
    first_started, second_started, first_ended = (threading.Event() for _ in range(3))
    blas_thread_counts = []

    def wait_inside_job(trainer):
        warnings.simplefilter("ignore", UnicodeWarning)
        is_second = first_started.is_set()
        (second_started if is_second else first_started).set()
        assert (first_ended if is_second else second_started).wait(60)
        blas_thread_counts.append(get_blas_thread_counts())

    def run_job(name):
        assert name == "first" or first_started.wait(60)
        fw.fit(Ridge(), (np.eye(3), np.arange(3.0)), store=tmp_path, orchestrate=False)
        first_ended.set()

    monkeypatch.setattr(launcher, "publish_report", wait_inside_job)

    def get_settings():
        return get_blas_thread_counts(), gc.get_threshold(), gc.isenabled(), warnings.filters[:]

    fw.read(np.eye(3))  # libraries add warning filters on import
    names = ["first", "second"] if first_in_main_thread else ["second", "first"]
    with threadpool_limits(2, "blas"), ThreadPoolExecutor(1) as pool:
        expected = get_settings()
        future = pool.submit(run_job, names[1])
        run_job(names[0])
        future.result()
        assert blas_thread_counts == [{1}, {1}]
        assert get_settings() == expected


def test_job_preserves_host_logging(server, tmp_path):
    subprocess.run([sys.executable, "-c", HOST_PROGRAM, tmp_path / "log"], check=True)
    lines = (tmp_path / "log").read_text().splitlines()
    assert {"from the run", "after the job"} <= set(lines)
    with create_api_client(server) as client:
        query = {"logs": {"flow_run_id": {"any_": [get_last_run(server, "host").run["id"]]}}}
        records = client.post("/logs/filter", json=query).json()
    assert [record["message"] for record in records] == ["from the run"]


@pytest.fixture
def proxy(server, monkeypatch):
    """The user's server. `get_retry_seconds(path)` returns a Retry-After for a 429, or None."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            content = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            proxy.contents.append(content)
            if (seconds := proxy.get_retry_seconds(self.path)) is None:
                headers = {"Content-Type": "application/json"}
                url = server.url + self.path
                response = client.request(self.command, url, content=content, headers=headers)
            else:
                response = httpx.Response(429)
            self.send_response(response.status_code)
            self.send_header("Retry-After", str(seconds))
            self.end_headers()
            self.wfile.write(response.content)

        do_GET = do_PATCH = do_POST

        def log_message(self, *arguments):
            pass

    with (
        create_api_client(server) as client,
        ThreadingHTTPServer(("127.0.0.1", 0), Handler) as proxy,
    ):
        proxy.contents, proxy.get_retry_seconds = [], lambda path: None
        proxy.handle_error = lambda *arguments: None  # an interrupted client disconnects
        threading.Thread(target=proxy.serve_forever, args=[0.01], daemon=True).start()
        monkeypatch.setenv("PREFECT_API_URL", f"http://127.0.0.1:{proxy.server_port}/api")
        yield proxy
        proxy.shutdown()


def test_rate_limited_run_completes(server, proxy):
    replies = iter([0, 0, 0, None] * 2)
    proxy.get_retry_seconds = lambda path: next(replies) if "set_state" in path else None
    assert run_flow("rate-limited", {}, lambda tracker: 1) == 1
    assert get_last_run(server, "rate-limited").state == "Completed"


def test_prefect_requests_omit_url_signature(proxy):
    url = f"https://host.invalid/a.csv?sig={SECRET}"

    def fail():
        raise ValueError(f"Cannot read {url}")

    with pytest.raises(ValueError, match="Cannot read"):
        run_flow("signed", {"output": url}, lambda tracker: tracker.run_task("scan d0", [], fail))
    sent_text = b"".join(proxy.contents).decode()
    assert "Cannot read https://host.invalid/a.csv" in sent_text
    assert SECRET not in sent_text


@pytest.mark.parametrize("name", ["TOKEN", "X-Amz-Credential", "jwt"])
def test_secret_query_parameter_is_masked(name):
    assert mask_credentials(f"https://host.invalid/a.csv?{name}={SECRET}") == "***"


@pytest.mark.filterwarnings("ignore::foldwise.flows.orchestration.ServerLostWarning")
@pytest.mark.parametrize("phase", ["start", "body", "end", "unresponsive"])
def test_interrupt_skips_server_backoff(proxy, phase):
    interrupt_times, is_failing, test_ended = [], [phase == "start"], threading.Event()

    def send_interrupt():
        interrupt_times.append(time.monotonic())
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    timer = threading.Timer(0.2, send_interrupt)

    def get_retry_seconds(path):
        if not is_failing[0] or (phase == "start" and "set_state" not in path):
            return None
        if phase == "unresponsive":
            test_ended.wait(30)
        elif phase != "body" and timer.ident is None:
            timer.start()
        return 30

    def run_job(tracker):
        tracker.report_progress("Pass 1", 0, 1)
        is_failing[0] = True
        if phase != "end":
            timer.start()
            time.sleep(30)

    proxy.get_retry_seconds = get_retry_seconds
    with pytest.raises(KeyboardInterrupt):
        run_flow("interrupted", {}, run_job)
    elapsed_seconds = time.monotonic() - interrupt_times[0]
    test_ended.set()
    assert elapsed_seconds < 5  # 1.2 s on an idle machine; one request's timeout is 10 s


def test_interrupt_before_runner_starts_pauses_deployment(server, project, monkeypatch):
    async def raise_interrupt(runner):
        raise KeyboardInterrupt

    monkeypatch.setattr(Runner, "start", raise_interrupt)
    monkeypatch.setattr(serving, "use_warm_processes", nullcontext)
    monkeypatch.setattr(os, "environ", os.environ.copy())
    monkeypatch.setattr(signal, "signal", lambda *arguments: None)
    path = project.directory / "early.yaml"
    path.write_text('job: cv\ncron: "0 3 29 2 *"\ndata: data/days\ntarget: left\n')
    with pytest.raises(KeyboardInterrupt):
        serving.serve(path, 0)
    with create_api_client(server) as client:
        assert client.get("/deployments/name/foldwise-cv/early").json()["paused"]
