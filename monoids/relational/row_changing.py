"""Relational steps that change the set or order of rows. They are valid only in `prepare`."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Literal, NoReturn

from sklearn.base import BaseEstimator, TransformerMixin

from foldwise.backends.errors import FoldwiseError
from foldwise.backends.relational.expressions import Expression

type JoinKeys = str | Sequence[str] | Mapping[str, str]
type JoinType = Literal["inner", "left", "right"]


class RowChangingStep(TransformerMixin, BaseEstimator):
    """A transformer that can be listed in a Pipeline for `prepare`, but raises if it is fitted."""

    # This attribute makes a job call `_validate_params` during planning, before it reads any data.
    _parameter_constraints: ClassVar[dict[str, Any]] = {}

    def _raise_not_trainable(self, *_: Any, **__: Any) -> NoReturn:
        raise FoldwiseError(
            f"{type(self).__name__} changes the rows, so they would not match their targets and "
            "folds. Move it out of the pipeline, into foldwise.relational.prepare(steps, tables), "
            "and train on the result."
        )

    def fit(self, X: Any, y: Any = None) -> NoReturn:
        self._raise_not_trainable()

    _validate_params = transform = get_feature_names_out = _raise_not_trainable


class Scan(RowChangingStep):
    """Continue from a named table.

    Parameters
    ----------
    table : str
        The name of an input of `prepare`, or a name that an Alias has defined.

    Examples
    --------
    >>> Scan("flights")
    Scan(table='flights')
    """

    def __init__(self, table: str) -> None:
        self.table = table


class Filter(RowChangingStep):
    """Select the rows for which a condition is true.

    Parameters
    ----------
    condition : narwhals.Expr or str
        A boolean expression or column name. Rows where it is false or missing are dropped.

    Examples
    --------
    >>> from narwhals import col
    >>> steps = [Scan("flights"), Filter(col("distance") > 500)]
    """

    def __init__(self, condition: Expression) -> None:
        self.condition = condition


class OrderBy(RowChangingStep):
    """Sort the rows. The sort is stable, and missing values come last.

    Parameters
    ----------
    by : str, narwhals.Expr or list of them
        The sort keys.
    descending : bool or list of bool, default=False
        The direction of all keys, or of each key.

    Examples
    --------
    >>> OrderBy(["year", "delay"], descending=[False, True])
    OrderBy(by=['year', 'delay'], descending=[False, True])
    """

    def __init__(
        self, by: Expression | Sequence[Expression], descending: bool | Sequence[bool] = False
    ) -> None:
        self.by = by
        self.descending = descending


class Join(RowChangingStep):
    """Join the current (left) table with another (right) table on equal keys.

    Rows are in the order of the left table, or of the right table in a right join. If a column name
    is in both tables, the right table's name is appended to it, as in `year_planes`.

    Parameters
    ----------
    table : str or list of steps
        The right table: a name, or a list of steps that starts with a Scan.
    on : str, list of str or dict of str to str
        The key columns, or a mapping from left to right keys. A missing key matches no row.
    how : {"inner", "left", "right"}, default="inner"
        The join type.

    Examples
    --------
    >>> Join("planes", on="tailnum", how="left")
    Join(how='left', on='tailnum', table='planes')
    """

    def __init__(self, table: str | Sequence[Any], on: JoinKeys, how: JoinType = "inner") -> None:
        self.table = table
        self.on = on
        self.how = how


class GroupBy(RowChangingStep):
    """Group the rows for the Aggregate step that must follow.

    Groups are sorted by their keys. Rows with a missing key form a separate group, which is last.

    Parameters
    ----------
    by : str or list of str
        The key columns.

    Examples
    --------
    >>> from narwhals import col
    >>> steps = [GroupBy("carrier"), Aggregate({"mean_delay": col("delay").mean()})]
    """

    def __init__(self, by: str | Sequence[str]) -> None:
        self.by = by


class Aggregate(RowChangingStep):
    """Compute one row per group of the preceding GroupBy, or one row for the entire table.

    Parameters
    ----------
    columns : dict of str to narwhals.Expr
        The name and aggregate expression of each output column. They follow the group keys.

    Examples
    --------
    >>> from narwhals import col
    >>> steps = [Scan("flights"), Aggregate({"max_delay": col("delay").max()})]
    """

    def __init__(self, columns: Mapping[str, Expression]) -> None:
        self.columns = columns
