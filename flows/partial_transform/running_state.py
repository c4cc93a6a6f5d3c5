"""The summaries and states of the steps after the batches so far, and the models built from them."""

import copy
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from sklearn.base import is_classifier

from foldwise.backends.columnar.batch import Batch
from foldwise.backends.errors import FoldwiseError
from foldwise.flows.planning.plan import Step
from foldwise.flows.training.goal_factory import GoalFactory
from foldwise.flows.training.reductions import Inputs, train_batch
from foldwise.monoids.common.masking import mask_batch
from foldwise.monoids.common.metadata import has_weights_disabled
from foldwise.monoids.fallback import SequentialOperator
from foldwise.monoids.model import FittedStep
from foldwise.monoids.monoid import combine
from foldwise.monoids.requests import EpochRequest
from foldwise.monoids.summaries.counts import LABEL_COUNTS, ValueCounts


class UnknownClassError(Exception):
    """The first batch does not determine the classes, which `partial_fit` needs in advance."""


@dataclass
class RunningState:
    """Each step's summaries or state, by step label. `labels` counts all rows' classes, if known."""

    labels: ValueCounts | None = None
    first_labels: ValueCounts | None = None
    summaries: dict[tuple[str, str], Any] = field(default_factory=dict)
    states: dict[str, Any] = field(default_factory=dict)
    widths: dict[str, int] = field(default_factory=dict)

    def to_monoid(self, factory: GoalFactory, step: Step, inputs: Inputs) -> None:
        """Combine the summaries of `inputs` into the running summaries of `step`."""
        goal = factory.get_goal(step, None)
        goal.advance()
        for request in goal.requests:
            key = step.label, request.key
            self.summaries[key] = train_batch(request, self.summaries.get(key), inputs)

    def partial_fit(self, step: Step, inputs: Inputs) -> None:
        """Update the state of the sequential `step` with `inputs`."""
        assert isinstance(step.operator, SequentialOperator)
        request = EpochRequest(None, partial(self._update_state, step.operator))
        self.states[step.label] = train_batch(request, self.states.get(step.label), inputs)

    def lower_step(self, factory: GoalFactory, step: Step) -> FittedStep:
        """Return `step` fitted on the batches so far, and make that the result of its goal."""
        goal, operator = factory.get_goal(step, None), step.operator
        if not goal.is_done and isinstance(operator, SequentialOperator):
            estimator = copy.deepcopy(operator.build_estimator(self.states[step.label]))
            example = factory.get_example(step.inputs[0], None)
            goal.finish(FittedStep.from_result(operator, estimator, [example]))
        while not goal.is_done:
            keys = [(step.label, request.key) for request in goal.requests]
            if not all(key in self.summaries for key in keys):
                raise FoldwiseError(
                    "it needs another pass over all rows; use the full-transform regime."
                )
            goal.advance([self.summaries[key] for key in keys])
        model: FittedStep = goal.result
        width = model.example.X.shape[1] if step.has_consumers else 0
        if (first_width := self.widths.setdefault(step.label, width)) != width:
            raise FoldwiseError(
                f"its output changed width between batches, from {first_width} to {width} columns; "
                "use the full-transform regime."
            )
        return model

    def _update_state(self, operator: SequentialOperator, state: Any, batch: Batch) -> Any:
        if batch.weights is not None and has_weights_disabled(operator.estimator):
            batch = mask_batch(batch, ("weights",))
        classes = self._get_classes(operator.estimator, batch)
        state = operator.create_state(*classes) if state is None else state
        return operator.update_state(state, batch)

    def _get_classes(self, estimator: Any, batch: Batch) -> tuple[Any, Any]:
        """Return the classes and their counts, or raise `UnknownClassError`.

        Without `labels`, the first batch is assumed to have all classes, which saves a pass.
        """
        if not is_classifier(estimator):
            return None, None
        if self.labels is not None:
            return self.labels.to_sorted()
        current = LABEL_COUNTS.to_monoid(batch)
        first = self.first_labels = current if self.first_labels is None else self.first_labels
        is_balanced = getattr(estimator, "class_weight", None) == "balanced"
        if is_balanced or not 1 < len(first.values) == len(combine(first, current).values):
            raise UnknownClassError
        return first.to_sorted()
