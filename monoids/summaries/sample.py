"""A seeded uniform sample of bounded size."""

from dataclasses import replace
from typing import Self

import numpy as np

from foldwise.backends.columnar import features
from foldwise.backends.columnar.batch import Batch
from foldwise.monoids.requests import AggregateRequest
from foldwise.monoids.summaries.priority_sample import PrioritySample


class Sample(PrioritySample):
    """A priority sample with equal priorities that releases the strings of dropped rows."""

    def _trim_rows(self) -> Self:
        sample = super()._trim_rows()
        X, y = features.to_table(sample.rows.X).compact(), sample.rows.y and sample.rows.y.compact()
        return replace(sample, rows=replace(sample.rows, X=X, y=y))


def sample_rows(size: int, seed: int) -> AggregateRequest:
    """Return a request for a uniform sample of at most `size` rows, in data set order."""
    return AggregateRequest(_draw_sample, {"size": size, "seed": seed}, ordered=True)


def _draw_sample(batch: Batch, size: int, seed: int) -> Sample:
    # Keys are hashes of row IDs, so offsetting the IDs gives a different sample.
    shift = np.random.default_rng(seed).integers(2**62)
    shifted = replace(batch, row_ids=batch.row_ids + shift)
    return Sample.from_batch(shifted, np.ones(len(batch)), size)
