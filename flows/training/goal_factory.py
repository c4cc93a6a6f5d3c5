"""Creation of the goal that trains one step for one holdout."""

from collections.abc import Callable, Hashable, Iterable
from dataclasses import replace
from functools import partial
from itertools import chain, filterfalse, product
from typing import Any

import numpy as np
from sklearn.base import is_classifier

from foldwise.backends.columnar import features
from foldwise.backends.columnar.batch import Batch, LazyBatch, materialize
from foldwise.backends.columnar.features import Features
from foldwise.backends.columnar.table import Table
from foldwise.backends.errors import BudgetError, MemoryLimitError
from foldwise.flows.data.dataset import SAMPLE_ROWS
from foldwise.flows.folds.row_order import fit_in_splitter_order
from foldwise.flows.planning.plan import INP, PlannedEstimator, Step
from foldwise.flows.planning.tasks import Task
from foldwise.flows.training.goals import Goal
from foldwise.flows.training.job import JobContext
from foldwise.flows.training.metadata_checks import get_masked_fields
from foldwise.flows.training.model_registry import ModelRegistry
from foldwise.flows.training.reused_steps import ReusedOperator
from foldwise.flows.training.shared_prefixes import Prefix, find_prefixes
from foldwise.flows.training.validation_set import ValidationBatches, ValidationSet
from foldwise.monoids.common import composition
from foldwise.monoids.common.algebra import Basis, BasisGram, SummaryDeriver, derive_from_basis
from foldwise.monoids.common.masking import mask_batch, mask_requests
from foldwise.monoids.model import FittedStep
from foldwise.monoids.operator import FitContext, Operator
from foldwise.monoids.requests import FitGenerator


