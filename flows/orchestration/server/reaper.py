"""Ends the runs whose process has exited, which Prefect would show as Running indefinitely."""

import asyncio
import logging
from uuid import UUID

import sqlalchemy
from prefect.server.database import provide_database_interface
from prefect.server.models import flow_runs, task_runs
from prefect.server.schemas.states import Cancelled, Crashed, State, StateType

from foldwise.flows.orchestration.server.run_lock import iter_orphaned_runs

_POLL_SECONDS = 3
_MESSAGE = "The process exited without reporting a final state. Run the job again to resume."


async def reap_orphaned_runs() -> None:
    """Poll for orphaned runs and set their final states, until cancelled."""
    while True:
        await asyncio.sleep(_POLL_SECONDS)
        for run_id, lock_path in iter_orphaned_runs():
            try:
                await _finalize_run(run_id)
                lock_path.unlink(missing_ok=True)
            except Exception:  # such as a locked database; the next poll retries
                logging.getLogger(__name__).exception("Cannot end the run %s", run_id)


async def _finalize_run(run_id: UUID) -> None:
    database = provide_database_interface()
    query = sqlalchemy.select(database.TaskRun.id).where(
        database.TaskRun.flow_run_id == run_id,
        database.TaskRun.state_type.in_([StateType.PENDING, StateType.RUNNING]),
    )
    async with database.session_context(begin_transaction=True, with_for_update=True) as session:
        for task in (await session.scalars(query)).all():
            await task_runs.set_task_run_state(session, task, Crashed(message=_MESSAGE), force=True)
        run = await session.get(database.FlowRun, run_id)
        if run and run.state_type in (StateType.RUNNING, StateType.CANCELLING):
            make_state = Crashed if run.state_type == StateType.RUNNING else Cancelled
            state: State = make_state(message=_MESSAGE)
            await flow_runs.set_flow_run_state(session, run_id, state, force=True)
