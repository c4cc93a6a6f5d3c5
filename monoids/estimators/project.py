"""Project: column selection by name, position, dtype or number of distinct values."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from numbers import Integral
from typing import Any, Self

import numpy as np
import pandas as pd
from pandas.api import types
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.utils.validation import check_is_fitted, validate_data

from foldwise.backends.columnar import features
from foldwise.backends.columnar.columns import Array
from foldwise.backends.columnar.schema import Schema
from foldwise.monoids.compat.sklearn import check_feature_names_in
from foldwise.monoids.summaries.distinct import BoundedSet, collect_distinct_values

_TYPES: Mapping[str, Callable[[Any], bool]] = {
    "boolean": types.is_bool_dtype,
    "datetime": types.is_datetime64_any_dtype,
    "integer": types.is_integer_dtype,
    "number": lambda dtype: types.is_numeric_dtype(dtype) and not types.is_bool_dtype(dtype),
    "string": lambda dtype: types.is_string_dtype(dtype) or isinstance(dtype, pd.CategoricalDtype),
}


@dataclass(frozen=True)
class categorical:
    """A selector for `Project` that matches the columns with few distinct values.

    Parameters
    ----------
    max_values : int, default=5
        The maximum number of distinct values in all training rows. Missing values are not counted.

    Examples
    --------
    >>> import foldwise as fw
    >>> fw.Project(fw.categorical(2)).fit_transform([[1, 7], [2, 7], [3, 8]]).tolist()
    [[7], [7], [8]]
    """

    max_values: int = 5

    def __post_init__(self) -> None:
        if not isinstance(self.max_values, Integral) or self.max_values < 1:
            raise ValueError(f"max_values must be a positive integer, not {self.max_values!r}.")


class Project(TransformerMixin, BaseEstimator):
    """Select columns by name, position, dtype or number of distinct values.

    Parameters
    ----------
    columns : str, int, list, categorical or dict, default=None
        The columns to select; None selects all. Pass a name, a position, a list of them in output
        order, `categorical(k)`, or a dtype selector such as `{"type": "number"}`. The types are
        "number", "integer", "boolean", "datetime" and "string", which includes the object and
        category dtypes.
    drop_columns : str, int, list, categorical or dict, default=None
        The columns to remove from that selection, in the same forms.

    Attributes
    ----------
    columns_ : ndarray of int
        The positions of the selected columns.

    Examples
    --------
    >>> import pandas as pd
    >>> import foldwise as fw
    >>> frame = pd.DataFrame({"age": [31, 47, 52], "rooms": [2, 3, 2], "town": ["a", "b", "a"]})
    >>> list(fw.Project(fw.categorical(2)).fit_transform(frame))
    ['rooms', 'town']
    >>> list(fw.Project({"type": "number"}, drop_columns=fw.categorical(2)).fit_transform(frame))
    ['age']
    """

    def __init__(self, columns: Any = None, drop_columns: Any = None) -> None:
        self.columns = columns
        self.drop_columns = drop_columns

    def fit(self, X: Any, y: Any = None) -> Self:
        """Resolve the selectors on `X` and return self. `y` is ignored."""
        X = self._validate(X, reset=True)
        limit = self._get_distinct_limit()
        values = collect_distinct_values(features.wrap(X), limit) if limit else ()
        return self._select_columns(X, values)

    def transform(self, X: Any) -> Any:
        """Return the selected columns of `X`."""
        check_is_fitted(self)
        X = self._validate(X, reset=False)
        return X.iloc[:, self.columns_] if isinstance(X, pd.DataFrame) else X[:, self.columns_]

    def get_feature_names_out(self, input_features: Any = None) -> Array:
        check_is_fitted(self)
        return np.asarray(check_feature_names_in(self, input_features)[self.columns_])

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.sparse = tags.input_tags.string = True
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags

    def _get_distinct_limit(self) -> int:
        """Return the largest `max_values` of the `categorical` selectors, or 0 if there are none."""
        items = self.columns, self.drop_columns
        return max(int(item.max_values) if isinstance(item, categorical) else 0 for item in items)

    def _select_columns(self, X: Any, values: Sequence[BoundedSet]) -> Self:
        """Set `columns_` from the layout of `X` and the distinct `values` of all rows."""
        if isinstance(X, pd.DataFrame):
            names, dtypes = list(X.columns), list(X.dtypes)
        else:
            names, dtypes = list(range(X.shape[1])), [X.dtype] * X.shape[1]
        resolve = partial(_resolve_selector, names=names, dtypes=dtypes, values=values)
        selected = list(range(len(names))) if self.columns is None else resolve(self.columns)
        dropped = [] if self.drop_columns is None else resolve(self.drop_columns)
        self.columns_ = np.array(selected, np.intp)[~np.isin(selected, dropped)]
        return self

    def _validate(self, X: Any, reset: bool) -> Any:
        return validate_table(self, X, reset=reset, accept_sparse="csr")


def validate_table(estimator: Any, X: Any, **options: Any) -> Any:
    """Call `validate_data`, which leaves a DataFrame unconverted and accepts any values."""
    options |= {"skip_check_array": isinstance(X, pd.DataFrame), "ensure_all_finite": False}
    return validate_data(estimator, X, dtype=None, **options)


def _resolve_selector(
    selector: Any, names: Sequence[Any], dtypes: Sequence[Any], values: Sequence[BoundedSet]
) -> list[int]:
    if isinstance(selector, categorical):
        return [index for index, item in enumerate(values) if item.count <= selector.max_values]
    if isinstance(selector, Mapping):
        if set(selector) != {"type"} or selector["type"] not in _TYPES:
            valid_types = ", ".join(map(repr, _TYPES))
            raise ValueError(f"{selector!r} is not {{'type': one of {valid_types}}}.")
        return [index for index, dtype in enumerate(dtypes) if _TYPES[selector["type"]](dtype)]
    keys = list(selector) if types.is_list_like(selector) else [selector]
    if isinstance(selector, set | frozenset) or any(map(types.is_bool, keys)):
        raise ValueError(f"Pass column names or positions in order, not as {selector!r}.")
    positions = {name: index for index, name in enumerate(names)}
    positions |= {index: index % len(names) for index in range(-len(names), len(names))}
    unknown = [item for item in keys if item not in positions]
    Schema(dict.fromkeys(names, "")).require_columns(unknown, "column")
    return list(dict.fromkeys(positions[item] for item in keys))
