"""The command-line parser. It imports no numerical library, so that `--help` is fast."""

import argparse
from argparse import ArgumentParser, BooleanOptionalAction
from collections.abc import Callable, Sequence
from dataclasses import fields
from typing import Any, get_args

from foldwise.cli import selection, store
from foldwise.flows.deployment.descriptions import DESCRIPTIONS
from foldwise.flows.runtime import options
from foldwise.storage.sources.options import ReadOptions

# Job options that only the commands that train a pipeline accept.
_COLUMN_OPTIONS = ("sample_weight", "groups")


def parse_arguments(arguments: Sequence[str] | None) -> dict[str, Any]:
    """Return the options in `arguments` as keyword arguments. Read options go under "reading"."""
    settings = vars(_build_parser().parse_args(arguments))
    read_options = {}
    for option in fields(ReadOptions):
        if option.name in settings:
            value = settings.pop(option.name)
            read_options[option.name] = dict(value) if option.metadata["kind"] is dict else value
    return settings | ({"reading": read_options} if read_options else {})


def _build_parser() -> ArgumentParser:
    description = "Train scikit-learn pipelines on data larger than memory."
    root = ArgumentParser(prog="foldwise", description=description)
    commands = root.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def add_command(name: str, summary: str, *groups: Callable[[Any], None]) -> ArgumentParser:
        parser: ArgumentParser = commands.add_parser(
            name, help=summary, description=summary, argument_default=argparse.SUPPRESS
        )
        for add_group in groups:
            add_group(parser)
        if name != "ui":
            parser.add_argument("--debug", action="store_true", help="Show an error's traceback.")
        return parser

    common = _add_job_options, _add_read_options
    training, cv = (_add_training_arguments, *common), _add_cv_arguments
    fit = add_command("fit", "Train a pipeline and save the model.", *training)
    fit.add_argument("--output", default="model.joblib", help="Model file (model.joblib).")
    _add_argument(fit, "--regime", "fit_regime", choices=get_args(options.FitRegime))
    add_command("cv", "Cross-validate a pipeline.", *training, cv)
    search = add_command("search", "Find the best parameters.", *training, cv)
    _add_argument(search, "--grid")
    _add_argument(search, "--n-iter", type=int, metavar="N")
    _add_argument(search, "--halving", action="store_true")
    search.add_argument("--output", help="Refit the best candidate and save it to this file.")
    predict = add_command("predict", "Apply a saved model to every row.", *common)
    _add_argument(predict, "model")
    _add_argument(predict, "data", nargs="+")
    _add_argument(predict, "--output", required=True)
    _add_argument(predict, "--method", choices=get_args(options.PredictMethod))
    _add_argument(predict, "--keep", action="append", metavar="COLUMN")
    evaluate = add_command("evaluate", "Score a saved model, and write a page of plots.", *common)
    _add_argument(evaluate, "model")
    _add_argument(evaluate, "data", nargs="+")
    _add_argument(evaluate, "--target", metavar="COLUMN", required=True)
    _add_argument(evaluate, "--sample-weight", metavar="COLUMN")
    _add_argument(evaluate, "--pos-label", metavar="LABEL")
    evaluate.add_argument(
        "--output",
        default="evaluation.html",
        help="The HTML page to write; by default, %(default)s.",
    )
    explain = add_command("explain", "Show how a pipeline would be trained.", *training)
    explain.add_argument("--graph", metavar="FILE.svg", help="Write the task graph to this file.")
    summary = "Recommend a preprocessor for a classifier on this data."
    add_command("recommend", summary, selection.add_recommend, *common)
    summary = "Evaluate every preprocessor and classifier on a directory of data sets."
    add_command("study", summary, selection.add_study, _add_job_options)
    serve = add_command("serve", "Run the job in a YAML file on its schedule.")
    serve.add_argument("job", metavar="JOB.yaml", help="Job file; see docs/deployments.md.")
    serve.add_argument("--port", type=int, help="Port of the UI, if no server is running (4200).")
    ui = add_command("ui", "Start a Prefect server that later jobs on this machine report to.")
    ui.add_argument("--port", type=int, help="Port on the loopback interface (4200).")
    ui.add_argument("--browse", action="store_true", help="Open the UI in a browser, signed in.")
    add_command("store", "Measure, list or prune the result store.", store.add_arguments)
    return root


def _add_argument(parser: Any, flag: str, key: str | None = None, **kwargs: Any) -> None:
    """Add `flag` with the description under `key`, which defaults to the parameter's name."""
    description = DESCRIPTIONS[key or flag.removeprefix("--").replace("-", "_")]
    parser.add_argument(flag, help=description, **kwargs)


def _add_training_arguments(parser: ArgumentParser) -> None:
    _add_argument(parser, "data", nargs="+")
    _add_argument(parser, "--pipeline", metavar="my.py:NAME")
    _add_argument(parser, "--task", choices=get_args(options.TaskType))
    _add_argument(parser, "--model", "model_type", choices=get_args(options.ModelType))
    _add_argument(
        parser, "--validation", "early_stopping", action="append", metavar="DATA|FRACTION"
    )
    for name in ("target", *_COLUMN_OPTIONS):
        _add_argument(parser, _format_flag(name), metavar="COLUMN")


def _add_cv_arguments(parser: ArgumentParser) -> None:
    _add_argument(parser, "--cv", metavar="N")
    _add_argument(parser, "--shuffle", action="store_true")
    _add_argument(parser, "--scoring", action="append", metavar="NAME")
    _add_argument(parser, "--pos-label", metavar="LABEL")
    _add_argument(parser, "--regime", "cv_regime", choices=get_args(options.CrossValidationRegime))


def _add_job_options(parser: ArgumentParser) -> None:
    group = parser.add_argument_group("job options")
    for option in fields(options.Options):
        if option.name in _COLUMN_OPTIONS:
            continue
        flag, choices = _format_flag(option.name), option.metadata["choices"]
        if bool in (option.type, *get_args(option.type)):
            _add_argument(group, flag, action=BooleanOptionalAction)
        else:
            _add_argument(group, flag, choices=choices, metavar=option.metadata["metavar"])
    group.add_argument("--json", action="store_true", help="Print the result as JSON.")


def _add_read_options(parser: ArgumentParser) -> None:
    group = parser.add_argument_group("read options", DESCRIPTIONS["reading"])
    kwargs_by_kind: dict[type, dict[str, Any]] = {
        bool: {"action": BooleanOptionalAction},
        list: {"action": "extend", "nargs": "+", "metavar": "TEXT"},
        dict: {"action": "extend", "nargs": "+", "metavar": "NAME=VALUE", "type": _parse_pair},
    }
    for option in fields(ReadOptions):
        kind, choices = option.metadata["kind"], option.metadata["choices"]
        kwargs = kwargs_by_kind.get(kind, {"type": kind, "choices": choices or None})
        description = option.metadata["help"].replace("%", "%%")
        group.add_argument(_format_flag(option.name), help=description, **kwargs)


def _format_flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _parse_pair(text: str) -> tuple[str, str]:
    name, separator, value = text.rpartition("=")
    if not separator:
        raise argparse.ArgumentTypeError(f"expected NAME=VALUE, got {text!r}")
    return name, value
