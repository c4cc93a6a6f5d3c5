"""The private API of LightGBM."""

import ctypes
import weakref
from functools import partial
from typing import Any

import numpy as np
from lightgbm.basic import _c_float_array, _c_int_array, _safe_call
from lightgbm.basic import _choose_param_value as choose_param_value
from lightgbm.basic import _ConfigAliases as ConfigAliases
from lightgbm.basic import _data_from_pandas as data_from_pandas
from lightgbm.libpath import _LIB
from scipy import sparse

from foldwise.monoids.compat import check_attributes

__all__ = ["ConfigAliases", "choose_param_value", "data_from_pandas"]

check_attributes(
    {
        "lightgbm:Dataset": (
            "_create_sample_indices _handle _init_from_ref_dataset _init_from_sample _predictor "
            "_push_rows _set_predictor"
        ),
        "lightgbm:LGBMModel": (
            "_Booster _best_iteration _best_score _evals_result _other_params _process_params"
        ),
    }
)
_push_csr_rows = _LIB.LGBM_DatasetPushRowsByCSR


def push_rows(dataset: Any, matrix: Any, start: int) -> None:
    """Bin a dense or CSR `matrix` and append it to `dataset`, which has `start` rows so far."""
    if not sparse.issparse(matrix):
        dataset._push_rows(np.array(matrix, order="C"))
        return
    # The Python package has no method for this function of the C API.
    offsets, indices = matrix.indptr.astype(np.int32), matrix.indices.astype(np.int32)
    values = matrix.data.astype(np.float64)
    status = _push_csr_rows(
        dataset._handle,
        *_c_int_array(offsets)[:2],
        _c_int_array(indices)[0],
        *_c_float_array(values)[:2],
        *map(ctypes.c_int64, (len(offsets), len(values), matrix.shape[1], start)),
    )
    _safe_call(status)


def create_validation_dataset(reference: Any, row_count: int) -> Any:
    """Return an empty dataset with the bins of `reference`, which must not have weights yet."""
    dataset = type(reference)(None, reference=reference, params=reference.params)
    return dataset._init_from_ref_dataset(row_count, reference._handle)


def set_initial_scores(dataset: Any, scores: Any) -> None:
    """Set the initial scores, and stop `lightgbm.train` from recomputing them from the raw rows."""
    dataset.set_field("init_score", scores.ravel())
    dataset._set_predictor = partial(setattr, weakref.proxy(dataset), "_predictor")


def set_booster(model: Any, booster: Any, evals_result: dict[str, Any]) -> None:
    """Store a trained `booster` in the scikit-learn wrapper `model`, as its `fit` does."""
    model._Booster, model._evals_result = booster, evals_result
    model._best_iteration, model._best_score = booster.best_iteration, booster.best_score
