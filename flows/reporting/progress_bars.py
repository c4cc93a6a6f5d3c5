"""Progress bars on the terminal."""

import sys
from collections.abc import Callable, Hashable, Sequence
from typing import Any

lazy from rich import progress as rich
lazy from rich.console import Console

from foldwise.flows.runtime.tracker import NodeResult, Tracker


class _ProgressBarTracker(Tracker):
    """Forwards all calls to `inner`, and displays the current pass in `bars`."""

    def __init__(self, inner: Tracker, bars: Any) -> None:
        self.is_recording, self._inner, self._bars = inner.is_recording, inner, bars
        self._label, self._bar = "", None

    def run_task(
        self, name: str, upstream_ids: Sequence[Hashable], function: Callable[[], NodeResult]
    ) -> Hashable:
        return self._inner.run_task(name, upstream_ids, function)

    def report_progress(self, label: str, completed: float, total: float | None) -> None:
        self._inner.report_progress(label, completed, total)
        if label != self._label:
            if self._bar is not None:
                self._bars.remove_task(self._bar)
            self._label, self._bar = label, self._bars.add_task(label)
        self._bars.update(self._bar, completed=completed, total=total)

    def publish_markdown(self, key: str, markdown: str) -> None:
        self._inner.publish_markdown(key, markdown)


def run_with_progress[T](body: Callable[[Tracker], T], progress: bool | None, inner: Tracker) -> T:
    """Call `body` with `inner`, and show a progress bar if `progress` is true, or None on a terminal."""
    if not (sys.stderr.isatty() if progress is None else progress):
        return body(inner)
    label_column = rich.TextColumn("{task.description}", markup=False)
    columns = label_column, *rich.Progress.get_default_columns()[1:]
    console = Console(stderr=True)
    with rich.Progress(*columns, console=console, transient=True, redirect_stdout=False) as bars:
        return body(_ProgressBarTracker(inner, bars))
