"""The `foldwise` command."""

import atexit
import gc
import sys
import warnings
from collections.abc import Sequence
from typing import Any
lazy import json
lazy import textwrap
lazy from contextlib import suppress

from foldwise.cli import selection, store
from foldwise.cli.arguments import parse_arguments
lazy from foldwise.flows.orchestration import prestart_server
lazy from foldwise.flows.orchestration.importing import pause_gc
lazy from foldwise.flows.orchestration.server.ui import serve_ui
lazy from foldwise.flows.orchestration.serving import serve

_MAX_ERROR_LENGTH = 300


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command in `arguments`, by default `sys.argv`, and return its exit status."""
    settings = parse_arguments(arguments)
    atexit.register(gc.freeze)  # skips the collection at exit, which takes half a second
    command, as_json, debug = (settings.pop(name, False) for name in ("command", "json", "debug"))
    warnings.formatwarning = lambda message, *_: f"foldwise: warning: {message}\n"
    try:
        if command == "store":
            store.run_command(**settings, as_json=as_json)
        elif command == "ui":
            serve_ui(**settings)
        elif command == "serve":
            with suppress(KeyboardInterrupt):
                serve(**settings)
        else:
            _run_job(command, settings, as_json)
    except KeyboardInterrupt:
        print("foldwise: stopped. Run the same command again to resume.", file=sys.stderr)
        return 130
    except (ValueError, TypeError, OSError, ImportError) as error:
        if debug:
            raise
        print("foldwise: error:", _format_error(error), file=sys.stderr)
        return 1
    return 0


def _format_error(error: Exception) -> str:
    """Return `error` and its notes as one line."""
    message = str(error).strip()
    if "\n" in message:  # a library's message often states the cause after the first line
        message = textwrap.shorten(message, _MAX_ERROR_LENGTH)
    notes = getattr(error, "__notes__", ())
    return " ".join([message.removesuffix(".") + ".", *notes]) if notes else message


def _run_job(command: str, settings: dict[str, Any], as_json: bool) -> None:
    if settings.get("orchestrate", command != "explain"):
        prestart_server()  # the server starts while the libraries are imported
    with pause_gc():
        from foldwise.cli.printing import format_result
        from foldwise.flows.deployment import commands

    if command in selection.COMMANDS:
        from foldwise.selection import commands as selection_commands

        result = getattr(selection_commands, command)(**settings)
        print(json.dumps(result.json, indent=2) if as_json else result.text)
    else:
        result = getattr(commands, f"run_{command}")(**settings)
        json_value = commands.to_json_value(result) if as_json else None
        print(json.dumps(json_value, indent=2) if as_json else format_result(result))
