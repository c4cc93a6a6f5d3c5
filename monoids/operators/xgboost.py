"""The operator for XGBoost's estimators, which trains from an external-memory matrix."""

import shutil
import traceback
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import pandas as pd
import xgboost
from sklearn.base import clone

from foldwise.backends.columnar import features
from foldwise.backends.columnar.batch import Batch
from foldwise.backends.columnar.columns import Array
from foldwise.backends.columnar.features import Features
from foldwise.backends.errors import StoreError
from foldwise.backends.runtime.cancellation import CancelledError
from foldwise.backends.runtime.sizes import format_size
from foldwise.monoids.common import boosting
from foldwise.monoids.common.boosting import BoostingConfig, BoostingOperator, recode_categories
from foldwise.monoids.common.boosting_rounds import RoundMonitor
from foldwise.monoids.common.xgboost_rounds import fit_from_checkpoint, truncate_model
from foldwise.monoids.compat.xgboost import override_matrix, set_iterator_error
from foldwise.monoids.operator import FitContext
from foldwise.monoids.registry import register
from foldwise.monoids.requests import FitRuntime
from foldwise.storage.store.runs import open_scratch_directory

# Measured bytes: per row, per row and output, and for the pages that are being read.
_ROW_BYTES, _OUTPUT_BYTES, _PAGE_BUFFER_BYTES = 36, 24, 60_000_000
# Upper bounds on a page's bytes on disk: per dense value, per sparse value and per bin.
_DISK_PER_DENSE, _DISK_PER_SPARSE, _DISK_PER_BIN = 10, 28, 24
# Bytes per bin of a node's histogram, and per leaf of a tree with its serialized copies.
_BIN_BYTES, _LEAF_BYTES = 16, 500
_FORESTS = (xgboost.XGBRFClassifier, xgboost.XGBRFRegressor)

#: X, y and the weights.
type _Rows = tuple[Any, Any, Array | None]


class _BatchIterator(xgboost.DataIter):
    """Passes each batch to XGBoost, as the keyword arguments that `load` returns for it."""

    def __init__(
        self, batches: Iterable[Batch], load: Callable[[Batch], dict[str, Any]], prefix: Path
    ) -> None:
        super().__init__(cache_prefix=str(prefix))
        self._batches, self._load = batches, load
        self._pending: Iterator[Batch] = iter(batches)

    def reset(self) -> None:
        self._pending = iter(self._batches)

    def next(self, input_data: Callable[..., None]) -> bool:
        try:
            batch = next(self._pending, None)
        except CancelledError as error:
            set_iterator_error(self, error)
            return False
        if batch is None:
            return False
        input_data(**self._load(batch))
        return True


