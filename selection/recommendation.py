"""`recommend`: choose the preprocessor to put before a classifier."""

import os
import warnings
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from functools import lru_cache, partial
from numbers import Real
from typing import Any, Unpack

import pandas as pd
from sklearn.base import clone, is_classifier
from sklearn.pipeline import Pipeline

from foldwise.backends.errors import FoldwiseError
from foldwise.backends.runtime import allocator
from foldwise.flows.api.docstrings import document_job
from foldwise.flows.api.launcher import launch_job, prepare_job
from foldwise.flows.relational.leakage import check_target_leakage
from foldwise.flows.reporting.report import format_html_table, format_markdown_table
from foldwise.flows.runtime.options import JobOptions
from foldwise.flows.training.job import JobContext
from foldwise.flows.training.trainer import Trainer
from foldwise.selection import candidates
from foldwise.selection.candidates import CHOICES, CLASSIFIERS
from foldwise.selection.memory_check import MemoryCheck
from foldwise.selection.metafeatures import compute_metafeatures
from foldwise.selection.metamodel import Metamodel
from foldwise.selection.profiling import compute_profile, get_classification_roles
from foldwise.selection.study_results import Study
from foldwise.selection.successive_halving import SuccessiveHalving

DEFAULT_BUDGET = 20.0
_FORMATS = {"gain": "{:+.3f}".format, "cost": "{:.1f}x".format}
_TOO_LARGE = "would not fit in memory"

_load_shipped_study = lru_cache(1)(Study.load)

type Studies = Sequence[str | os.PathLike[str] | Study]


@dataclass(frozen=True, eq=False)
class Recommendation:
    """The result of `recommend`.

    Attributes
    ----------
    preprocessor : estimator or None
        The recommended preprocessor, unfitted. None means no preprocessing.
    ranking : DataFrame
        A row per choice, the recommended one first. `gain` is the expected difference in accuracy
        and `cost` the expected multiple of the time, both against no preprocessor. `rounds` counts
        the choice's trials, and `note` says why it was ruled out.
    pipeline : Pipeline
        The cleaning steps, the preprocessor and a seeded copy of the classifier, unfitted.
    metafeatures : dict
        The 41 metafeatures of the data, by name.
    """

    preprocessor: Any
    ranking: pd.DataFrame
    pipeline: Pipeline
    metafeatures: dict[str, float] = field(repr=False)

    def __str__(self) -> str:
        table = self.ranking.to_string(index=False, formatters=_FORMATS)
        return f"advice: {self.ranking.preprocessor.iloc[0]}\n\n{table}"

    def _repr_html_(self) -> str:
        ranking = self.ranking.assign(
            **{name: self.ranking[name].map(f) for name, f in _FORMATS.items()}
        )
        return format_html_table(list(ranking), ranking.to_numpy().tolist())


