"""Fitted steps outside their trainer: those before a nested fit, and those of a fitted part."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from foldwise.backends.columnar.batch import Batch, LazyBatch, materialize
from foldwise.backends.columnar.features import Features
from foldwise.flows.planning.plan import PlannedEstimator, Step
from foldwise.flows.training.model_registry import ModelRegistry
from foldwise.monoids.model import FittedStep
from foldwise.monoids.nested import FittedPart
from foldwise.monoids.operator import FitContext, FitResult, Kernel, StatelessOperator
from foldwise.monoids.requests import FitGenerator


class ReusedOperator(StatelessOperator):
    """A step whose `model` an enclosing trainer has fitted."""

    def __init__(self, model: FittedStep) -> None:
        super().__init__(None)
        self._model, self.algebra = model.copy(), model.operator.algebra

    def get_model(self, raw_example: Batch) -> FittedStep:
        """Return the model, whose examples get the target and weights of `raw_example`."""
        rows = raw_example.take(np.arange(len(self._model.examples[0])) % len(raw_example))
        examples = [replace(item, y=rows.y, weights=rows.weights) for item in self._model.examples]
        return replace(self._model.copy(), examples=examples)


class KernelOperator(StatelessOperator):
    """A step that applies the row-wise `kernel`, or `training_kernel` to training rows."""

    def __init__(self, kernel: Kernel, training_kernel: Kernel | None = None) -> None:
        super().__init__(kernel)
        self._training_kernel = training_kernel

    def learn(self, context: FitContext) -> FitGenerator[Any]:
        yield from ()
        return FitResult(self.estimator, "exact", self._training_kernel)

    def apply_estimator(self, fitted: Kernel, method: str, *inputs: Batch) -> Features:
        return fitted(*inputs)


class PartOperator(StatelessOperator):
    """A fitted pipeline as one step, whose cache key is `key`."""

    def __init__(self, part: FittedPart, key: str) -> None:
        super().__init__(part)
        self._key = key

    def learn(self, context: FitContext) -> FitGenerator[Any]:
        yield from ()
        return self.estimator

    def apply_estimator(self, fitted: FittedPart, method: str, *inputs: Batch) -> Features:
        return fitted.apply(method, *inputs)

    def get_fingerprint_state(self, fitted: Any) -> Any:
        return self._key


def create_kernel_step(parent: Step, kernel: Kernel, training_kernel: Kernel | None = None) -> Step:
    operator = KernelOperator(kernel, training_kernel)
    return Step("", "Kernel", operator, (parent,), is_replayed=training_kernel is not None)


def freeze_steps(output: Step, models: ModelRegistry, holdout: int | None) -> Step:
    """Return a step with the output of `output` on the training rows of `holdout`, needing no fit."""
    frozen: dict[Step, Step] = {}
    for step in output.upstream:
        frozen[step] = step
        if step.depends_on_training:
            model = models.get_model(step, holdout)
            inputs = tuple(frozen[parent] for parent in step.inputs)
            is_replayed = model.fit_result.training_kernel is not None
            operator = ReusedOperator(model)
            frozen[step] = Step(step.name, step.label, operator, inputs, is_replayed=is_replayed)
    return frozen[output]


@dataclass(frozen=True)
class PlannedPart(FittedPart):
    """Each of `steps` has the indices of its inputs, where 0 is the part's and 1 the first step."""

    estimator: Any
    steps: list[tuple[FittedStep, list[int]]]

    @classmethod
    def from_models(
        cls, planned: PlannedEstimator, models: ModelRegistry, holdout: int | None
    ) -> PlannedPart:
        """Return the part `planned`, as `models` has it for `holdout`."""
        root = planned.root
        steps = [step for step in planned.output.upstream if step not in root.upstream]
        indices = {step: index for index, step in enumerate([root, *steps])}
        entries = [
            (models.get_model(step, holdout), [indices[parent] for parent in step.inputs])
            for step in steps
        ]
        return cls(
            planned.assemble(lambda step: models.get_model(step, holdout).estimator), entries
        )

    def __reduce__(self) -> tuple[Any, ...]:
        steps = [(model.copy(), indices) for model, indices in self.steps]
        return PlannedPart, (self.estimator, steps)

    def apply(self, method: str, batch: Batch) -> Features:
        outputs: list[Batch | LazyBatch] = [batch]
        for model, indices in self.steps:
            name = method if len(outputs) == len(self.steps) else "transform"
            outputs.append(model.apply([outputs[index] for index in indices], name, verify=True))
        return materialize(outputs[-1]).X
