"""The columns of a data set and their types."""

import difflib
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass, field

from foldwise.backends.errors import DataError


@dataclass(frozen=True)
class Schema:
    """The pandas dtype of each column, and notes on columns that needed conversion.

    `index_names` are the columns of a stored pandas index. They are in `dtypes`, so that `keep`,
    `groups` and saved models can refer to them, but not in `names`. `invalid_names` are the columns
    whose note is an error, which reading them raises unless further rows resolve it.
    """

    dtypes: Mapping[Hashable, str]
    notes: Mapping[Hashable, str] = field(default_factory=dict)
    index_names: tuple[Hashable, ...] = ()
    invalid_names: tuple[Hashable, ...] = ()

    @property
    def names(self) -> tuple[Hashable, ...]:
        return tuple(name for name in self.dtypes if name not in self.index_names)

    def require_columns(self, names: Iterable[Hashable], role: str) -> None:
        """Raise `DataError`, with the closest column name, if one of `names` is not a column."""
        for name in names:
            if name not in self.dtypes:
                by_key = {str(column).casefold(): column for column in self.dtypes}
                matches = difflib.get_close_matches(str(name).casefold(), by_key, 1)
                choices = ", ".join(map(repr, self.names[:12])) + ", ..." * (len(by_key) > 12)
                hint = f"choose one of {choices}."
                hint = f"did you mean {by_key[matches[0]]!r}?" if matches else hint
                raise DataError(f"The data has no {role} {name!r}; {hint}")
