"""The private API of XGBoost."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import xgboost

from foldwise.monoids.compat import check_attributes, override_methods

check_attributes({"xgboost:DataIter": "_exception", "xgboost:XGBModel": "_Booster _create_dmatrix"})


def override_matrix(model: Any, make_matrix: Callable[..., Any]) -> AbstractContextManager[None]:
    """Return a context in which `model.fit` trains on the result of `make_matrix`."""
    return override_methods(model, {"_create_dmatrix": make_matrix})


def set_booster(model: Any, booster: Any) -> None:
    model._Booster = booster


def set_iterator_error(iterator: xgboost.DataIter, error: Any) -> None:
    """Make XGBoost raise `error` after its C code returns. It catches only `Exception` itself."""
    iterator._exception = error
