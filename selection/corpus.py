"""The data sets of a study: listing, sampling, the 70/30 split and cleaning."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from functools import partial
from posixpath import basename
from typing import Any

import numpy as np
import pandas as pd
from sklearn.base import clone

from foldwise.backends.errors import DataError
from foldwise.flows.api.launcher import launch_job
from foldwise.flows.data.dataset import ColumnRoles
from foldwise.flows.runtime.options import Options
from foldwise.flows.training.job import JobContext
from foldwise.flows.training.trainer import Trainer
from foldwise.monoids.summaries.sample import sample_rows
from foldwise.selection import profiling
from foldwise.selection.metafeatures import Metafeatures, compute_metafeatures
from foldwise.selection.study_results import TABLE_FILES
from foldwise.selection.trial import Split
from foldwise.storage.remote.filesystems import open_filesystem
from foldwise.storage.remote.remote_file import open_url
from foldwise.storage.remote.retry import DataRetry
from foldwise.storage.remote.urls import redact
from foldwise.storage.sources import read
from foldwise.storage.sources.formats.file_names import split_extensions

_INDEX_FILE = "index.csv"
_EXTENSIONS = (".csv", ".tsv", ".parquet", ".pq", ".arrow", ".feather", ".jsonl", ".ndjson", ".zip")
_TRAIN_FRACTION = 0.7


@dataclass(frozen=True)
class CorpusDataset:
    """One data set. An evaluation holds out all data sets of a `family` together."""

    name: str
    url: str
    target: Hashable
    family: str
    credit: str

    def sample_and_split(self, rows: int, seed: int, options: Options) -> tuple[pd.DataFrame, ...]:
        """Sample at most `rows` rows, and return a stratified (training, test) split."""

        def read_sample(job: JobContext, roles: ColumnRoles) -> tuple[pd.DataFrame, Trainer]:
            trainer = Trainer(job, job.create_dataset(roles))
            [sample] = profiling.aggregate_in_one_pass(trainer, sample_rows(rows, seed))
            return pd.concat(sample.rows.native(), axis=1), trainer

        frame = self._run_job("sample", self.url, options, read_sample)
        order = profiling.make_stratified_order(frame[self.target].to_numpy(), seed)
        train_count = round(_TRAIN_FRACTION * len(order))
        return frame.take(order[:train_count]), frame.take(order[train_count:])

    def prepare_split(self, rows: int, seed: int, options: Options) -> tuple[Metafeatures, Split]:
        """Return the training rows' metafeatures, and the split cleaned by a fit on those rows."""
        training, test = self.sample_and_split(rows, seed, options)
        compute_profile = partial(profiling.compute_profile, seed=seed)
        profile = self._run_job("profile", training, options, compute_profile)
        X, X_test = training.drop(columns=self.target), test.drop(columns=self.target)
        cleaner = clone(profile.cleaner.transformer).fit(X)
        X, X_test = (np.asarray(cleaner.transform(part), np.float64) for part in (X, X_test))
        y = pd.factorize(pd.concat([training[self.target], test[self.target]]), sort=True)[0]
        return compute_metafeatures(profile), Split(X, y[: len(X)], X_test, y[len(X) :])

    def _run_job(self, kind: str, data: Any, options: Options, function: Callable[..., Any]) -> Any:
        """Run `function(job, roles)` in a task of the study, without a flow run or progress bars."""
        source, options = read(data), replace(options, orchestrate=False, progress=False)
        roles = profiling.get_classification_roles(source, self.target, options)
        request = {"target": self.target}
        return launch_job(kind, source, options, request, partial(function, roles=roles))


def list_datasets(directory: str, target: Hashable) -> list[CorpusDataset]:
    """List the tables and subdirectories of `directory`, with details from its index.csv."""
    filesystem, path = open_filesystem(directory)
    retry = DataRetry(redact(directory))
    if not retry(filesystem.isdir, path):
        raise DataError(f"There is no directory {redact(directory)}; check the path.")
    listing = retry(filesystem.ls, path, detail=True)
    entries = {basename(entry["name"].rstrip("/")): entry for entry in listing}
    root = directory.rstrip("/")
    index = _read_index(f"{root}/{_INDEX_FILE}") if entries.pop(_INDEX_FILE, None) else {}
    if "study.json" in entries:
        entries = {file: entry for file, entry in entries.items() if file not in TABLE_FILES}
    datasets: dict[str, CorpusDataset] = {}
    for file, entry in sorted(entries.items()):
        extension, is_directory = split_extensions(file)[0], entry["type"] == "directory"
        if file.startswith(("_", ".")) or not (is_directory or extension in _EXTENSIONS):
            continue
        if is_directory and retry(filesystem.exists, f"{entry['name']}/study.json"):
            continue
        name = file if is_directory else file[: file.lower().rindex(extension)]
        if name in datasets:
            raise DataError(f"Two data sets in {redact(directory)} are named {name!r}; rename one.")
        details = index.get(name, {})
        labels = details.get("target") or target, details.get("family") or name
        datasets[name] = CorpusDataset(name, f"{root}/{file}", *labels, details.get("origin", ""))
    if not datasets:
        raise DataError(f"There is no data set in {redact(directory)}; add one table per data set.")
    return list(datasets.values())


def _read_index(url: str) -> dict[str, dict[str, str]]:
    with open_url(url) as file:
        frame = pd.read_csv(file, dtype="str", keep_default_na=False)
    if "name" not in frame:
        raise DataError(f"{_INDEX_FILE} needs a column 'name', of file names without extensions.")
    return {row["name"]: row for row in frame.to_dict("records")}
