"""Signatures and docstrings of functions whose keyword options are declared in a dataclass."""

import re
import textwrap
from annotationlib import type_repr
from collections.abc import Callable
from dataclasses import Field, fields
from typing import Any
lazy import inspect  # `foldwise --help` imports this module, but decorates no function


def expose_options[Function: Callable[..., Any]](
    options_class: Any, **shared_entries: str
) -> Callable[[Function], Function]:
    """Return a decorator that shows the fields of `options_class` as a function's parameters.

    In `inspect.signature` and `help`, one keyword parameter per field replaces the function's
    trailing `**options`. In its docstring, the line `$options` expands to a numpydoc entry per
    field, taken from `metadata["help"]`, and a line `$name` expands to `shared_entries[name]`.
    The function is not wrapped, so calls and tracebacks are unchanged. For a class, only the
    docstring is changed.
    """
    options = fields(options_class)
    entries = {"options": "\n".join(map(_format_entry, options)), **shared_entries}

    def decorate_function(function: Function) -> Function:
        docstring = function.__doc__ or ""
        function.__doc__ = re.sub(r"(?m)^\$(\w+)$", lambda match: entries[match[1]], docstring)
        if not isinstance(function, type):
            signature = inspect.signature(function)
            *explicit, last = signature.parameters.values()
            if last.kind is last.VAR_KEYWORD:
                parameters = [*explicit, *map(_create_parameter, options)]
                vars(function)["__signature__"] = signature.replace(parameters=parameters)
        return function

    return decorate_function


def _create_parameter(option: Field[Any]) -> inspect.Parameter:
    kind = inspect.Parameter.KEYWORD_ONLY
    return inspect.Parameter(option.name, kind, default=option.default, annotation=option.type)


def _format_entry(option: Field[Any]) -> str:
    annotation = re.sub(r"(typing|collections\.abc)\.", "", type_repr(option.type))
    description = textwrap.fill(option.metadata["help"], 88, break_on_hyphens=False)
    heading = f"{option.name} : {annotation}, default={option.default!r}"
    return f"{heading}\n{textwrap.indent(description, '    ')}"
