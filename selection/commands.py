"""The commands `foldwise recommend` and `foldwise study`, with results as text and as JSON."""

from typing import Any, NamedTuple

from foldwise.backends.errors import FoldwiseError
from foldwise.flows.api.fit import fit
from foldwise.flows.deployment import object_loader
from foldwise.flows.deployment.commands import Data, Json, resolve_column_name, to_json_value
from foldwise.selection import recommendation
from foldwise.selection.candidates import CLASSIFIERS
from foldwise.selection.study import study as run_study
from foldwise.storage.output.atomic_write import check_no_overlap
from foldwise.storage.remote.urls import redact

_RECOMMEND_OPTIONS = {"budget", "studies", "shipped", "random_state"}


class CommandResult(NamedTuple):
    text: str
    json: Json


def recommend(
    data: Data,
    *,
    classifier: str,
    target: str,
    output: str | None = None,
    reading: Json | None = None,
    **keywords: Any,
) -> CommandResult:
    estimator, source = _load_classifier(classifier), object_loader.load_data(data, reading)
    if output:
        object_loader.require_picklable(estimator)
        check_no_overlap(output, source)
    target_name = resolve_column_name(source, target)
    result = recommendation.recommend(estimator, source, target=target_name, **keywords)
    summary: dict[str, Any] = {
        "preprocessor": result.preprocessor and type(result.preprocessor).__name__,
        "ranking": result.ranking.to_dict("records"),
        "metafeatures": result.metafeatures,
    }
    if not output:
        return CommandResult(str(result), to_json_value(summary))
    job_options = {key: keywords[key] for key in keywords.keys() - _RECOMMEND_OPTIONS}
    model = fit(result.pipeline, source, target=target_name, **job_options)
    object_loader.save_model(model, output)
    summary["model"] = redact(output)
    return CommandResult(f"{result}\n\nsaved {redact(output)}", to_json_value(summary))


def study(folder: str, *, output: str, **keywords: Any) -> CommandResult:
    result = run_study(folder, output=output, **keywords)
    counts = result.results.status.value_counts().to_dict()
    lines = [
        f"data sets: {len(result.datasets)}",
        f"pipelines: {', '.join(f'{count:,} {status}' for status, count in counts.items())}",
        *(f"skipped {name!r}: {reason}" for name, reason in result.skipped.items()),
        f"saved {redact(output)}, with report.md",
    ]
    summary = {"datasets": len(result.datasets), "pipelines": counts, "skipped": result.skipped}
    return CommandResult("\n".join(lines), to_json_value(summary | {"output": redact(output)}))


def _load_classifier(text: str) -> Any:
    if ":" in text:
        return object_loader.load_object(text)
    for abbreviation, classifier_class in CLASSIFIERS.items():
        if text.casefold() in (abbreviation.casefold(), classifier_class.__name__.casefold()):
            return classifier_class()
    names = ", ".join(classifier_class.__name__ for classifier_class in CLASSIFIERS.values())
    raise FoldwiseError(f"classifier={text!r} is not one of {names}, nor like my.py:classifier.")
