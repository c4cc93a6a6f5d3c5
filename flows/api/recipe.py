"""The recipe, which records how training data was read so that new data is read the same way."""

from dataclasses import fields, replace
from os import PathLike
from typing import Any

from sklearn.utils.validation import check_is_fitted

from foldwise.backends.columnar.columns import DictionaryColumn
from foldwise.backends.errors import FoldwiseError
from foldwise.flows.api.model_inputs import infer_input_specs, infer_label_spec
from foldwise.flows.data.dataset import ColumnRoles
from foldwise.flows.training.trainer import Trainer
from foldwise.storage.sources.inference.column_spec import ColumnSpec, ReadConfig
from foldwise.storage.sources.inference.labels import get_padding_width
from foldwise.storage.sources.options import ReadOptions
from foldwise.storage.sources.source import Source

RECIPE_ATTRIBUTE = "foldwise_recipe_"
_UNUSED = ColumnSpec("object", "other")


def attach_recipe(model: Any, trainer: Trainer) -> Any:
    """Record on `model` how the training columns were read, as JSON values, and return it."""
    recipe, head = trainer.job.source.recipe(), trainer.job.source.head()
    for name in trainer.dataset.features:
        column = head[name]
        if isinstance(column, DictionaryColumn) and get_padding_width(column.values) != 0:
            recipe["columns"][str(name)]["zero_padded"] = True
    vars(model)[RECIPE_ATTRIBUTE] = {"columns": recipe, "features": list(trainer.dataset.features)}
    return model


def apply_recipe(
    model: Any, source: Source, target: Any = None, *, keep_empty_rows: bool = False
) -> Source:
    """Return `source` with the column types and formats of the training data of `model`.

    `target` names the column that is compared with the classes of `model`, if there is one.
    With `keep_empty_rows`, a row whose fields are all empty is read as missing values.
    """
    if isinstance(model, str | PathLike):
        raise FoldwiseError("model must be a fitted estimator, got a path; use joblib.load(path).")
    check_is_fitted(model)
    stored = vars(model).get(RECIPE_ATTRIBUTE, {})
    recipe = stored.get("columns", {})
    targets = list(map(str, ColumnRoles(source.target if target is None else target).targets))
    features = stored.get("features") or getattr(model, "feature_names_in_", None)
    if features is None:
        features = [name for name in source.schema.names if str(name) not in targets]
    inferred = infer_input_specs(model, list(map(str, features)))
    if len(targets) == 1 and hasattr(model, "classes_"):
        inferred[targets[0]] = infer_label_spec(model.classes_)
    if entries := recipe.get("columns"):
        specs = {
            name: _add_labels(ColumnSpec.from_recipe(entry), inferred.get(name, _UNUSED))
            for name, entry in entries.items()
        }
    else:
        # Columns are listed so that a file without a header can be matched by position.
        names = ReadConfig(ReadOptions(), inferred).match_names(map(str, source.schema.dtypes))
        specs = dict.fromkeys(names, _UNUSED) | inferred
    options = recipe.get("options", {}) | ({"empty_rows": "keep"} if keep_empty_rows else {})
    keys = [field.name for field in fields(ColumnSpec)]  # `asdict` would copy every label
    entries = {name: {key: getattr(spec, key) for key in keys} for name, spec in specs.items()}
    return source.with_recipe({"options": options, "columns": entries})


def _add_labels(recorded: ColumnSpec, inferred: ColumnSpec) -> ColumnSpec:
    """Add the labels that were inferred from the fitted steps to the `recorded` specification."""
    if recorded.dtype == "object" and inferred.kind == "bool":
        recorded = replace(recorded, kind="bool")
    if recorded.kind == inferred.kind:
        return replace(recorded, labels=inferred.labels, null=inferred.null)
    return replace(recorded, labels=recorded.categories) if recorded.kind == "text" else recorded