@register(xgboost.XGBClassifier, xgboost.XGBRegressor, *_FORESTS)
class XGBoostOperator(BoostingOperator):
    """The binned rows are written to the store's scratch space, and the gradients of all rows stay
    in memory. XGBoost merges a quantile sketch over the batches, so the split thresholds of a
    column with more than `max_bin` distinct values differ slightly from those of an in-memory fit.
    Categorical columns take one more pass. Tree methods other than `"hist"`, the linear booster and
    GPU devices are fitted in memory.
    """

    min_passes, max_passes = 3, 4

    def __init__(self, estimator: Any) -> None:
        super().__init__(estimator)
        self.uses_validation = not isinstance(estimator, _FORESTS)

    @property
    def supports_batches(self) -> bool:
        estimator = self.estimator
        return (
            estimator.tree_method in (None, "auto", "hist")
            and estimator.booster != "gblinear"
            and estimator.device in (None, "cpu")
            and "updater" not in estimator.get_params()
        )

    @property
    def has_prefixes(self) -> bool:
        model, params = self.estimator, self.estimator.get_params()
        has_dropout = model.booster == "dart" or params.get("rate_drop") or params.get("one_drop")
        is_additive = not (has_dropout or model.booster == "gblinear")
        return is_additive and not (model.callbacks or isinstance(model, _FORESTS))

    def truncate(self, fitted: Any, count: int) -> Any:
        return truncate_model(fitted, count)

    def get_stopping_rule(self) -> str | None:
        if rounds := self.estimator.early_stopping_rounds:
            return f"early_stopping_rounds={rounds!r}"
        callbacks = self.estimator.callbacks or ()
        has_callback = any(isinstance(item, xgboost.callback.EarlyStopping) for item in callbacks)
        return "callbacks=[EarlyStopping]" if has_callback else None

    def train(self, config: BoostingConfig, batches: Iterable[Batch], runtime: FitRuntime) -> Any:
        """Run the estimator's `fit` on dummy data, with the external-memory matrix substituted."""
        model = clone(config.estimator)

        def make_matrix(
            feature_types: Any, ref: Any, feature_weights: Any = None, **dummy_data: Any
        ) -> Any:
            def load_batch(batch: Batch) -> dict[str, Any]:
                self._check_disk_space(directory, runtime.worker_count, batch)
                X = features.to_native(recode_categories(batch.X, config.categories))
                y, weights = batch.target.to_native(), batch.weights
                return {"data": X, "label": y, "weight": weights, "feature_types": feature_types}

            name, rows = "pages", config.split.select_training(batches)
            if ref is not None:
                name, rows = "pages-validation", config.split.select_validation(batches, runtime)
            dmatrix = xgboost.ExtMemQuantileDMatrix(
                _BatchIterator(rows, load_batch, directory / name),
                ref=ref,
                missing=model.missing,
                nthread=model.n_jobs,
                max_bin=model.max_bin,
                enable_categorical=model.enable_categorical,
            )
            dmatrix.set_info(feature_weights=feature_weights)
            return dmatrix

        training = *config.make_dummy_data(), None
        held_out = (*config.make_dummy_data(), None) if config.split.validation else None
        scratch = open_scratch_directory(runtime.scratch)
        with scratch as directory, override_matrix(model, make_matrix):
            try:
                _fit_model(model, training, held_out, RoundMonitor(runtime))
            except BaseException as error:
                # Release the matrix before its page files are deleted.
                traceback.clear_frames(error.__traceback__)
                raise
        return model

    def fit_rows(self, batch: Batch, held_out: Batch | None, monitor: RoundMonitor) -> Any:
        rows = (*held_out.native(), held_out.weights) if held_out else None
        return _fit_model(clone(self.estimator), (*batch.native(), batch.weights), rows, monitor)

    def _check_disk_space(self, directory: Path, worker_count: int, batch: Batch) -> None:
        """Raise `StoreError` unless the next page fits on disk. A failed write aborts the process."""
        per_value, row_width = _DISK_PER_DENSE, batch.X.shape[1]
        bin_bytes = _DISK_PER_BIN * self._count_bins(row_width)
        if features.is_sparse(batch.X):
            per_value, row_width = _DISK_PER_SPARSE, features.count_row_elements(batch.X)
        page_size = per_value * len(batch) * (row_width + 1) + bin_bytes
        # Every worker may be writing a page or a spill file at the same time.
        if (free := shutil.disk_usage(directory).free) < worker_count * page_size:
            raise StoreError(
                f"The disk of {directory.parents[2]} is out of space for XGBoost's pages: "
                f"{format_size(free)} is free. Free some, such as with `foldwise store prune`, "
                "and run the job again to resume it."
            )

    def _count_bins(self, width: int) -> int:
        return int(width * (self.estimator.max_bin or 256))

    def estimate_round_memory(self, context: FitContext, row_count: int) -> int:
        model = self.estimator
        depth = 6 if model.max_depth is None else model.max_depth or 32
        leaf_count = min(2**depth, model.max_leaves or row_count, row_count)
        tree_count = model.get_xgb_params().get("num_parallel_tree") or 1
        value_count = row_count * features.count_row_elements(context.example.X)
        bin_count = min(self._count_bins(context.width), value_count)
        return int(leaf_count * (_BIN_BYTES * bin_count + _LEAF_BYTES * tree_count))

    def estimate_library_memory(
        self, context: FitContext, row_count: int, output_count: int
    ) -> int:
        # A callable `objective` works on copies, mostly in float64.
        per_output = _OUTPUT_BYTES * (3 if callable(self.estimator.objective) else 1)
        page_bytes = min(_PAGE_BUFFER_BYTES, 8 * row_count * context.width)
        return page_bytes + row_count * (_ROW_BYTES + per_output * output_count)

    def apply_estimator(self, fitted: Any, method: str, *inputs: Batch) -> Features:
        """Recode to the training categories first, because XGBoost rejects unseen ones."""
        if fitted.enable_categorical and fitted.booster != "gblinear":
            categories = fitted.get_booster().get_categories(export_to_arrow=True).to_arrow()
            dtypes: boosting.CategoryDtypes = {
                name: pd.CategoricalDtype(values.to_pandas())
                for name, values in categories
                if values is not None
            }
            inputs = (replace(inputs[0], X=recode_categories(inputs[0].X, dtypes)),)
        return super().apply_estimator(fitted, method, *inputs)


def _fit_model(model: Any, training: _Rows, held_out: _Rows | None, monitor: RoundMonitor) -> Any:
    arguments = dict(zip(("X", "y", "sample_weight"), training, strict=True))
    if isinstance(model, _FORESTS):  # one round, and no callbacks
        return model.fit(**arguments)
    if held_out:
        arguments |= {"eval_set": [held_out[:2]], "sample_weight_eval_set": [held_out[2]]}
    return fit_from_checkpoint(model, monitor, **arguments)
