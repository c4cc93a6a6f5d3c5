"""A running Prefect server for tests, and what it has recorded.

Import the fixtures `server` and `running_server` into a test module or a conftest.
"""

import ssl
import time
from base64 import b64encode
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cache
from typing import Any

import httpx
import psutil
import pytest

from foldwise.flows.orchestration import Server, run_local_server

Json = dict[str, Any]
_PAGE_SIZE = 200
# The servers use HTTP, and a default context would load every CA certificate for each client.
_SSL_CONTEXT = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
_servers = ExitStack()


@dataclass(frozen=True)
class FlowRunRecord:
    """A flow run from the API. `edges` holds the pairs of task names that the UI's graph connects."""

    run: Json
    tasks: list[Json]
    edges: set[tuple[str, str]]
    artifacts: list[Json]

    @property
    def state(self) -> str:
        return self.run["state_name"]

    @property
    def states(self) -> dict[str, str]:
        return {task["name"]: task["state_name"] for task in self.tasks}

    def get_artifact(self, key: str) -> str:
        return next(artifact["data"] for artifact in self.artifacts if artifact["key"] == key)


@pytest.fixture
def running_server() -> Server:
    return get_shared_server()


@cache
def get_shared_server() -> Server:
    """Return the server of this process, which runs until `stop_shared_server`."""
    return _servers.enter_context(run_local_server())


def stop_shared_server() -> None:
    get_shared_server.cache_clear()
    _servers.close()


@pytest.fixture
def server(running_server: Server, monkeypatch: pytest.MonkeyPatch) -> Server:
    """The shared server. This test's jobs use it, and so do those of its child processes."""
    use_server(running_server, monkeypatch)
    return running_server


def use_server(server: Server, monkeypatch: pytest.MonkeyPatch) -> None:
    # Prefect keeps the environment that it is imported in, which must not be this test's.
    import prefect  # noqa: F401

    for name, value in server.environment.items():
        monkeypatch.setenv(name, value)


def wait_until(condition: Callable[[], object]) -> bool:
    for _ in range(600):
        if condition():
            return True
        time.sleep(0.2)
    return False


def has_ended(process: psutil.Process) -> bool:
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def create_api_client(server: Server) -> httpx.Client:
    headers = {"Authorization": f"Basic {b64encode(server.secret.encode()).decode()}"}
    options = {"headers": headers, "timeout": 60, "trust_env": False, "verify": _SSL_CONTEXT}
    return httpx.Client(base_url=f"{server.url}/api", **options)


def get_last_run(server: Server, flow: str | None = None) -> FlowRunRecord:
    """Return the most recently started run, of any flow or of the flow named `flow`."""
    with create_api_client(server) as client:
        query: Json = {"sort": "START_TIME_DESC", "limit": 1}
        query["flow_runs"] = {"start_time": {"is_null_": False}}
        if flow is not None:
            query["flows"] = {"name": {"any_": [flow]}}
        (run,) = client.post("/flow_runs/filter", json=query).raise_for_status().json()
    return get_run_record(server, run["id"])


def get_run_record(server: Server, run_id: str) -> FlowRunRecord:
    with create_api_client(server) as client:
        run = client.get(f"/flow_runs/{run_id}").raise_for_status().json()
        graph = client.get(f"/flow_runs/{run_id}/graph-v2").raise_for_status().json()
        nodes = dict(graph["nodes"])
        edges = {
            (nodes[parent["id"]]["label"], node["label"])
            for node in nodes.values()
            for parent in node["parents"]
            if parent["id"] in nodes
        }
        return FlowRunRecord(
            run, _fetch_all(client, "task_runs", run), edges, _fetch_all(client, "artifacts", run)
        )


def set_state(server: Server, run_id: str, **state: str) -> None:
    """Request a state transition, as the UI's buttons do."""
    with create_api_client(server) as client:
        response = client.post(f"/flow_runs/{run_id}/set_state", json={"state": state})
    assert response.json()["status"] == "ACCEPT"


def _fetch_all(client: httpx.Client, resource: str, run: Json) -> list[Json]:
    query = {"flow_runs": {"id": {"any_": [run["id"]]}}, "sort": "ID_DESC", "limit": _PAGE_SIZE}
    records: list[Json] = []
    while page := (
        client.post(f"/{resource}/filter", json=query | {"offset": len(records)})
        .raise_for_status()
        .json()
    ):
        records += page
    return records
