"""`study`: the paper's experiment, which runs every choice with every classifier."""

import os
from collections.abc import Hashable, Sequence
from contextlib import ExitStack, closing
from functools import partial
from importlib.metadata import version
from queue import LifoQueue
from typing import Any, Unpack

import joblib
import pandas as pd

from foldwise.backends.errors import BudgetError, DataError, FoldwiseError, StoreError
from foldwise.backends.runtime.sizes import parse_size
from foldwise.flows.api.docstrings import document_job
from foldwise.flows.api.launcher import run_tracked
from foldwise.flows.runtime.budget import MemoryBudget
from foldwise.flows.runtime.options import JobOptions, Options
from foldwise.flows.runtime.scheduler import PRIORITIES, Node, Scheduler
from foldwise.flows.runtime.tracker import NodeResult, Tracker
from foldwise.selection import study_results
from foldwise.selection.candidates import CHOICES
from foldwise.selection.corpus import CorpusDataset, list_datasets
from foldwise.selection.report import render_report
from foldwise.selection.study_results import REPORT_FILE, RESULT_COLUMNS, Study
from foldwise.selection.trial import Split
from foldwise.selection.worker import PipelineLimits, Result, Worker
from foldwise.storage.hashing.keys import combine_keys, compute_fingerprint, get_environment_key
from foldwise.storage.output.atomic_write import open_atomic
from foldwise.storage.remote.urls import redact
from foldwise.storage.store.garbage_collection import GarbageCollector
from foldwise.storage.store.store import EntryRef, Store

# Above this many data sets, `fuse="auto"` makes each one task, so that the UI can draw the graph.
_MAX_UNFUSED_DATASETS = 20
_MIN_ROWS = 15


@document_job
def study(
    folder: str | os.PathLike[str],
    *,
    target: Hashable = "target",
    output: str | os.PathLike[str] | None = None,
    rows: int = 1_500,
    pipeline_seconds: float = 10,
    pipeline_memory: int | str = "1GB",
    random_state: int = 0,
    **options: Unpack[JobOptions],
) -> Study:
    """Measure 54 pipelines on each data set in a directory, for `recommend` to learn from.

    The pipelines combine six classifiers with eight preprocessors and with none. A pipeline that
    fails or exceeds a limit is recorded as such. A repeated study runs only the pipelines whose
    results are not in the store.

    Parameters
    ----------
    folder : str or path
        A directory or URL with a table, or a subdirectory, for each data set.
    target : str, default="target"
        The column that holds the classes, unless an `index.csv` in `folder` names another.
    output : str or path, optional
        The directory in which to save the tables and `report.md`.
    rows : int, default=1500
        The size of each data set's sample, which is split 70/30 into training and test rows.
    pipeline_seconds : float, default=10
        The CPU time limit of one pipeline.
    pipeline_memory : int or str, default="1GB"
        The memory limit of the process that runs one pipeline.
    random_state : int, default=0
        The seed of the samples, the splits and the steps.
    $options

    Returns
    -------
    Study
        The metafeatures of the data sets and the results of the pipelines.

    Examples
    --------
    >>> import foldwise as fw
    >>> fw.study("my-data", output="my-study", orchestrate=False)  # doctest: +SKIP
    """
    job_options = Options.from_kwargs(options)
    if rows < _MIN_ROWS or not pipeline_seconds > 0:
        raise FoldwiseError(
            f"rows must be at least {_MIN_ROWS} and pipeline_seconds above 0; got {rows=} and "
            f"{pipeline_seconds=}."
        )
    rows, random_state = int(rows), int(random_state)  # JSON has no NumPy integers
    limits = PipelineLimits(float(pipeline_seconds), parse_size(pipeline_memory))
    if output is not None:
        study_results.check_output_directory(output)
    corpus = list_datasets(os.fspath(folder), target)
    settings = {
        "rows": rows,
        "pipeline_seconds": limits.seconds,
        "pipeline_memory": limits.memory,
        "random_state": random_state,
    }
    store = Store(job_options.store)
    collector = GarbageCollector(store)

    def run_study(tracker: Tracker) -> Study:
        runner = _StudyRunner(store, job_options, limits, rows, random_state)
        runner.run_corpus(corpus, tracker)
        result = runner.build_study(settings | {"scikit-learn": version("scikit-learn")})
        # The tables are saved first, and the slower report is rendered only if it is used.
        if output is not None:
            result.save(output)
            tracker.publish_markdown("report", page := render_report(result))
            with open_atomic(f"{os.fspath(output)}/{REPORT_FILE}") as file:
                file.write(page.encode())
        elif tracker.is_recording:
            tracker.publish_markdown("report", render_report(result))
        return result

    parameters = {"folder": redact(folder), **settings}
    with collector.track_usage():
        collector.prepare()
        return run_tracked("study", parameters, job_options, run_study)


