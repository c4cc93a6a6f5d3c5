"""Applies a model to slices of a batch, to bound the size of its temporary arrays.

Predicting one label may allocate a value per class, hidden unit or training row. The slice length
depends only on the model, because a dependence on the budget could change the rounding.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import joblib
import numpy as np

from foldwise.backends.columnar import columns, features
from foldwise.backends.columnar.batch import SLICE_ELEMENTS, Batch
from foldwise.backends.columnar.features import Features
from foldwise.backends.runtime.cancellation import check_cancelled
from foldwise.backends.runtime.child_process import measure_allocations, run_in_child
from foldwise.monoids.operator import Kernel, Operator

# A batch of up to this many rows is not worth the child process that measures the kernel.
_MAX_UNMEASURED_ROWS = 512
_SAMPLE_ROWS = 64


def limit_working_memory(kernel: Kernel, operator: Operator, fitted: Any, example: Batch) -> Kernel:
    """Return the row-wise `kernel` of `fitted`, applied by slices if its temporaries may be large."""
    width = operator.estimate_working_width(fitted)
    return kernel if width == 0 else _SlicedKernel(kernel, example, width)


@dataclass(eq=False)
class _SlicedKernel:
    """A row-wise `kernel` that gets slices of at most `SLICE_ELEMENTS` temporary numbers.

    `working_width` is the count of such numbers per row. If it is None, it is measured on `example`.
    """

    kernel: Kernel
    example: Batch
    working_width: int | None

    def __call__(self, batch: Batch) -> Features:
        skips_measurement = self.working_width is None and len(batch) <= _MAX_UNMEASURED_ROWS
        if skips_measurement or len(batch) <= self._slice_length:
            return self.kernel(batch)
        outputs = []
        for rows in columns.split_range(len(batch), self._slice_length):
            check_cancelled()
            outputs.append(self.kernel(batch.take(rows)))
        return features.stack(outputs)

    @cached_property
    def _slice_length(self) -> int:
        width = self.working_width
        if width is None:
            width = run_in_child(_measure_working_width, self.kernel, self.example)
        return max(SLICE_ELEMENTS // max(width, 1), 1)


def _measure_working_width(kernel: Kernel, example: Batch) -> int:
    """Return the 8-byte numbers that `kernel` allocates per row, rounded to a power of two."""
    peaks = []
    with joblib.parallel_config("sequential"):
        for row_count in (1, _SAMPLE_ROWS, 2 * _SAMPLE_ROWS):  # the first call fills caches
            batch = example.take(np.arange(row_count) % len(example))
            peaks.append(measure_allocations(kernel, batch)[1])
    return int(2 ** round(math.log2(max((peaks[2] - peaks[1]) / _SAMPLE_ROWS / 8, 1))))
