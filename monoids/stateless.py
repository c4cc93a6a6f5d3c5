"""Transformers without an operator that learn nothing from their rows."""

import dis
import inspect
from contextlib import suppress
from typing import Any

from sklearn.base import TransformerMixin, clone
from sklearn.utils import get_tags

from foldwise.backends.columnar.batch import Batch
from foldwise.monoids.common.schema_proxy import SchemaProxy
from foldwise.monoids.fallback import InMemoryOperator
from foldwise.monoids.operator import FitContext, FitResult, StatelessOperator, suppress_warnings
from foldwise.monoids.requests import FitGenerator
from foldwise.storage.hashing.keys import compute_fingerprint

# With these, a function can read its arguments without naming them.
_INTROSPECTION_NAMES = {"_getframe", "currentframe", "eval", "exec", "locals", "vars"}


def is_stateless(estimator: Any) -> bool:
    """Return whether a transformer's tags say that it needs no fit, or `fit` ignores its data."""
    if not hasattr(estimator, "transform") or hasattr(estimator, "predict"):
        return False
    with suppress(AttributeError):  # an estimator without tags
        if not get_tags(estimator).requires_fit:
            return True
    return _has_default_fit_transform(estimator) and _ignores_arguments(type(estimator).fit)


class StatelessTransformerOperator(StatelessOperator):
    """Like a FunctionTransformer, it is applied batch by batch once that is seen to be row-wise."""

    is_rowwise = False
    uses_random_state = True

    def learn(self, context: FitContext) -> FitGenerator[Any]:
        yield from ()
        return _fit_clone(self.estimator, *context.example.native())


class UnknownTransformerOperator(InMemoryOperator):
    """It is fitted in memory, unless its `fit` reads only the names and types of the columns."""

    def can_collect(self, context: FitContext, row_count: int) -> bool:
        return super().can_collect(context, row_count) and not self._reads_layout(context.example)

    def check_memory(self, context: FitContext, row_count: int) -> None:
        if not self._reads_layout(context.example):
            super().check_memory(context, row_count)

    def learn(self, context: FitContext) -> FitGenerator[Any]:
        if self._reads_layout(context.example):
            return FitResult(_fit_clone(self.estimator, *context.example.native()), "exact")
        return (yield from super().learn(context))

    def _reads_layout(self, example: Batch) -> bool:
        """Return whether a fit without access to the values gives the same state as a real one."""
        if hasattr(self.estimator, "predict"):
            return False
        with suppress(Exception), suppress_warnings():  # the proxies raise on a read of values
            X, y = example.native()
            proxies = SchemaProxy(X), y if y is None else SchemaProxy(y)
            clones = [_fit_clone(self.estimator, X, y), _fit_clone(self.estimator, *proxies)]
            if not _has_default_fit_transform(self.estimator):
                clones += [
                    _trace_fit_transform(self.estimator, *data) for data in ((X, y), proxies)
                ]
            return len(set(map(compute_fingerprint, clones))) == 1
        return False


def _fit_clone(estimator: Any, X: Any, y: Any) -> Any:
    with suppress_warnings():
        (fitted := clone(estimator, safe=False)).fit(X, y)
    return fitted


def _trace_fit_transform(estimator: Any, X: Any, y: Any) -> Any:
    """Return a clone after its `fit_transform`, or None unless that returns `transform(X)` as is."""
    fitted, output = clone(estimator, safe=False), object()
    fitted.transform = lambda rows, *_: output if rows is X else None
    result = fitted.fit_transform(X, y)
    del fitted.transform
    return fitted if result is output else None


def _has_default_fit_transform(estimator: Any) -> bool:
    method = getattr(type(estimator), "fit_transform", TransformerMixin.fit_transform)
    return inspect.unwrap(method) is inspect.unwrap(TransformerMixin.fit_transform)


def _ignores_arguments(method: Any) -> bool:
    """Return whether the bytecode of `method` refers to no argument except the instance."""
    if not inspect.isfunction(method) or hasattr(method, "__wrapped__"):
        return False
    code, arguments = method.__code__, list(inspect.signature(method).parameters.values())
    if len(arguments) < 2 or arguments[0].kind is inspect.Parameter.VAR_POSITIONAL:
        return False
    names = _INTROSPECTION_NAMES.union(argument.name for argument in arguments[1:])
    values = (instruction.argval for instruction in dis.get_instructions(code))
    # One instruction may load two variables.
    operands = (item for value in values for item in (value if type(value) is tuple else (value,)))
    return not any(isinstance(operand, str) and operand in names for operand in operands)
