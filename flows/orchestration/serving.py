"""`foldwise serve`: deploy one job, and run it on its schedule in a new process each time.

Prefect is imported lazily, so that telemetry is disabled first and an invalid job file fails fast.
"""

import asyncio
import os
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, chdir, contextmanager, suppress
from datetime import datetime
from pathlib import Path
from zoneinfo import ZoneInfo

lazy import httpx
lazy from prefect.client.orchestration import get_client
lazy from prefect.client.schemas.objects import ConcurrencyLimitConfig, ConcurrencyLimitStrategy
lazy from prefect.exceptions import ObjectNotFound
lazy from prefect.runner import Runner
lazy from prefect.schedules import Cron, Interval, Schedule
lazy from prefect.types.entrypoint import EntrypointType

from foldwise.backends.errors import FoldwiseError
from foldwise.flows.deployment.job_file import JobFile, read_job_file
from foldwise.flows.orchestration.client.server_selection import get_user_server_settings
from foldwise.flows.orchestration.client.telemetry import disable_telemetry
from foldwise.flows.orchestration.errors import ServerError, summarize_error
from foldwise.flows.orchestration.server.process import LOOPBACK, Server
from foldwise.flows.orchestration.server.ui import find_ui_server, run_ui_server
from foldwise.flows.orchestration.warm_process import use_warm_processes
lazy from foldwise.flows.orchestration.client.connection import apply_settings
lazy from foldwise.flows.orchestration.deployed import get_flow

_POLL_SECONDS = 1


@disable_telemetry()
def serve(job: str | Path, port: int = 4200) -> None:
    """Run the job file at `job` on its schedule until Ctrl-C.

    If no Prefect server is configured or running, start one on `port`.
    """
    job_file = read_job_file(Path(job))
    flow, schedule = get_flow(job_file.config.job), _build_schedule(job_file)
    with _use_server(port) as managed_server, chdir(job_file.path.parent), use_warm_processes():
        # A prefetched run would start early and overlap the previous one.
        runner = Runner("foldwise", query_seconds=_POLL_SECONDS, prefetch_seconds=0, limit=None)
        if threading.current_thread() is threading.main_thread():  # `start` installs it too late
            signal.signal(signal.SIGTERM, runner.handle_sigterm)
        try:
            asyncio.run(_start_runner(runner, job_file, schedule, managed_server))
        except KeyboardInterrupt, SystemExit:
            _pause_deployment(f"{flow.name}/{job_file.config.name}")
            raise


def _pause_deployment(name: str) -> None:
    """Pause the deployment `name`. The runner does so only if it has fully started."""
    with suppress(ObjectNotFound, httpx.HTTPError), get_client(sync_client=True) as client:
        client.pause_deployment(client.read_deployment_by_name(name).id)


def _build_schedule(job: JobFile) -> Schedule | None:
    config = job.config
    if config.interval:
        # A fixed anchor, so that a restart does not postpone the next run.
        anchor = datetime(2024, 1, 1, tzinfo=ZoneInfo(config.timezone))
        return Interval(config.interval, anchor_date=anchor, timezone=config.timezone)
    try:
        return None if config.cron is None else Cron(config.cron, timezone=config.timezone)
    except ValueError:
        raise FoldwiseError(
            f'{job.path}: cron: write five fields, like "0 3 * * *" for every day at 03:00; '
            f"got {config.cron!r}."
        ) from None


@contextmanager
def _use_server(port: int) -> Iterator[Server | None]:
    """Configure this process and its children for a server. Yield it if foldwise manages it."""
    with ExitStack() as stack:
        settings, managed_server = get_user_server_settings(), None
        if settings is None:
            managed_server = find_ui_server() or stack.enter_context(run_ui_server(port)).server
            settings = managed_server.environment
            # An HTTP proxy from the environment must not receive the secret.
            no_proxy = os.environ.get("no_proxy") or os.environ.get("NO_PROXY")
            os.environ["no_proxy"] = ",".join(filter(None, [no_proxy, LOOPBACK]))
        settings["PREFECT_RUNNER_SERVER_HOST"] = LOOPBACK
        settings["PREFECT_CLOUD_ENABLE_ORCHESTRATION_TELEMETRY"] = "false"
        os.environ.update(settings)
        with apply_settings(settings):
            yield managed_server


async def _start_runner(
    runner: Runner, job: JobFile, schedule: Schedule | None, server: Server | None
) -> None:
    flow, name = get_flow(job.config.job), job.config.name
    # A queue would grow without bound if the job takes longer than its interval.
    limit = ConcurrencyLimitConfig(limit=1, collision_strategy=ConcurrencyLimitStrategy.CANCEL_NEW)
    try:
        deployment_id = await runner.aadd_flow(
            flow,
            name=name,
            schedules=[schedule] if schedule else [],
            parameters=job.parameters,
            concurrency_limit=limit,
            entrypoint_type=EntrypointType.MODULE_PATH,
        )
    except (httpx.HTTPError, RuntimeError) as error:
        raise ServerError(
            f"Cannot deploy to the Prefect server ({summarize_error(error)}). Check PREFECT_API_URL."
        ) from None
    link = f" at {server.url}/v2/deployments/deployment/{deployment_id}" if server else ""
    print(f"Serving {flow.name}/{name}{link}", file=sys.stderr)
    await runner.start()
