"""A step's exception keeps its type and names the step exactly once."""

import pytest

from foldwise.backends.errors import BudgetError, FoldwiseError
from foldwise.flows.planning.plan import Step
from foldwise.flows.training.step_errors import attribute_errors, handle_step_errors
from foldwise.monoids.operator import Operator

INNER = Step("scale", "Scaler", Operator(None))
OUTER = Step("model", "Ridge", Operator(None))


def raise_in_nested_steps(error, strict=True):
    failures = []
    with (
        handle_step_errors(strict, failures.append),
        attribute_errors(OUTER, lambda error: error),
        attribute_errors(INNER, lambda error: error),
    ):
        raise error
    return failures


def test_library_error_keeps_type_and_context():
    error = KeyError("x")
    error.__context__ = context = OverflowError()
    with pytest.raises(KeyError) as raised:
        raise_in_nested_steps(error)
    assert raised.value is error
    assert error.__context__ is context
    assert error.__notes__ == ["Raised by step 'scale' (Scaler)."]


def test_repeated_error_names_step_once():
    library_error, foldwise_error = KeyError("x"), FoldwiseError("invalid")
    for error in [library_error, foldwise_error] * 2:
        assert raise_in_nested_steps(error, strict=False) == [error]
    assert len(library_error.__notes__) == 1
    assert str(foldwise_error) == "Step 'scale' (Scaler): invalid"


@pytest.mark.parametrize("error_type", [BudgetError, MemoryError, OSError])
def test_resource_error_propagates_when_not_strict(error_type):
    with pytest.raises(error_type):
        raise_in_nested_steps(error_type("exhausted"), strict=False)
