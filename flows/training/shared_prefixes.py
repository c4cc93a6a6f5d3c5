"""Search candidates that differ only in their number of trees or rounds, and so share one fit."""

from collections import defaultdict
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, replace
from numbers import Integral

from sklearn.base import clone

from foldwise.flows.planning.plan import Step
from foldwise.monoids.common.prefixes import PrefixRule, get_prefix_rule
from foldwise.monoids.fallback import InMemoryOperator
from foldwise.monoids.model import FittedStep
from foldwise.monoids.operator import FitContext, FitResult
from foldwise.monoids.requests import FitGenerator
from foldwise.monoids.summaries.counts import ROW_COUNT
from foldwise.storage.hashing.keys import compute_fingerprint


@dataclass(frozen=True)
class Prefix:
    """A step whose model is the first `count` of the `source_count` trees or rounds of `source`."""

    rule: PrefixRule
    count: int
    source: Step
    source_count: int

    def derive_result(
        self, model: FittedStep, context: FitContext
    ) -> FitGenerator[FitResult | None]:
        """Return the step's result from the `model` of `source`, or None if it needs its own fit."""
        operator = model.operator
        if model.fit_result.fidelity == "equivalent" and isinstance(operator, InMemoryOperator):
            # Fewer trees may fit in memory, where scikit-learn draws other random numbers.
            row_count = (yield ROW_COUNT).value
            if operator.can_collect(context, row_count):
                return None
        estimator = self.rule.truncate(model.estimator, self.count)
        return None if estimator is None else replace(model.fit_result, estimator=estimator)


def find_prefixes(steps: Iterable[Step]) -> dict[Step, Prefix]:
    """Return those of the final `steps` that are a prefix of another one."""
    families: defaultdict[Hashable, list[tuple[int, PrefixRule, Step]]] = defaultdict(list)
    for step in dict.fromkeys(steps):
        if step.has_consumers or not (rule := get_prefix_rule(step.operator)):
            continue
        count = getattr(step.operator.estimator, rule.parameter)
        if isinstance(count, Integral) and int(count) > 0:
            template = clone(step.operator.estimator).set_params(**{rule.parameter: 1})
            families[compute_fingerprint(template), step.inputs].append((int(count), rule, step))
    prefixes = {}
    for family in families.values():
        *smaller, (source_count, _, source) = sorted(family, key=lambda member: member[0])
        for count, rule, step in smaller:
            prefixes[step] = Prefix(rule, count, source, source_count)
    return prefixes