@document_job
def recommend(
    classifier: Any,
    data: Any,
    *,
    target: Hashable | None = None,
    budget: float = DEFAULT_BUDGET,
    studies: Studies = (),
    shipped: bool = True,
    random_state: int = 0,
    **options: Unpack[JobOptions],
) -> Recommendation:
    """Choose the most accurate of eight preprocessors, or none, for a classifier.

    A metamodel ranks the choices from the results of earlier studies. Successive halving on a
    sample of `data` (the race) then refines the ranking.

    Parameters
    ----------
    classifier : estimator
        An unfitted scikit-learn classifier.
    $data
    target : str, optional
        The column that holds the classes. An `(X, y)` pair needs none.
    budget : float, default=20.0
        The approximate limit on the seconds of the race. 0 skips the race, if the metamodel knows
        the classifier.
    studies : sequence of paths or Study, default=()
        Your own studies, from which the metamodel also learns.
    shipped : bool, default=True
        Whether the metamodel learns from the study that ships with foldwise.
    random_state : int, default=0
        The seed of the sample, and of every step that has no seed.
    $options

    Returns
    -------
    Recommendation
        The recommended preprocessor, a pipeline that contains it, and the ranking.

    Examples
    --------
    >>> import foldwise as fw
    >>> from sklearn.datasets import load_wine
    >>> from sklearn.svm import SVC
    >>> advice = fw.recommend(SVC(), load_wine(return_X_y=True), budget=0, orchestrate=False)
    >>> advice.preprocessor
    StandardScaler()
    """
    name = _get_abbreviation(classifier)
    if not (isinstance(budget, Real) and budget >= 0):
        raise FoldwiseError(f"budget={budget!r} is not a number of seconds; 0 skips the race.")
    if not (budget or name):
        message = f"The metamodel does not know {type(classifier).__name__}; ignoring budget=0."
        warnings.warn(message, stacklevel=2)
        budget = DEFAULT_BUDGET
    source, job_options = prepare_job(data, options)
    roles = get_classification_roles(source, target, job_options)
    metamodel = _get_metamodel(_load_studies(studies, shipped), name)

    def run_job(job: JobContext) -> tuple[Recommendation, Trainer]:
        features = [name for name in source.schema.names if name not in roles.auxiliary_columns]
        check_target_leakage(source, roles.targets, features)
        profile, trainer = compute_profile(job, roles, random_state)
        allocator.release_free_memory()
        metafeatures = compute_metafeatures(profile)
        memory_check = MemoryCheck(profile, job.budget.step_limit)
        prior = metamodel.predict_prior(metafeatures)
        halving = SuccessiveHalving(classifier, profile, prior, memory_check, random_state)
        halving.mark_excluded(_find_oversized_choices(memory_check, classifier), _TOO_LARGE)
        halving.run(job, budget)
        ranking = halving.get_ranking()
        job.stats.report_sections.append(_render_ranking(ranking))
        preprocessor = candidates.make_preprocessor(ranking.index[0], random_state)
        steps = {
            "clean": profile.cleaner.transformer,
            "preprocess": preprocessor,
            "model": candidates.clone_with_seed(classifier, random_state),
        }
        pipeline = Pipeline([(key, clone(step)) for key, step in steps.items() if step is not None])
        return Recommendation(preprocessor, ranking, pipeline, metafeatures), trainer

    request = {"classifier": classifier, "target": target}
    recommendation = launch_job("recommend", source, job_options, request, run_job)
    allocator.release_free_memory()  # or it would count against the budget of a later fit
    return recommendation


def _get_abbreviation(classifier: Any) -> str | None:
    """Return the paper's abbreviation for `classifier`, or None if it is not one of the six."""
    if isinstance(classifier, type) or not hasattr(classifier, "__sklearn_tags__"):
        raise FoldwiseError(f"recommend takes a classifier first, such as SVC(), not {classifier}.")
    if not is_classifier(classifier):
        raise FoldwiseError(
            f"{type(classifier).__name__} is not a classifier, and advice is for classification "
            "only. For regression, compare preprocessors with search."
        )
    return next((name for name, kind in CLASSIFIERS.items() if type(classifier) is kind), None)


def _load_studies(studies: Studies, shipped: bool) -> tuple[Study, ...]:
    listed = [studies] if isinstance(studies, str | os.PathLike | Study) else studies
    loaded = tuple(item if isinstance(item, Study) else Study.load(item) for item in listed)
    if not (loaded or shipped):
        raise FoldwiseError("shipped=False needs at least one study in studies=, which is empty.")
    return (_load_shipped_study(), *loaded) if shipped else loaded


@lru_cache(2 * len(CLASSIFIERS))
def _get_metamodel(studies: tuple[Study, ...], classifier: str | None) -> Metamodel:
    return Metamodel(Study.concatenate(studies), classifier)


def _find_oversized_choices(memory_check: MemoryCheck, classifier: Any) -> list[str]:
    """List the choices that exceed the budget.

    If the classifier exceeds it after every choice, only the preprocessors are checked.
    """
    allowed = list(filter(memory_check.can_fit_preprocessor, CHOICES))
    trainable = list(filter(partial(memory_check.can_fit_classifier, classifier), allowed))
    if candidates.NONE not in trainable:
        names = ", ".join(map(candidates.get_display_name, trainable))
        exception = f" after any preprocessor but {names}" if trainable else ""
        warnings.warn(
            f"{type(classifier).__name__} cannot train on all rows in this memory{exception}. "
            "Raise memory=, or use a classifier that trains out of core.",
            stacklevel=1,
        )
    return [choice for choice in CHOICES if choice not in (trainable or set(allowed) - {"PF"})]


def _render_ranking(ranking: pd.DataFrame) -> str:
    rows = ranking.round({"gain": 3, "cost": 1}).itertuples(index=False)
    return f"### Ranking\n\n{format_markdown_table(list(ranking), rows)}"
