"""The registry that maps estimator classes to operators."""

import importlib.util
import pkgutil
from collections import defaultdict
from collections.abc import Callable
from functools import cache
from typing import Any

from foldwise.monoids import operators
from foldwise.monoids.compat import check_attributes
from foldwise.monoids.compat.sklearn import PRIVATE_ATTRIBUTES
from foldwise.monoids.fallback import InMemoryOperator
from foldwise.monoids.incremental import PartialFitOperator
from foldwise.monoids.operator import Operator
from foldwise.monoids.stateless import (
    StatelessTransformerOperator,
    UnknownTransformerOperator,
    is_stateless,
)

_REGISTERED: defaultdict[type, list[type[Operator]]] = defaultdict(list)


def register[T: type[Operator]](*estimators: type) -> Callable[[T], T]:
    """Return a class decorator that registers an operator for estimator classes.

    The most recently registered operator that accepts an estimator is used, so a user's operator
    takes precedence over a built-in one.

    Parameters
    ----------
    *estimators : type
        The estimator classes. Their subclasses are not included.

    Returns
    -------
    callable
        A decorator that registers an `Operator` subclass and returns it unchanged.

    Examples
    --------
    >>> import foldwise as fw
    >>> from sklearn.base import BaseEstimator
    >>> class RowCounter(BaseEstimator): ...
    >>> @fw.register(RowCounter)
    ... class RowCounterOperator(fw.Operator): ...
    """

    def decorate(operator: T) -> T:
        for estimator in estimators:
            if not operator.__module__.startswith(operators.__name__):
                _load_family(_get_family(estimator))  # the user's must come last
            _REGISTERED[estimator].append(operator)
        return operator

    return decorate


def create_operator(estimator: Any) -> Operator:
    """Return the registered operator for `estimator`, or a fallback if none accepts it."""
    _load_family(_get_family(type(estimator)))
    for operator in reversed(_REGISTERED.get(type(estimator), ())):
        if operator.accepts(estimator):
            return operator(estimator)
    return create_fallback_operator(estimator)


def create_fallback_operator(estimator: Any) -> Operator:
    """Return the operator that needs only the estimator's own methods."""
    if is_stateless(estimator):
        return StatelessTransformerOperator(estimator)
    if hasattr(estimator, "transform") and not PartialFitOperator.accepts(estimator):
        return UnknownTransformerOperator(estimator)
    fallback = PartialFitOperator if PartialFitOperator.accepts(estimator) else InMemoryOperator
    return fallback(estimator)


def list_operators() -> dict[type, list[type[Operator]]]:
    """Return the operators of every estimator class in the installed libraries."""
    for module in pkgutil.iter_modules(operators.__path__):
        if module.name not in operators.OPTIONAL_LIBRARIES or importlib.util.find_spec(module.name):
            _load_family(module.name)
    return dict(_REGISTERED)


def _get_family(estimator: type) -> str:
    """Return the module of `operators` for `estimator`: a scikit-learn subpackage or a library."""
    package, _, rest = estimator.__module__.partition(".")
    if package == "foldwise":
        return "builtin"
    return rest.partition(".")[0] if package == "sklearn" else package


@cache
def _load_family(family: str) -> None:
    check_attributes(PRIVATE_ATTRIBUTES)
    if importlib.util.find_spec(package := f"{operators.__name__}.{family}"):
        search_path = getattr(importlib.import_module(package), "__path__", ())
        for module in pkgutil.iter_modules(search_path):
            importlib.import_module(f"{package}.{module.name}")
