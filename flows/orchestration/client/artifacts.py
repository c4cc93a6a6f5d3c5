"""A flow run's progress bar, log records and Markdown artifacts."""

import logging
import re
import time
from collections import deque
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import Any
from uuid import UUID

from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.actions import ArtifactCreate, ArtifactUpdate, LogCreate

from foldwise.storage.remote.urls import redact_text


@dataclass
class _PassProgress:
    """Progress of the current pass. `initial_done`, from its first report, may be cached work."""

    label: str
    started_at: float
    initial_done: float
    done: float = 0
    total: float | None = None

    @property
    def percent(self) -> float:
        if self.total is None:
            return 0.0
        return float(min(100 * self.done / self.total, 100)) if self.total else 100.0

    def format_description(self) -> str:
        label = re.sub(r"[!&*<>\[\\\]_`|~]", r"\\\g<0>", self.label)
        if self.total is None:
            return f"{label}: {self.done:,.0f} so far"
        if self.done >= self.total:
            return f"{label}: done"
        if self.done <= self.initial_done:
            return f"{label}: starting"
        elapsed = time.monotonic() - self.started_at
        remaining = elapsed * (self.total - self.done) / (self.done - self.initial_done)
        return f"{label}: {timedelta(seconds=round(remaining))} left"


class ArtifactBuffer:
    """Buffers what worker threads report, until the sender thread calls `flush`."""

    def __init__(self, client: SyncPrefectClient, run_id: UUID) -> None:
        self._client, self._run_id = client, run_id
        # All passes share one progress artifact, since one per pass would obscure the report.
        self._progress: _PassProgress | None = None
        self._progress_id: UUID | None = None
        self._sent_position: object = None
        self._artifacts: deque[ArtifactCreate] = deque()
        self._logs: list[LogCreate] = []

    def update_progress(self, label: str, done: float, total: float | None) -> None:
        progress = self._progress
        if progress is None or progress.label != label:
            progress = _PassProgress(label, time.monotonic(), done)
            self.log(label)
        progress.done, progress.total = done, total
        self._progress = progress

    def log(self, message: str, level: int = logging.INFO) -> None:
        fields: Any = {"message": sanitize_text(message), "timestamp": datetime.now(UTC)}
        record = LogCreate(name="foldwise", level=level, flow_run_id=self._run_id, **fields)
        self._logs.append(record)

    def add_markdown(self, key: str, markdown: str) -> None:
        # Prefect allows only lowercase letters, digits and dashes in a key.
        key = re.sub("[^a-z0-9]+", "-", key.lower())
        artifact = ArtifactCreate(key=key, type="markdown", data=markdown, flow_run_id=self._run_id)
        self._artifacts.append(artifact)
        self.log(f"See {key!r} under Artifacts.")

    def flush(self) -> None:
        """Send the buffered items. Each stays buffered until its request succeeds."""
        if self._progress is not None:
            self._send_progress(self._progress)
        while self._artifacts:
            self._client.create_artifact(self._artifacts[0])
            self._artifacts.popleft()
        if records := list(self._logs):
            self._client.create_logs(records)
            del self._logs[: len(records)]

    def _send_progress(self, progress: _PassProgress) -> None:
        position = (progress.label, progress.done, progress.total)
        if position == self._sent_position:
            return
        fields: Any = {"data": progress.percent, "description": progress.format_description()}
        if self._progress_id is None:
            artifact = ArtifactCreate(type="progress", flow_run_id=self._run_id, **fields)
            self._progress_id = self._client.create_artifact(artifact).id
        else:
            self._client.update_artifact(self._progress_id, ArtifactUpdate(**fields))
        self._sent_position = position


def sanitize_text(text: str) -> str:
    """Redact credentials, truncate, and replace the characters that the server would reject."""
    return redact_text(text)[:20_000].replace("\0", " ").encode(errors="replace").decode()
