"""Dry runs on growing samples of the first rows, within a time limit."""

import time
from collections.abc import Iterator, Sequence
from contextlib import suppress

from foldwise.backends.columnar.table import Table, concatenate
from foldwise.backends.errors import BudgetError, DataError
from foldwise.flows.planning.plan import PlannedEstimator, Step
from foldwise.flows.training.dry_run import DryRun
from foldwise.flows.training.trainer import Trainer
from foldwise.storage.sources.source import SchemaChangedError

_MIN_SAMPLE_ROWS = 125
_MAX_SAMPLE_BYTES = 64_000_000
# A dry run holds several copies of its sample, which must leave most of the budget to the step.
_MAX_SAMPLE_FRACTION = 1 / 16
# The seconds for the samples of all steps. Each step may use this fraction of what remains.
_TOTAL_TIMEOUT, _STEP_TIME_FRACTION = 27.0, 2 / 3


class GrowingSamples:
    """Samples of a source that has about `row_count` rows. Batches are read only on demand."""

    def __init__(
        self, trainer: Trainer, pipelines: Sequence[PlannedEstimator], row_count: int
    ) -> None:
        self._trainer, self._pipelines, self.row_count = trainer, pipelines, row_count
        self._rows, self._batch_count = trainer.job.source.head(), 0
        self._final_deadline = time.monotonic() + _TOTAL_TIMEOUT

    def get_deadline(self) -> float:
        """Return the `time.monotonic()` at which a step that starts now must stop."""
        now = time.monotonic()
        return now + _STEP_TIME_FRACTION * (self._final_deadline - now)

    def iter_dry_runs(self, step: Step, deadline: float) -> Iterator[DryRun]:
        """Yield dry runs of the ancestors of `step`, each on twice as many rows as the last.

        They end at all rows, at the size limit, or if the next one would end after `deadline`.
        """
        halvings = max((self.row_count // _MIN_SAMPLE_ROWS).bit_length() - 1, 0)
        for shift in range(halvings, -1, -1):
            start_time = time.monotonic()
            if (rows := self._read_rows(self.row_count >> shift)) is None:
                return
            try:
                yield DryRun(self._trainer, self._pipelines, step.upstream[1:-1], rows)
            except BudgetError:  # an ancestor, which has its own forecast
                return
            if (now := time.monotonic()) + 2 * (now - start_time) > deadline:
                return

    def _read_rows(self, count: int) -> Table | None:
        """Return the first `count` rows, or None if they are too large or cannot be read."""
        job, rows = self._trainer.job, self._rows
        size_limit = min(_MAX_SAMPLE_BYTES, _MAX_SAMPLE_FRACTION * job.budget.step_limit)
        if count > rows.row_count and count * rows.nbytes > size_limit * rows.row_count:
            return None
        parts = [rows] if self._batch_count else []
        if count > rows.row_count:
            # The job widens the schema or reports the error, for which it may read all rows.
            with suppress(DataError, SchemaChangedError):
                while sum(part.row_count for part in parts) < count:
                    if not job.manifest.has_partition(self._batch_count):
                        break
                    parts.append(job.manifest.partitions[self._batch_count].read(rows.names))
                    self._batch_count += 1
            self._rows = rows = concatenate(parts or [rows])
        # `row_count` is an estimate, so the last sample may be somewhat short.
        return rows.take(slice(count)) if rows.row_count >= 0.9 * count else None
