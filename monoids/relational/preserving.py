"""Row-preserving relational steps, which are valid anywhere in a pipeline, as Project is."""

from collections.abc import Hashable, Mapping
from dataclasses import replace
from typing import Any, Self

import numpy as np
import pandas as pd
import pyarrow as pa
from sklearn.base import BaseEstimator, OneToOneFeatureMixin, TransformerMixin, clone
from sklearn.pipeline import FeatureUnion, make_pipeline, make_union
from sklearn.utils.validation import check_is_fitted, validate_data

from foldwise.backends.columnar import columns, features
from foldwise.backends.columnar.columns import Array, Column
from foldwise.backends.columnar.table import Table
from foldwise.backends.errors import FoldwiseError
from foldwise.backends.relational import duckdb_engine, encoding
from foldwise.backends.relational.algebra import Relation
from foldwise.backends.relational.dialects import DUCKDB
from foldwise.backends.relational.expressions import Expression
from foldwise.backends.relational.kinds import Type
from foldwise.backends.relational.query import Query, Term
from foldwise.monoids.compat.sklearn import check_feature_names_in
from foldwise.monoids.estimators.project import validate_table


class Map(TransformerMixin, BaseEstimator):
    """Compute a DataFrame with one column per named expression.

    Parameters
    ----------
    columns : dict of str to narwhals.Expr or str
        The name and expression of each output column. A string refers to an input column. The
        columns of an array are named x0, x1 and so on.
    remainder : {"drop", "passthrough"}, default="drop"
        With "passthrough", the input columns are retained unless `columns` replaces them.

    Examples
    --------
    >>> import pandas as pd
    >>> from narwhals import col
    >>> Map({"area": col("w") * col("h")}).fit_transform(pd.DataFrame({"w": [2, 3], "h": [4, 5]}))
       area
    0     8
    1    15
    """

    def __init__(self, columns: Mapping[str, Expression], remainder: str = "drop") -> None:
        self.columns = columns
        self.remainder = remainder

    def fit(self, X: Any, y: Any = None) -> Self:
        table = self._rename_columns(features.to_table(features.wrap(validate_table(self, X))))
        self._types = {name: encoding.infer_type(table[name]) for name in table.names}
        relation = self.apply_to_relation(Relation.scan(Query(DUCKDB), "X", self._types))
        self._outputs = list(relation.columns)
        return self

    def transform(self, X: Any) -> pd.DataFrame:
        check_is_fitted(self)
        X = validate_table(self, X, reset=False)
        frame = self.evaluate(features.to_table(features.wrap(X))).to_pandas()
        return frame.set_axis(X.index) if isinstance(X, pd.DataFrame) else frame

    def get_feature_names_out(self, input_features: Any = None) -> Array:
        check_is_fitted(self)
        names = check_feature_names_in(self, input_features)
        input_names = dict(zip(self._types, names, strict=True))
        return np.array([n if n in self.columns else input_names[n] for n in self._outputs], object)

    def apply_to_relation(self, relation: Relation) -> Relation:
        if self.remainder not in ("drop", "passthrough"):
            raise FoldwiseError(f'remainder={self.remainder!r} is not "drop" or "passthrough".')
        return relation.map(get_named_expressions(self), keep=self.remainder == "passthrough")

    def evaluate(self, table: Table) -> Table:
        """Evaluate the expressions on `table`. Unchanged columns bypass DuckDB and keep their dtype."""
        table = self._rename_columns(table)
        types = {name: self._infer_type(name, table[name]) for name in table.names}
        non_nullable = (name for name in table.names if columns.has_kind(table[name], "biu"))
        source = Relation.scan(Query(DUCKDB), "X", types, non_nullable)
        mapped = self.apply_to_relation(source)
        values_by_sql = {term.sql: table[name] for name, term in source.columns.items()}
        if new := [name for name, term in mapped.columns.items() if term.sql not in values_by_sql]:
            statement = mapped.project(new).to_statement()
            [input_columns] = statement.inputs.values()
            result = duckdb_engine.evaluate(statement, encoding.encode(table, input_columns))
            for term, values in zip(statement.outputs.values(), result.columns, strict=True):
                values_by_sql[term.sql] = _to_column(values, term)
        parts = tuple(values_by_sql[term.sql] for term in mapped.columns.values())
        return Table(parts, tuple(mapped.columns), table.row_count)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.string = True
        return tags

    def _rename_columns(self, table: Table) -> Table:
        return replace(table, names=tuple(check_feature_names_in(self)))

    def _infer_type(self, name: Hashable, column: Column) -> Type:
        """Return the type of `column`, or its type in `fit` if all of its values are missing."""
        kind = encoding.infer_type(column)
        is_all_missing = kind != self._types[name] and columns.get_missing_mask(column).all()
        return self._types[name] if is_all_missing else kind


class Alias(OneToOneFeatureMixin, TransformerMixin, BaseEstimator):
    """Name the current table for a later Scan or Join. In a pipeline, it returns its input.

    Parameters
    ----------
    name : str
        The name by which later steps refer to the table.

    Examples
    --------
    >>> Alias("flights").fit_transform([[1, 2]])
    [[1, 2]]
    """

    def __init__(self, name: str) -> None:
        self.name = name

    def fit(self, X: Any, y: Any = None) -> Self:
        validate_data(self, X, skip_check_array=True)
        return self

    def transform(self, X: Any) -> Any:
        check_is_fitted(self)
        return validate_data(self, X, reset=False, skip_check_array=True)


def ConcatFeatures(*branches: Any) -> FeatureUnion:
    """Concatenate the outputs of `branches` horizontally into a DataFrame.

    Parameters
    ----------
    *branches : estimator or list of estimators
        Each branch is a step or a list of steps, and receives the same input.

    Returns
    -------
    sklearn.pipeline.FeatureUnion
        A union that outputs a DataFrame and does not prefix the column names.

    Examples
    --------
    >>> import pandas as pd
    >>> from narwhals import col
    >>> union = ConcatFeatures(Map({"double": col("x") * 2}), Map({"next": col("x") + 1}))
    >>> union.fit_transform(pd.DataFrame({"x": [5]})).to_dict("list")
    {'double': [10], 'next': [6]}
    """
    chains = (make_pipeline(*item) if isinstance(item, list | tuple) else item for item in branches)
    union = make_union(*map(clone, chains), verbose_feature_names_out=False)
    return union.set_output(transform="pandas")


def get_named_expressions(step: Any) -> Mapping[str, Expression]:
    """Validate and return the `columns` parameter of a Map or an Aggregate."""
    if not isinstance(step.columns, Mapping) or {*map(type, step.columns)} != {str}:
        raise FoldwiseError(
            f'{type(step).__name__} takes expressions by name, as in {{"total": col("a") + 1}}, '
            f"not columns={step.columns!r}."
        )
    return step.columns


def _to_column(values: pa.ChunkedArray, term: Term) -> Column:
    """Convert nullable integers and booleans to floats, so that all batches have the same dtype."""
    if term.nullable and term.type.kind in ("integer", "boolean"):
        values = values.cast(pa.float64(), safe=False)
    return columns.from_arrow(values)
