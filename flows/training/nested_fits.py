"""Nested fits: a meta-estimator's parts get trainers of their own, on a view of the dataset."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from foldwise.backends.columnar.batch import Batch
from foldwise.flows.data.dataset import Dataset
from foldwise.flows.data.fold_factory import learn_folds, resolve_splitter
from foldwise.flows.folds.out_of_fold import OutOfFoldKernel, learn_test_holdouts
from foldwise.flows.folds.row_order import ReorderedRows
from foldwise.flows.planning.plan import INP, Plan, PlannedEstimator, Step
from foldwise.flows.planning.tasks import Task
from foldwise.flows.training.dry_run import check_memory_early
from foldwise.flows.training.goals import Goal
from foldwise.flows.training.reused_steps import PlannedPart, create_kernel_step, freeze_steps
from foldwise.flows.training.trainer import Trainer
from foldwise.flows.training.trials import CrossValidationConfig, evaluate_candidates
from foldwise.flows.training.validation_set import ValidationSet
from foldwise.monoids.nested import FittedPart, InputFolds, StepInput
from foldwise.monoids.operator import Fidelity, Kernel, Operator
from foldwise.monoids.requests import FitGenerator
from foldwise.storage.hashing.keys import compute_code_fingerprint


def create_step_input(trainer: Trainer, task: Task) -> StepInput:
    """Return the input of the step that `task` trains. The steps before it must be fitted."""
    dataset, holdout = trainer.dataset, task.holdout
    view, folds = dataset.view, dataset.folds
    if holdout is not None:
        view = view.with_selection(folds, folds.get_merged_training_fold(holdout))
    return _NestedInput(
        trainer,
        dataset.with_view(view, ReorderedRows(folds, holdout)),
        trainer.goal_factory.validation,
        freeze_steps(task.step.inputs[0], trainer.models, holdout),
        task.step.label,
    )


@dataclass(frozen=True)
class _NestedInput(StepInput):
    """The output of `step` on `dataset`: on `fold`, or else on the training rows of `holdout`."""

    outer: Trainer
    dataset: Dataset
    validation: ValidationSet | None
    step: Step
    #: The name of the meta-estimator, for the tasks of its own requests.
    label: str
    fold: int | None = None
    holdout: int | None = None
    _fidelities: set[Fidelity] = field(default_factory=set)

    @property
    def example(self) -> Batch:
        trainer = self.create_trainer()
        if self.step is not INP:
            trainer.run_goals([trainer.goal_factory.get_goal(self.step, None)])
        return trainer.goal_factory.get_example(self.step, None)

    @property
    def fidelities(self) -> set[Fidelity]:
        return self._fidelities

    def fit(self, *estimators: Any) -> list[FittedPart]:
        return self.fit_holdouts(estimators, [None])[0]

    def run_together[T](self, pairs: Iterable[tuple[Any, FitGenerator[T]]]) -> list[T]:
        pairs = list(pairs)
        trainer: Trainer = pairs[0][0].create_trainer()
        goals = [rows.create_goal(trainer, generator) for rows, generator in pairs]
        trainer.run_goals(goals, is_final=False)
        return [goal.result for goal in goals]

    def map_metadata(self, function: Callable[[Batch], Batch]) -> StepInput:
        key = self.outer.models.get_code_key(compute_code_fingerprint(function))

        def map_dataset(dataset: Dataset) -> Dataset:
            return dataset.with_view(dataset.view.with_map(function, key), dataset.folds)

        if (validation := self.validation) and validation.dataset:
            validation = replace(validation, dataset=map_dataset(validation.dataset))
        return replace(self, dataset=map_dataset(self.dataset), validation=validation)

    def transform(self, kernel: Kernel, training_kernel: Kernel | None = None) -> StepInput:
        return replace(self, step=create_kernel_step(self.step, kernel, training_kernel))

    def append_model(self, model: Any) -> StepInput:
        return replace(self, step=self.create_plan().add_estimator(model, True, self.step).output)

    def split(self, cv: Any, is_classifier: bool) -> InputFolds:
        job, dataset = self.outer.job, self.dataset
        splitter = resolve_splitter(cv, dataset, is_classifier, job.plan.seed)
        generator = learn_folds(splitter, dataset, job.budget.step_limit, job.scratch)
        folds = self.create_trainer().run_generator("Folds", generator)
        return _NestedFolds(replace(self, dataset=dataset.with_folds(folds)))

    def create_goal(self, trainer: Trainer, generator: FitGenerator[Any]) -> Goal:
        step = Step("", self.label, Operator(None), (self.step,))
        return trainer.goal_factory.create_reader_goal(
            step, self.holdout, self.fold, lambda: generator
        )

    def create_plan(self) -> Plan:
        return Plan(self.outer.job.plan.head, self.outer.job.plan.seed)

    def create_trainer(self, plans: Iterable[PlannedEstimator] = ()) -> Trainer:
        regime = "in-fold" if self.dataset.folds.holdouts else "full-transform"
        trainer = Trainer(self.outer.job, self.dataset, regime, self.validation)
        trainer.prepare_pipelines(plans)
        return trainer

    def fit_holdouts(
        self, estimators: Sequence[Any], holdouts: Sequence[int | None]
    ) -> list[list[FittedPart]]:
        plans = list(map(partial(self.create_plan().add_estimator, parent=self.step), estimators))
        trainer = self.create_trainer(plans)
        self.check_memory(trainer, plans)
        goals = (trainer.get_goals(planned, holdout) for planned in plans for holdout in holdouts)
        trainer.run_goals([goal for group in goals for goal in group], is_final=False)
        self.record_fidelities(trainer)
        create_part = partial(PlannedPart.from_models, models=trainer.models)
        return [[create_part(item, holdout=holdout) for item in plans] for holdout in holdouts]

    def check_memory(self, trainer: Trainer, plans: Sequence[PlannedEstimator]) -> None:
        """Refuse a part early. Only in a fit on all rows is their number known in advance."""
        if not (self.dataset.view.selections or self.dataset.folds.holdouts):
            check_memory_early(trainer, plans)

    def record_fidelities(self, trainer: Trainer) -> None:
        for (step, _), goal in trainer.models.goals.items():
            if goal.result and step.operator.requires_fit:
                self._fidelities.add(goal.result.fit_result.fidelity)


class _NestedFolds(InputFolds):
    all_rows: _NestedInput

    def __init__(self, rows: _NestedInput) -> None:
        self.all_rows, self._folds = rows, rows.dataset.folds
        self.training = [replace(rows, holdout=index) for index in self._folds.holdouts]
        self.test = [replace(rows, fold=index, holdout=index) for index in self._folds.holdouts]

    def fit(self, *estimators: Any) -> list[list[FittedPart]]:
        return self.all_rows.fit_holdouts(estimators, self._folds.holdouts)

    def cross_validate(self, estimators: Sequence[Any], **options: Any) -> list[dict[str, Any]]:
        rows, config = self.all_rows, CrossValidationConfig(**options)
        plan = rows.create_plan()
        add = plan.add_estimator if config.strict else plan.add_or_defer
        plans = [add(estimator, parent=rows.step) for estimator in estimators]
        results = evaluate_candidates(trainer := rows.create_trainer(plans), plans, config, False)
        rows.record_fidelities(trainer)
        return results

    def combine_kernels(self, kernels: Sequence[Kernel]) -> Kernel:
        generator = learn_test_holdouts(self._folds)
        return OutOfFoldKernel(
            self.all_rows.create_trainer().run_generator("Folds", generator), kernels
        )
