"""The `foldwise store` command, which measures, lists and prunes the store."""

import argparse
from typing import Any
lazy from datetime import UTC, datetime
lazy from json import dumps

from foldwise.backends.runtime.sizes import format_size, parse_size
lazy from foldwise.backends.errors import FoldwiseError, StoreError
lazy from foldwise.storage.store.garbage_collection import GRACE_PERIOD_SECONDS, GarbageCollector
lazy from foldwise.storage.store.store import Store

_SIZE_KEYS = ("cap", "results_size", "leftovers_size", "freed")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    summary = "Measure the store (the default), list it, or delete expired and excess entries."
    add("action", nargs="?", default="size", choices=("size", "list", "prune"), help=summary)
    add("--store", metavar="URL", help="By default, the store in the user's cache.")
    add("--cap", metavar="SIZE", help="Set the size limit of stored results (5GB).")
    add("--to", metavar="SIZE", help="Prune results to this size, once.")
    add("--stopped", action="store_true", help="Prune all stopped jobs, regardless of age.")
    add("--json", action="store_true", help="Print the result as JSON.")
    parser.set_defaults(store=None, cap=None, to=None, stopped=False)


def run_command(
    action: str, store: str | None, cap: str | None, to: str | None, stopped: bool, as_json: bool
) -> None:
    """Apply `cap` and `action` to the store at the URL `store`, then print a summary."""
    if action != "prune" and (to is not None or stopped):
        raise FoldwiseError(f"--to and --stopped require the action prune, got {action}.")
    new_cap, target_size = (None if size is None else parse_size(size) for size in (cap, to))
    result_store = Store(store, create=store is None or cap is not None)
    collector = GarbageCollector(result_store)
    if new_cap is not None:
        collector.set_cap(new_cap)
    elif store and not collector.exists:
        raise StoreError(f"There is no store at {result_store.backend.label}.")
    summary: dict[str, Any] = {"store": result_store.backend.label}
    if action == "prune":
        target_size = collector.cap if target_size is None else target_size
        freed_bytes = collector.collect(0 if stopped else GRACE_PERIOD_SECONDS)
        summary["freed"] = freed_bytes + collector.trim(target_size, target_size)
    summary |= _summarize_contents(collector, include_entries=action == "list")
    print(dumps(summary, indent=2) if as_json else _format_summary(summary))


def _summarize_contents(collector: GarbageCollector, include_entries: bool) -> dict[str, Any]:
    results, job_directories = collector.list_results(), collector.list_job_directories()
    summary: dict[str, Any] = {
        "cap": collector.cap,
        "results": len(results),
        "results_size": sum(item.size for item in results),
        "unfinished_jobs": sum(item.path.startswith("jobs/") for item in job_directories),
        "leftovers_size": sum(item.size for item in job_directories),
    }
    if include_entries:
        summary["entries"] = [_create_entry(*item, "kept") for item in results] + [
            _create_entry(*item, "running" if collector.is_in_use(item) else "stopped")
            for item in job_directories
        ]
    return summary


def _create_entry(path: str, size: int, timestamp: float, state: str) -> dict[str, Any]:
    used = datetime.fromtimestamp(min(timestamp, datetime.now(UTC).timestamp()), UTC)
    return {"path": path, "size": size, "used": used.isoformat(timespec="seconds"), "state": state}


def _format_summary(summary: dict[str, Any]) -> str:
    lines = [
        f"{entry['used']}  {format_size(entry['size']):>8}  {entry['state']:<7}  {entry['path']}"
        for entry in summary.get("entries", ())
    ]
    for name, value in summary.items():
        if name != "entries":
            text = format_size(value) if name in _SIZE_KEYS else value
            lines.append(f"{name.replace('_', ' ')}: {text}")
    return "\n".join(lines)
