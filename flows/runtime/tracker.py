"""The observer interface of a job. The base class records nothing; Prefect's is a subclass."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass

lazy from foldwise.storage.store.store import EntryRef

# Without the alias, a dataclass would resolve the lazy import, which loads pandas.
type _Refs = tuple[EntryRef, ...]


@dataclass(frozen=True)
class NodeResult:
    """The store entries that a node wrote, and whether all its results were already stored."""

    refs: _Refs = ()
    cached: bool = False


class Tracker:
    """Runs the nodes of one job. Its methods are called from several threads at once."""

    is_recording = False

    def run_task(
        self, name: str, upstream_ids: Sequence[Hashable], function: Callable[[], NodeResult]
    ) -> Hashable:
        """Call `function` in this thread, and return an ID for later tasks' `upstream_ids`."""
        function()
        return None

    def report_progress(self, label: str, completed: float, total: float | None) -> None:
        """Record the progress of the pass `label`. `total` is None while it is unknown."""

    def publish_markdown(self, key: str, markdown: str) -> None:
        """Publish a page, such as the run's report, under `key`. The caller escapes users' text."""
