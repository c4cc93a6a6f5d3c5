"""Deployments on real servers, runners and workers."""

import json
import signal
import socket
from contextlib import suppress
from itertools import pairwise

import pandas as pd
import psutil
import yaml
from prefect.workers.process import ProcessWorker
from support.project import BLOCKING_PIPELINE, CHURN_PIPELINE, DAY_ROWS, get_documented_command
from support.server import create_api_client, get_run_record, has_ended, set_state, wait_until

from foldwise.flows.orchestration.server.ui import find_ui_server

LAST_SUMMARY = "to_monoid SimpleImputer(d2)"  # runs before the blocking step


def get_deployment(server, flow, name):
    with create_api_client(server) as client:
        response = client.get(f"/deployments/name/{flow}/{name}")
    return response.json() if response.is_success else None


def send_post(server, path, **body):
    with create_api_client(server) as client:
        return client.post(path, json=body)


def list_runs(server, deployment, *states):
    query = {"deployment_id": {"any_": [deployment["id"]]}, "state": {"type": {"any_": states}}}
    response = send_post(server, "/flow_runs/filter", flow_runs=query, sort="START_TIME_ASC")
    return response.raise_for_status().json()


def start_run(server, deployment, **parameters):
    return send_post(
        server, f"/deployments/{deployment['id']}/create_flow_run", parameters=parameters
    )


def wait_for_run(server, run_id):
    assert wait_until(lambda: get_run_record(server, run_id).run["end_time"])
    return get_run_record(server, run_id)


def is_idle(server, deployment):
    # The scheduler may have been about to add runs when the schedule was paused.
    with create_api_client(server) as client:
        for scheduled_run in list_runs(server, deployment, "SCHEDULED"):
            client.delete(f"/flow_runs/{scheduled_run['id']}")
    return not list_runs(server, deployment, "SCHEDULED", "PENDING", "RUNNING")


def wait_for_two_runs(server, deployment):
    """Pause the schedule, wait until no run is active, and return the first two runs."""
    assert wait_until(lambda: list_runs(server, deployment, "COMPLETED", "FAILED", "CRASHED"))
    assert wait_until(
        lambda: len(list_runs(server, deployment, "COMPLETED", "RUNNING", "PENDING")) > 1
    )
    send_post(server, f"/deployments/{deployment['id']}/pause_deployment").raise_for_status()
    assert wait_until(lambda: is_idle(server, deployment))
    completed_runs = list_runs(server, deployment, "COMPLETED")
    assert not list_runs(server, deployment, "FAILED", "CRASHED")
    assert all(run["auto_scheduled"] for run in completed_runs)
    assert all(
        previous["end_time"] <= current["start_time"]
        for previous, current in pairwise(completed_runs)
    )
    first, second = (get_run_record(server, run["id"]) for run in completed_runs[:2])
    assert "Cached" not in first.states.values()
    assert "Cached" in second.states.values()
    assert first.edges
    assert "RidgeClassifier" in first.get_artifact("report")
    return first, second


def test_serve_runs_schedule_and_resumes_cancelled_run(project):
    job = project.directory / "job.yaml"
    job.write_text(job.read_text().replace("interval: 1m", "interval: 3s"))
    with project.start_process(*get_documented_command("foldwise serve"), "--port", "0") as serve:
        assert wait_until(lambda: "Serving" in project.log or serve.poll() is not None)
        server = find_ui_server()
        deployment = get_deployment(server, "foldwise-fit", "churn")

        first, _ = wait_for_two_runs(server, deployment)
        assert first.states["score validation"] == "Completed"
        assert project.versions[0].name in first.get_artifact("model")
        project.assert_matches_sklearn(project.versions[1], CHURN_PIPELINE)
        latest = json.loads((project.directory / "models" / "latest.json").read_text())
        assert latest["version"] == project.versions[-1].name

        for secret in (
            {"data": ["s3://name:hunter2@bucket/days"]},
            {"store": "s3://name:hunter2@bucket/store"},
            {"reading": {"storage_options": {"secret": "hunter2"}}},
        ):
            assert start_run(server, deployment, **secret).status_code == 409

        project.block_pipeline()
        published = project.versions
        run = start_run(
            server, deployment, pipeline=BLOCKING_PIPELINE, reading={"batch_rows": DAY_ROWS}
        ).json()["id"]
        assert wait_until(project.is_pipeline_blocked)
        assert wait_until(
            lambda: get_run_record(server, run).states.get(LAST_SUMMARY) == "Completed"
        )
        set_state(server, run, type="CANCELLING")
        assert wait_until(lambda: "Running" not in get_run_record(server, run).states.values())
        project.unblock_pipeline()
        cancelled = wait_for_run(server, run)
        assert cancelled.state == "Cancelled"
        assert project.versions == published

        assert wait_until(lambda: f"Cancelled flow run '{cancelled.run['name']}'" in project.log)
        assert wait_until(lambda: list_warm_processes(serve))
        (warm_process,) = list_warm_processes(serve)
        set_state(server, run, type="SCHEDULED", name="AwaitingRetry")
        assert wait_until(lambda: get_run_record(server, run).state == "Completed")
        assert wait_until(lambda: has_ended(warm_process))
        retried = [
            task for task in get_run_record(server, run).tasks if task not in cancelled.tasks
        ]
        assert {task["name"]: task["state_name"] for task in retried}[LAST_SUMMARY] == "Cached"
        project.assert_matches_sklearn(project.versions[-1], BLOCKING_PIPELINE)

        assert wait_until(lambda: list_warm_processes(serve))
        children = psutil.Process(serve.pid).children()
        serve.send_signal(signal.SIGINT)
        assert serve.wait(120) == 0
        assert wait_until(lambda: all(map(has_ended, children)))
    assert server.secret not in project.log
    assert find_ui_server() is None


