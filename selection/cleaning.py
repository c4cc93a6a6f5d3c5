"""The first steps of every pipeline: random-draw imputation, then one-hot encoding."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

from sklearn.compose import ColumnTransformer
from sklearn.pipeline import make_pipeline

from foldwise.flows.api.default_pipeline import default_pipeline
from foldwise.selection.imputer import DrawingImputer
from foldwise.storage.sources.source import Source


@dataclass(frozen=True)
class Cleaner:
    """An unfitted `transformer`, with the names of its numeric and categorical columns.

    Columns are classified as in the default pipeline, which also handles IDs, dates and free text;
    the paper's data has none of these. A column has at most `max_categories` one-hot columns.
    """

    transformer: ColumnTransformer
    numeric_columns: tuple[Hashable, ...]
    categorical_columns: tuple[Hashable, ...]
    max_categories: int


def make_cleaner(source: Source, target: Hashable, seed: int, excluded: list[Hashable]) -> Cleaner:
    """Return the cleaner for all columns of `source` except `target` and `excluded`."""
    default = default_pipeline(source, target=target, task="classification", without=excluded)
    branches: dict[str, Any] = {branch[0]: branch for branch in default["columns"].transformers}
    _, _, numbers = branches.pop("numbers", (None, None, []))
    _, encoder, categories = branches.pop("categories", (None, None, []))
    imputer: Any = DrawingImputer(random_state=seed)
    if categories:
        branch = ("codes", encoder, list(range(len(categories))))
        one_hot = ColumnTransformer([branch], remainder="passthrough", sparse_threshold=0)
        imputer = make_pipeline(imputer, one_hot.set_output(transform="default"))
    # Both kinds share one imputer, because a draw is seeded by the other values of its row.
    imputed = [("known", imputer, categories + numbers)] if categories or numbers else []
    features = [name for name in source.schema.names if name not in (target, *excluded)]

    def get_names(keys: list[Any]) -> tuple[Hashable, ...]:
        return tuple(key if isinstance(key, str) else features[key] for key in keys)

    transformer = ColumnTransformer([*imputed, *branches.values()], sparse_threshold=0)
    max_categories = encoder.max_categories if categories else 0
    return Cleaner(transformer, get_names(numbers), get_names(categories), max_categories)
