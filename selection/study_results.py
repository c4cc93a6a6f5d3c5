"""The results of a study, and the directory of plain files that stores them.

study.json      the format version and the settings
datasets.csv    a row per data set: name, family, credit and the metafeatures
results.csv     a row per pipeline

Every later release must read format 1. Columns may be added, but not renamed or redefined.
"""

import json
import os
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd

from foldwise.backends.columnar.columns import Array
from foldwise.backends.columnar.table import Table
from foldwise.backends.errors import DataError, FoldwiseError
from foldwise.selection.candidates import CHOICES, CLASSIFIERS
from foldwise.storage.output import writers
from foldwise.storage.output.atomic_write import open_atomic
from foldwise.storage.remote.filesystems import open_filesystem
from foldwise.storage.remote.remote_file import open_url
from foldwise.storage.remote.retry import DataRetry
from foldwise.storage.remote.urls import Location, redact

FORMAT = 1
SHIPPED = Path(__file__).with_name("data")
LABELS = ("dataset", "family", "credit")
MEASURES = ("train_accuracy", "test_accuracy", "train_seconds", "test_seconds")
PIPELINE = ("dataset", "classifier", "preprocessor")
RESULT_COLUMNS = (*PIPELINE, "status", *MEASURES, "error")
REPORT_FILE = "report.md"
TABLE_FILES = ("datasets.csv", "results.csv")
_METAFEATURE_COUNT = 41


@dataclass(frozen=True, eq=False)
class Study:
    """The results of `study`, from which `recommend` can learn.

    Attributes
    ----------
    datasets : DataFrame
        A row per data set, with its name, family, credit and metafeatures.
    results : DataFrame
        A row per pipeline, with its status, accuracies and CPU times.
    settings : dict
        The settings with which the study ran.
    skipped : dict
        For each data set that could not be studied, the reason.

    Examples
    --------
    >>> import foldwise as fw
    >>> study = fw.Study.load()
    >>> len(study.datasets), len(study.results)
    (214, 11556)
    """

    datasets: pd.DataFrame
    results: pd.DataFrame
    settings: Mapping[str, Any] = field(default_factory=dict)
    skipped: Mapping[str, str] = field(default_factory=dict)

    @classmethod
    def load(cls, folder: str | os.PathLike[str] = SHIPPED) -> Self:
        """Load the study in the directory or URL `folder`; by default, the shipped study."""
        url = os.fspath(folder).rstrip("/")
        try:
            with open_url(f"{url}/study.json") as file:
                metadata = json.load(file)
            if metadata["format"] > FORMAT:
                raise DataError(f"The study in {redact(url)} is of a newer foldwise; upgrade.")
            datasets = _read_table(f"{url}/datasets.csv", LABELS)
            results = _read_table(f"{url}/results.csv", (*PIPELINE, "status", "error"))
            results = results[list(RESULT_COLUMNS)]
            study = cls(datasets, results, metadata["settings"], metadata["skipped"])
            is_finite = np.isfinite(study.metafeatures.to_numpy(float)).all(axis=0)
            if not is_finite.all() or len(is_finite) < _METAFEATURE_COUNT:
                raise ValueError("a metafeature is missing")
            study.get_measure("test_accuracy")
        except FileNotFoundError:
            message = f"There is no study in {redact(url)}; create one with foldwise study."
            raise DataError(message) from None
        except FoldwiseError:
            raise
        except (KeyError, TypeError, ValueError) as error:
            reason = str(error).partition("\n")[0]
            raise DataError(
                f"The study in {redact(url)} is damaged ({reason}); run foldwise study again."
            ) from error
        return study

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Write the study to the directory or URL `folder`, replacing only an earlier study."""
        check_output_directory(folder)
        url = os.fspath(folder).rstrip("/")
        metadata = {"format": FORMAT, "settings": self.settings, "skipped": self.skipped}
        with open_atomic(f"{url}/study.json") as file:  # first: it marks the directory
            file.write(json.dumps(metadata, indent=2).encode() + b"\n")
        for name, frame in zip(TABLE_FILES, (self.datasets, self.results), strict=True):
            rounded = frame.map(lambda x: float(f"{x:.6g}") if type(x) is float else x)
            writers.write_tables([Table.from_pandas(rounded)], f"{url}/{name}")

    @classmethod
    def concatenate(cls, studies: Sequence[Study]) -> Self:
        """Combine `studies` into one. Data sets with equal names stay distinct."""

        def concat_tables(tables: Sequence[pd.DataFrame]) -> pd.DataFrame:
            parts = [part.assign(dataset=f"{i}/" + part.dataset) for i, part in enumerate(tables)]
            return pd.concat(parts, join="inner", ignore_index=True)

        datasets = concat_tables([study.datasets for study in studies])
        return cls(datasets, concat_tables([study.results for study in studies]))

    def select_families(self, families: Collection[str]) -> Self:
        """Return the part of the study whose data sets belong to `families`."""
        datasets = self.datasets[self.datasets.family.isin(families)].reset_index(drop=True)
        results = self.results[self.results.dataset.isin(datasets.dataset)]
        return replace(self, datasets=datasets, results=results)

    @property
    def metafeatures(self) -> pd.DataFrame:
        return self.datasets.drop(columns=list(LABELS))

    def get_measure(self, measure: str) -> Array:
        """Return `measure` by data set, classifier and choice; NaN for unfinished pipelines."""
        axes = self.datasets.dataset, list(CLASSIFIERS), CHOICES
        values = self.results.set_index(list(PIPELINE))[measure]
        ordered = values.reindex(pd.MultiIndex.from_product(axes))
        return np.asarray(ordered, float).reshape(*map(len, axes))

    def get_accuracy(self) -> Array:
        """Return the test accuracies, with the baseline's in place of an unfinished pipeline's."""
        table = self.get_measure("test_accuracy")
        return np.where(np.isnan(table), table[..., :1], table)

    def compare_to_baseline(self, measure: str, sign: int) -> Array:
        """Return whether each pipeline finished with `sign * measure` at least its baseline's."""
        baseline, pipelines = np.split(sign * self.get_measure(measure), [1], axis=-1)
        return pipelines >= baseline


def check_output_directory(directory: Location) -> None:
    """Raise DataError if saving a study would replace a file that is not from a study."""
    filesystem, path = open_filesystem(os.fspath(directory))
    filesystem.invalidate_cache()
    retry, names = DataRetry(redact(directory)), (*TABLE_FILES, REPORT_FILE)
    existing = [name for name in names if retry(filesystem.exists, f"{path}/{name}")]
    if existing and not retry(filesystem.exists, f"{path}/study.json"):
        raise DataError(
            f"Saving the study in {redact(directory)} would replace its {existing[0]}; "
            "choose another output directory."
        )


def compute_regrets(accuracy: Array) -> Array:
    """Return each choice's relative shortfall against the best one along the last axis."""
    best: Array = accuracy.max(axis=-1, keepdims=True)
    divisor: Array = np.where(best > 0, best, 1)
    shortfall: Array = best - accuracy
    return np.asarray(shortfall / divisor)


def _read_table(url: str, text_columns: Sequence[str]) -> pd.DataFrame:
    dtypes, na_values = dict.fromkeys(text_columns, "str"), dict.fromkeys(MEASURES, ("",))
    with open_url(url) as file:
        return pd.read_csv(file, dtype=dtypes, keep_default_na=False, na_values=na_values)