def _count_workers(options: Options, limits: PipelineLimits) -> int:
    usable = MemoryBudget(options.memory, 0).usable
    if usable < limits.memory:
        raise BudgetError(
            f"pipeline_memory={limits.memory} exceeds the {usable} bytes left in the budget. "
            "Lower pipeline_memory, or raise memory."
        )
    return int(min(joblib.cpu_count(), len(CHOICES), usable // limits.memory))


class _StudyRunner:
    """Runs the data sets in turn, with one node and one stored result per choice."""

    def __init__(
        self, store: Store, options: Options, limits: PipelineLimits, rows: int, seed: int
    ) -> None:
        self._namespace, self._options, self._limits = store.results, options, limits
        self._rows, self._seed = rows, seed
        self._scheduler = Scheduler(_count_workers(options, limits), 0, PRIORITIES["step"])
        self._idle_workers: LifoQueue[Worker] = LifoQueue()
        self._datasets: list[dict[str, Any]] = []
        self._results: list[Result] = []
        self._skipped: dict[str, str] = {}

    def run_corpus(self, corpus: Sequence[CorpusDataset], tracker: Tracker) -> None:
        fuse = self._options.fuse
        with ExitStack() as stack:
            for _ in range(self._scheduler.worker_count):
                self._idle_workers.put(stack.enter_context(closing(Worker(self._limits))))
            for index, dataset in enumerate(corpus):
                tracker.report_progress("Data sets", index, len(corpus))
                if fuse is True or (fuse == "auto" and len(corpus) > _MAX_UNFUSED_DATASETS):
                    task = partial(self._run_dataset, dataset, Tracker())
                    tracker.run_task(f"study({dataset.name})", (), task)
                else:
                    self._run_dataset(dataset, tracker)
        tracker.report_progress("Data sets", len(corpus), len(corpus))

    def build_study(self, settings: dict[str, Any]) -> Study:
        if not self._datasets:
            name, reason = next(iter(self._skipped.items()))
            raise DataError(f"No data set could be studied. {name}: {reason}")
        results = pd.DataFrame(self._results, columns=list(RESULT_COLUMNS)).fillna({"error": ""})
        return Study(pd.DataFrame(self._datasets), results, settings, self._skipped)

    def _run_dataset(self, dataset: CorpusDataset, tracker: Tracker) -> NodeResult:
        name = dataset.name
        splits: list[Split] = []

        def prepare_split() -> NodeResult:
            try:
                metafeatures, split = dataset.prepare_split(self._rows, self._seed, self._options)
            except StoreError:
                raise
            except ValueError as error:  # foldwise or scikit-learn rejects the data
                self._skipped[name] = str(error).strip().partition("\n")[0]
            else:
                labels = {"dataset": name, "family": dataset.family, "credit": dataset.credit}
                self._datasets.append(labels | metafeatures)
                splits.append(split)
            return NodeResult()

        parent = Node(f"clean({name})", prepare_split)
        self._scheduler.run_nodes([parent], tracker, 1)
        if not splits:
            return NodeResult()
        inputs = tuple(splits[0]), vars(self._limits), self._seed
        root = compute_fingerprint(get_environment_key(), *inputs)
        results: dict[str, list[Result]] = {}
        refs: list[EntryRef] = []

        def run_choice(choice: str) -> NodeResult:
            if (stored := self._namespace.get(key := combine_keys(root, choice))) is not None:
                results[choice] = stored
                return NodeResult(cached=True)
            worker = self._idle_workers.get()
            try:
                results[choice] = worker.run_pipelines(choice, splits[0], self._seed)
            finally:
                self._idle_workers.put(worker)
            refs.append(ref := self._namespace.put(key, results[choice]))
            return NodeResult((ref,))

        nodes = [Node(f"try {c}({name})", partial(run_choice, c), [parent]) for c in CHOICES]
        self._scheduler.run_nodes(nodes, tracker, len(nodes))
        self._results += [{"dataset": name, **row} for choice in CHOICES for row in results[choice]]
        return NodeResult(tuple(refs), cached=not refs)
