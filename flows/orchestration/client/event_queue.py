"""The queue of a flow run's events, which are sent to the server in batches."""

import threading
from itertools import islice

from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.objects import FlowRun
from prefect.events import Event

from foldwise.flows.orchestration.client.rate_limiter import get_rate_limiter
from foldwise.flows.orchestration.server.process import RECORDED_HEADER

# The server writes a batch in one SQL statement, and SQLite allows 32,766 values per statement.
_BATCH_SIZE = 250


class EventQueue:
    """Keeps each event until the server has accepted it. Delivery is idempotent."""

    def __init__(self, client: SyncPrefectClient, flow_name: str, run: FlowRun) -> None:
        self._client = client
        self._rate_limiter = get_rate_limiter(str(client.api_url))
        self._related = {"flow-run": (run.id, run.name), "flow": (run.flow_id, flow_name)}
        self._events: dict[object, Event] = {}
        self._lock = threading.Lock()

    def __len__(self) -> int:
        return len(self._events)

    def put(self, event: Event) -> None:
        """Enqueue `event`. A task's state replaces its unsent one, which halves the server's work.

        This loses nothing, since each state event contains the task run with its start time.
        """
        is_task_state = event.event.startswith("prefect.task-run.")
        with self._lock:
            self._events[event.resource.id if is_task_state else event.id] = event

    def flush(self) -> None:
        """Send as many events as the rate limiter allows."""
        while batch := self._get_next_batch():
            events = [self._serialize_event(event) for event in batch.values()]
            response = self._client.request("POST", "/events", json=events)
            if RECORDED_HEADER not in response.headers:
                self._rate_limiter.add(len(batch))
            with self._lock:
                for key, event in batch.items():
                    if self._events[key] is event:
                        del self._events[key]
            if len(batch) < _BATCH_SIZE:
                return

    def _get_next_batch(self) -> dict[object, Event]:
        size = max(min(_BATCH_SIZE, self._rate_limiter.get_capacity()), 0)
        with self._lock:
            return dict(islice(self._events.items(), size))

    def _serialize_event(self, event: Event) -> dict[str, object]:
        # The server would delay an event until the one that it `follows`, which may never arrive.
        fields = event.model_dump(mode="json", exclude={"follows"})
        ids = {resource.id for resource in event.involved_resources}
        for role, (object_id, name) in self._related.items():
            if (resource_id := f"prefect.{role}.{object_id}") not in ids:
                labels = {"id": resource_id, "role": role, "name": name}
                fields["related"].append({f"prefect.resource.{key}": labels[key] for key in labels})
        return fields