class GoalFactory:
    """Creates the training goal of each `(step, holdout)`.

    It passes the step an example batch, a memory limit and, if applicable, the Gram basis.
    """

    def __init__(
        self, job: JobContext, models: ModelRegistry, validation: ValidationSet | None = None
    ) -> None:
        self._job, self._models, self._dataset = job, models, models.dataset
        self._raw_examples: dict[int | None, Batch] = {}
        self._derivers: dict[Hashable, SummaryDeriver] = {}
        self.bases: dict[Step, Basis] = {}
        self.validation = validation
        #: The steps that are cut from a larger model in cross-validation; see `share_prefixes`.
        self.prefixes: dict[Step, Prefix] = {}
        self._derived: set[tuple[Step, int | None]] = set()

    def share_prefixes(self, steps: Iterable[Step]) -> None:
        """Train only the largest of the final `steps` that differ in their number of trees."""
        self.prefixes = find_prefixes(steps)

    def get_fit_seconds(self, step: Step, holdout: int | None) -> float:
        """Return the time of a step's fit, with its share of a larger model that it was cut from."""
        seconds = self._job.stats.timer.seconds
        if (step, holdout) not in self._derived:
            return seconds[step, holdout]
        prefix = self.prefixes[step]
        shared_seconds = seconds[prefix.source, holdout] * prefix.count / prefix.source_count
        return seconds[step, holdout] + shared_seconds

    def get_goal(self, step: Step, holdout: int | None) -> Goal:
        """Return the goal of `step`, creating it and those of its ancestors on first use."""
        goals, holdout = self._models.goals, holdout if step.depends_on_training else None
        if (step, holdout) not in goals:
            is_out_of_fold = holdout is not None and self._models.regime == "out-of-fold"
            holdouts = self._dataset.folds.holdouts if is_out_of_fold else [holdout]
            parents = (parent for parent in step.inputs if parent is not INP)
            dependencies = [self.get_goal(*key) for key in product(parents, holdouts)]
            task = Task("combine", step, holdout=holdout, training=True)
            source = None
            if holdout is not None and step in self.prefixes:
                dependencies.append(source := self.get_goal(self.prefixes[step].source, holdout))
            fit = partial(self._fit_step, step, holdout)
            goals[step, holdout] = Goal(task, fit, dependencies, optional_dependency=source)
        return goals[step, holdout]

    def create_reader_goal(
        self,
        step: Step,
        holdout: int | None,
        fold: int | None,
        create_generator: Callable[[], FitGenerator[Any]],
    ) -> Goal:
        """Return a goal that reads the input of `step` on `fold`, or else on the training rows."""
        parents = [self.get_goal(parent, holdout) for parent in step.inputs if parent is not INP]
        is_ordered = self._job.is_single_batch or any(item.is_replayed for item in step.upstream)
        return Goal(
            Task("combine", step, None, fold, holdout), create_generator, parents, is_ordered
        )

    def assemble_estimator(self, pipeline: PlannedEstimator, holdout: int | None) -> Any:
        """Return the user's estimator, built from the steps that were fitted for `holdout`."""
        return pipeline.assemble(lambda step: self._models.get_model(step, holdout).estimator)

    def get_fit_context(self, step: Step, holdout: int | None) -> FitContext:
        example, budget = self.get_example(step.inputs[0], holdout), self._job.budget
        limit, extra_memory = budget.step_limit, budget.usable - budget.step_limit
        count = 1 if holdout is None else len(self._dataset.folds.holdouts)
        collect, has_consumers = self._job.options.collect, step.has_consumers
        context = FitContext(
            example, limit, collect, has_consumers, extra_memory, model_count=count
        )
        if self.validation and step.operator.uses_validation:
            return replace(context, validation=self.validation.config)
        return context

    def get_validation_batches(self, step: Step, holdout: int | None) -> Iterable[Batch]:
        """Return the input of `step` for separate validation data, if the job has any."""
        if not (self.validation and self.validation.dataset):
            return ()
        transform = partial(self.apply_steps, step.inputs[0], holdout)
        masked_fields = get_masked_fields(step, self._dataset.roles)
        return ValidationBatches(self.validation.dataset, transform, masked_fields)

    def get_example(self, step: Step, holdout: int | None) -> Batch:
        """Return a few rows of the output of `step`."""
        if step is not INP:
            return self._models.get_model(step, holdout).example
        if holdout not in self._raw_examples:
            self._raw_examples[holdout] = self._sample_training_rows(holdout)
        return self._raw_examples[holdout]

    def apply_steps(
        self,
        output: Step,
        holdout: int | None,
        batch: Batch,
        method: str = "transform",
        is_training: bool = False,
    ) -> Batch | LazyBatch:
        """Apply the fitted steps up to `output` to the raw `batch`, outside the task graph."""
        outputs: dict[Step, Batch | LazyBatch] = {INP: batch}
        for step in output.upstream[1:] if method != "source" else ():
            model = self._models.get_model(step, holdout)
            inputs = [outputs[parent] for parent in step.inputs]
            outputs[step] = model.apply(
                inputs, method if step is output else "transform", is_training
            )
        return outputs.get(output, batch)

    def find_basis(self, output: Step) -> None:
        """Assign a Gram basis to the steps up to `output`, if that saves work.

        The column selectors must have been fitted.
        """
        batch, regime, operator = self.get_example(INP, None), self._models.regime, output.operator
        if batch.weights is not None or regime == "out-of-fold":
            return
        has_classes = is_classifier(operator.estimator) if operator.algebra == "gram" else None
        is_multilabel = has_classes and batch.y and batch.y.shape[1] > 1
        if has_classes is None or is_multilabel or not _is_linear(output.upstream[1:-1]):
            # Without folds, a Gram matrix costs more than the passes that it saves.
            if regime != "in-fold":
                return
            prefixes = (step for step in output.upstream if _is_linear(step.upstream[1:]))
            has_classes, output = None, max(prefixes, key=lambda step: step.depth)
        steps = output.upstream
        if all(Task("combine", step).is_source for step in steps if step.operator.requires_fit):
            return
        transformers = steps[1:] if has_classes is None else steps[1:-1]
        encoders = [step for step in transformers if step.operator.algebra == "categorical"]
        encoded = set(self.get_raw_columns(chain(*(encoder.upstream for encoder in encoders))))
        example = features.to_table(batch.X)
        names = self.get_raw_columns(steps)
        unencoded = filterfalse(encoded.__contains__, names)
        numeric = tuple(name for name in unencoded if isinstance(example[name], np.ndarray))
        basis = Basis(numeric, tuple(filterfalse(set(numeric).__contains__, names)), has_classes)
        if basis.can_summarize(self._dataset.source.head()):
            for step in steps:
                self.bases.setdefault(step, basis)

    def get_raw_columns(self, steps: Iterable[Step]) -> list[Any]:
        """Return the features that `steps` read from the dataset, in the dataset's order."""
        names: set[Any] = set()
        for step in steps:
            if INP in step.inputs and isinstance(step.operator, composition.ColumnSelector):
                names.update(self._models.get_model(step, None).estimator.names)
            elif INP in step.inputs:
                names.update(self._dataset.features)
        return [name for name in self._dataset.features if name in names]

    def _fit_step(self, step: Step, holdout: int | None) -> FitGenerator[FittedStep]:
        if isinstance(step.operator, ReusedOperator):
            return step.operator.get_model(self.get_example(INP, None))
        models, is_single_batch = self._models, self._job.is_single_batch
        operator, goal = self._resolve_operator(step, holdout), models.get_goal(step, holdout)
        results = (models.get_model(parent, holdout).fit_result for parent in step.upstream[1:-1])
        goal.ordered = is_single_batch or any(result.training_kernel for result in results)
        names = models.get_input_names(goal.task)
        context = replace(self.get_fit_context(step, holdout), column_names=names)
        result = None
        if (source := goal.optional_dependency) and source.result:
            result = yield from self.prefixes[step].derive_result(source.result, context)
        if result:
            self._derived.add((step, holdout))
        else:
            result = yield from self._fit_within_budget(operator, context, step, holdout)
        examples = [self.get_example(parent, holdout) for parent in step.inputs]
        model = FittedStep.from_result(operator, result, examples, is_single_batch)
        is_stateless, is_unverified = not operator.requires_fit, model.is_unverified("transform")
        is_applied = step.has_consumers or (is_single_batch and is_stateless)
        if is_applied and (is_unverified or is_stateless) and hasattr(model.estimator, "transform"):
            needs_all_rows = is_single_batch and is_unverified
            model.infer_layout(self._read_all_inputs(step, holdout) if needs_all_rows else None)
        return model

    def _fit_within_budget(
        self, operator: Operator, context: FitContext, step: Step, holdout: int | None
    ) -> FitGenerator[Any]:
        try:
            return (yield from self._start_fit(operator, context, step, holdout))
        except MemoryLimitError as error:  # the operator may be able to train batch by batch
            context = replace(context, allow_collect=False)
            try:
                return (yield from self._start_fit(operator, context, step, holdout))
            except BudgetError:
                raise error from None

    def _read_all_inputs(self, step: Step, holdout: int | None) -> Batch:
        """Return the input of `step` for all training rows of a single-batch job."""
        dataset, folds = self._dataset, self._dataset.folds
        batch = dataset.scan_batch(0, dataset.required_features)
        if holdout is not None:
            batch = folds.split(batch, folds.get_merged_training_fold(holdout))
        return materialize(self.apply_steps(step.inputs[0], holdout, batch))

    def _start_fit(
        self, operator: Operator, context: FitContext, step: Step, holdout: int | None
    ) -> FitGenerator[Any]:
        masked_fields = get_masked_fields(step, self._dataset.roles)
        context = replace(context, example=mask_batch(context.example, masked_fields))
        generator = operator.learn(context)
        if self._dataset.folds.is_shuffled(holdout):
            generator = fit_in_splitter_order(generator, operator, context)
        if step in self.bases:
            get_deriver = partial(self._get_deriver, step, holdout)
            generator = derive_from_basis(generator, self.bases[step], get_deriver)
        return mask_requests(generator, masked_fields)

    def _resolve_operator(self, step: Step, holdout: int | None) -> Operator:
        """Return the operator of `step`, specialized to the fitted steps before it."""
        if self._is_unused(step.branch_input or step.inputs[0], holdout):
            return composition.EmptyBranchOperator(step.operator.estimator)
        if step.branch_input is None:
            return step.operator
        branches = []
        for name, branch in step.branches:
            output, template = branch.output, self.get_example(branch.output, holdout).X
            model = None if output is INP else self._models.get_model(output, holdout)
            estimator = self.assemble_estimator(branch, holdout)
            is_unfitted = isinstance(estimator, str) or self._is_unused(output, holdout)
            nnz_bounds = model.operator.get_nnz_bounds(model.estimator) if model else None
            fitted = None if is_unfitted else estimator
            branches.append(composition.Branch(name, fitted, template, nnz_bounds))
        composite, example = step.operator.estimator, self.get_example(step.branch_input, holdout)
        return composition.ConcatenateOperator(composite, branches, example, step.frozen)

    def _is_unused(self, step: Step, holdout: int | None) -> bool:
        """Return whether `step` is in a branch that selects no columns."""
        if step is INP:
            return False
        model = self._models.get_model(step, holdout)
        if isinstance(model.estimator, composition.ColumnSelection) and not model.estimator.names:
            return True
        return isinstance(model.operator, composition.EmptyBranchOperator)

    def _sample_training_rows(self, holdout: int | None) -> Batch:
        """Return raw training rows of `holdout`, which its fitted steps are certain to accept."""
        dataset, folds = self._dataset, self._dataset.folds
        fold = None if holdout is None else folds.get_merged_training_fold(holdout)
        indices = (index for index in dataset.manifest if not dataset.is_empty(index, fold))
        has_head = (fold is None or folds.is_batch_local) and not dataset.view.selections
        head = [dataset.select_fold(dataset.get_head(), fold)] if has_head else []
        for batch in chain(head, (dataset.get_example(index, fold) for index in indices)):
            if len(batch):
                # All holdouts get the same row count, because a step may combine their examples.
                row_count = len(batch if holdout is None else self.get_example(INP, None))
                batch = batch.take(np.arange(min(row_count, SAMPLE_ROWS)) % len(batch))
                return replace(batch, X=features.to_table(batch.X).compact(), fold=None)
        raise dataset.create_empty_error()

    def _get_deriver(
        self, step: Step, holdout: int | None, summary: BasisGram
    ) -> SummaryDeriver | None:
        if summary.gram is None or len(step.inputs) > 1:
            return None
        key = parent, _, basis = step.inputs[0], holdout, self.bases[step]
        if key not in self._derivers:
            transform = partial(self._transform_probe, parent, holdout)
            self._derivers[key] = SummaryDeriver(basis, summary.min_max, summary.gram, transform)
        return self._derivers[key]

    def _transform_probe(self, step: Step, holdout: int | None, probe: Table) -> Features:
        template = features.to_table(self.get_example(INP, holdout).X)
        names = [name for name in template.names if name in probe.names]
        probe = replace(probe.select(names), form=template.form, dtype=template.dtype)
        batch = Batch(probe, np.arange(probe.row_count))
        return materialize(self.apply_steps(step, holdout, batch)).X


def _is_linear(steps: Iterable[Step]) -> bool:
    return all(step.operator.algebra in ("affine", "categorical") for step in steps)
