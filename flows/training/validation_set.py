"""The option `validation` of a job: its checks, and the batches of separate validation data."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any

from foldwise.backends.columnar.batch import Batch, LazyBatch
from foldwise.backends.errors import DataError, FoldwiseError
from foldwise.flows.data.dataset import Dataset
from foldwise.flows.data.manifest import Manifest
from foldwise.flows.planning.plan import PlannedEstimator, Step
from foldwise.flows.training.job import JobContext
from foldwise.monoids.common.masking import BatchField, mask_batch
from foldwise.monoids.validation import Validation
from foldwise.storage.hashing.keys import combine_keys
from foldwise.storage.sources import read
from foldwise.storage.sources.source import Source

#: A fraction of the training rows, separate data, or neither.
type ValidationOption = float | Source | None


@dataclass(frozen=True)
class ValidationSet:
    """The `config` that operators receive, and the `dataset` of separate validation data."""

    config: Validation
    dataset: Dataset | None = None


@dataclass(frozen=True)
class ValidationBatches:
    """The batches of `dataset` after `transform`, which are computed anew on each iteration."""

    dataset: Dataset
    transform: Callable[[Batch], Batch | LazyBatch]
    masked_fields: tuple[BatchField, ...]

    def __iter__(self) -> Iterator[Batch]:
        try:
            for index in self.dataset.manifest:
                if len(batch := self.dataset.scan_batch(index, self.dataset.required_features)):
                    for chunk in self.transform(batch).iter_slices():
                        yield mask_batch(chunk, self.masked_fields)
        except ValueError as error:
            error.add_note("Raised by an earlier step on the rows of validation=.")
            raise


def parse_validation(validation: Any) -> ValidationOption:
    """Return the argument `validation` as a fraction, or open it as data."""
    if validation is None:
        return None
    if not isinstance(validation, Real):
        try:
            return read(validation)
        except DataError as error:
            raise DataError(f"validation=: {error}") from error
    if not 0 < (fraction := float(validation)) < 1:
        raise FoldwiseError(
            f"validation= takes data, or a fraction above 0 and below 1, got {validation!r}."
        )
    return fraction


def create_validation_set(
    job: JobContext, training: Dataset, option: ValidationOption
) -> ValidationSet | None:
    """Open and count the rows of `option`. The required features of `training` must be known."""
    if not isinstance(option, Source):
        return ValidationSet(Validation(option, groups=training.roles.groups)) if option else None
    dataset = open_validation_data(job, training, option)
    if not (row_count := sum(len(dataset.scan_batch(index, ())) for index in dataset.manifest)):
        raise DataError(f"validation=: {dataset.create_empty_error()}")
    schema_key = dataset.get_schema_key(dataset.required_features)
    key = combine_keys(dataset.base_key, schema_key, dataset.key)
    return ValidationSet(Validation(data_key=key, row_count=row_count), dataset)


def open_validation_data(job: JobContext, training: Dataset, source: Source) -> Dataset:
    """Return `source` as a dataset with the column types and roles of `training`."""
    source = source.with_recipe(job.source.recipe())
    if source.backend == "spark":
        job.cleanup.callback(vars(source)["cluster"].unpersist_all)
    source.attach(job.store.results, job.scratch)
    source.infer_full_schema()
    target = training.roles.target if source.target is None else source.target
    groups = training.roles.groups if training.roles.groups in source.schema.dtypes else None
    roles = replace(training.roles, target=target, groups=groups, features=training.features)
    roles = replace(roles, extras=tuple(filter(source.schema.dtypes.__contains__, roles.extras)))
    required_names = [*training.required_features, *roles.auxiliary_columns]
    source.schema.require_columns(required_names, "validation column")
    manifest = Manifest(source.iter_partitions())
    job.cleanup.callback(manifest.close)
    if job.is_single_batch:
        manifest = manifest.merge_partitions()
    dataset = Dataset(source, manifest, roles, job.cache, job.store.results)
    dataset.require_features(training.required_features)
    return dataset


def check_stopping_rules(candidates: Sequence[PlannedEstimator], option: ValidationOption) -> None:
    """Raise FoldwiseError if a step requires `validation` and lacks it, or if no step uses it."""
    steps: dict[Step, None] = {
        step: None
        for planned in candidates
        for step in planned.output.upstream
        if step.operator.uses_validation
    }
    rules = {step: rule for step in steps if (rule := step.operator.get_stopping_rule())}
    if option is None:
        for step, rule in rules.items():
            if step.operator.requires_validation:
                raise FoldwiseError(
                    f"{step} has {rule}, which requires validation=. Pass held-out data, or a "
                    "fraction of the training rows such as validation=0.1."
                )
    elif not steps:
        raise FoldwiseError(
            f"validation= is for early stopping, which {candidates[0].output} does not take from "
            "it. Use XGBoost, LightGBM or HistGradientBoosting, or remove validation=."
        )
    elif required := [step for step in steps if step.operator.requires_validation and not rules]:
        warnings.warn(
            f"{required[0]} has no stopping rule, so validation= is only scored and all rounds are "
            "trained. Set early_stopping_rounds to stop early.",
            stacklevel=1,
        )
