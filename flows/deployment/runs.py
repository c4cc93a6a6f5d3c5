"""One run of a deployed job: execute the command, then publish its model and results."""

from foldwise.flows.deployment import commands
from foldwise.flows.deployment.commands import Json
from foldwise.flows.deployment.object_loader import load_data, load_validation
from foldwise.flows.deployment.parameters import Fit, Parameters, Predict, Search
from foldwise.flows.deployment.publishing import create_version, resolve_model_url
from foldwise.flows.orchestration import use_tracker
from foldwise.flows.reporting.masking import mask_credentials
from foldwise.flows.reporting.report import format_markdown_table
from foldwise.flows.runtime.tracker import NodeResult, Tracker
from foldwise.storage.sources.source import Source

_SCORING_FIELDS = {
    "target",
    "sample_weight",
    "groups",
    "scoring",
    "pos_label",
    "memory",
    "store",
    "backend",
}


def run_deployed_job(job: Parameters, tracker: Tracker) -> None:
    """Run `job` inside the flow run that `tracker` reports to."""
    with use_tracker(tracker):
        settings = job.to_settings()
        reading = settings.pop("reading", {})
        source = load_data(settings.pop("data"), reading)
        # In a job file, the key `validation` names the data on which the final model is scored.
        settings.pop("validation", None)
        if "early_stopping" in settings:
            settings["validation"] = load_validation(settings.pop("early_stopping"), reading)
        if isinstance(job, Predict):
            model_url = resolve_model_url(settings.pop("model"))
            commands.run_predict(model_url, source, **settings)
            _publish_table(tracker, "predictions", {"model": model_url, "output": job.output})
        elif isinstance(job, Fit | Search) and job.models:
            _publish_model(job, source, settings, tracker)
        elif isinstance(job, Search):
            commands.run_search(source, **settings)
        else:
            commands.run_cv(source, **settings)


def _publish_model(job: Fit | Search, source: Source, settings: Json, tracker: Tracker) -> None:
    with create_version(settings.pop("models")) as version:
        settings["output"] = version.model_url
        if isinstance(job, Fit):
            results = _run_fit(job, source, settings, tracker)
        else:
            results = _run_search(source, settings)
        metadata = {"parameters": job.to_settings(), "data": source.describe_files(), **results}
        record = version.publish(commands.to_json_value(metadata))
    summary = {"version": version.name, "model": version.model_url, "files": len(record["data"])}
    _publish_table(tracker, "model", summary | record["scores"])


def _run_fit(job: Fit, source: Source, settings: Json, tracker: Tracker) -> Json:
    fit_settings = {key: settings[key] for key in settings.keys() - {"scoring", "pos_label"}}
    results = {"scores": {}, "report": commands.run_fit(source, **fit_settings)["report"]}

    def score_validation() -> NodeResult:
        validation = load_data(job.validation, job.to_settings().get("reading"))
        kwargs = job.model_dump(include=_SCORING_FIELDS)
        scores = commands.score_model(settings["output"], validation, orchestrate=False, **kwargs)
        results.update(scores=scores, validation=validation.describe_files())
        return NodeResult()

    if job.validation:
        tracker.run_task("score validation", (), score_validation)
    return results


def _run_search(source: Source, settings: Json) -> Json:
    result = commands.run_search(source, **settings)
    best = result["candidates"][result["best_index"]]
    scores = {name: value for name, value in best.items() if "_test_" in name}
    best_params = mask_credentials(result["best_params"])
    return {"scores": scores, "best_params": best_params, "report": result["report"]}


def _publish_table(tracker: Tracker, title: str, values: Json) -> None:
    rows = ((name, f"{x:.6g}" if isinstance(x, float) else x) for name, x in values.items())
    tracker.publish_markdown(title, format_markdown_table((title, ""), rows))