def list_warm_processes(serve):
    with suppress(psutil.NoSuchProcess):  # a child has just exited
        children = psutil.Process(serve.pid).children()
        return [child for child in children if "spawn_main" in " ".join(child.cmdline())]


def test_serve_uses_user_server_and_binds_health_server_to_loopback(project, server):
    (project.directory / "nightly.yaml").write_text(
        'job: cv\ncron: "0 3 29 2 *"\ntimezone: Europe/Paris\ndata: data/days\ntarget: left\n'
    )
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    health = {"PREFECT_RUNNER_SERVER_ENABLE": "true", "PREFECT_RUNNER_SERVER_PORT": str(port)}
    with project.start_process("foldwise", "serve", "nightly.yaml", **health) as serve:

        def get_listening_addresses():
            sockets = psutil.Process(serve.pid).net_connections()
            return {
                connection.laddr
                for connection in sockets
                if connection.status == psutil.CONN_LISTEN
            }

        assert wait_until(lambda: ("127.0.0.1", port) in get_listening_addresses())
        assert {address.ip for address in get_listening_addresses()} == {"127.0.0.1"}
        assert find_ui_server() is None
        assert wait_until(
            lambda: get_deployment(server, "foldwise-cv", "nightly")["status"] == "READY"
        )
        deployment = get_deployment(server, "foldwise-cv", "nightly")
        serve.terminate()
        assert serve.wait(120) == 0
    schedule = deployment["schedules"][0]["schedule"]
    assert (schedule["cron"], schedule["timezone"]) == ("0 3 29 2 *", "Europe/Paris")
    assert deployment["parameters"] == {"data": ["data/days"], "target": "left"}
    form = deployment["parameter_openapi_schema"]
    assert form["required"] == ["data"]
    assert all(field["description"] for field in form["properties"].values())
    assert get_deployment(server, "foldwise-cv", "nightly")["paused"]


def test_example_runs_on_work_pool_and_predicts_with_latest_model(project, server):
    file = project.directory / "prefect.yaml"
    settings = yaml.safe_load(file.read_text())
    fit, predict = settings["deployments"]
    fit.update(name="pooled", schedules=[{"interval": 3}])
    predict.update(name="pooled", schedules=[])
    file.write_text(yaml.safe_dump(settings))
    template = ProcessWorker.get_default_base_job_template()
    # The command itself would make the server fetch the worker types from the internet.
    *_, pool, _, kind = get_documented_command("prefect work-pool create")
    send_post(server, "/work_pools/", name=pool, type=kind, base_job_template=template)

    with project.start_process(*get_documented_command("prefect deploy")) as deploy:
        assert deploy.wait(200) == 0
    worker_settings = {"PREFECT_WORKER_QUERY_SECONDS": "1", "PREFECT_WORKER_PREFETCH_SECONDS": "0"}
    variable, *worker = get_documented_command("PREFECT_WORKER")
    with project.start_process(*worker, **worker_settings, **dict([variable.split("=")])):
        wait_for_two_runs(server, get_deployment(server, "foldwise-fit", "pooled"))
        run = start_run(server, get_deployment(server, "foldwise-predict", "pooled")).json()["id"]
        predicted = wait_for_run(server, run)
    assert predicted.state == "Completed"
    assert project.versions[-1].name in predicted.get_artifact("predictions")
    project.assert_matches_sklearn(project.versions[-1], CHURN_PIPELINE)
    assert pd.read_parquet("data/predictions.parquet").shape == (300, 1)
