"""Construction of the folds for the `cv` argument."""

import copy
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
from sklearn.model_selection import GroupKFold, KFold, StratifiedKFold, TimeSeriesSplit, check_cv

from foldwise.backends.columnar.batch import Batch
from foldwise.flows.data.dataset import Dataset
from foldwise.flows.data.index_splitter import learn_index_splitter
from foldwise.flows.folds import contiguous, splitter_folds
from foldwise.flows.folds.base import Folds
from foldwise.flows.folds.hashed import HashedFolds, HashedKFold
from foldwise.flows.folds.row_order import ReorderedSplitter
from foldwise.flows.folds.splitter_folds import check_splitter_memory
from foldwise.monoids.requests import AggregateRequest, FitGenerator
from foldwise.monoids.summaries.counts import Sum
from foldwise.storage.hashing.keys import combine_keys
from foldwise.storage.store.store import StoreNamespace

_CONTIGUOUS_SPLITTERS: dict[type, tuple[AggregateRequest, Callable[..., Folds]]] = {
    KFold: (contiguous.BATCH_SIZES_REQUEST, contiguous.build_k_folds),
    StratifiedKFold: (contiguous.CLASS_COUNTS_REQUEST, contiguous.build_stratified_folds),
    TimeSeriesSplit: (contiguous.BATCH_SIZES_REQUEST, contiguous.build_time_series_folds),
}


def resolve_splitter(cv: Any, dataset: Dataset, is_classifier: bool, seed: int) -> Any:
    """Return the splitter for `cv`. An unseeded one gets `seed`, so that a resume has its folds."""
    y = dataset.get_head().y
    splitter = check_cv(cv, y and y.to_native(), classifier=is_classifier)
    if getattr(splitter, "shuffle", True) and getattr(splitter, "random_state", 0) is None:
        splitter = copy.copy(splitter)
        splitter.random_state = seed
    return splitter


def learn_folds(
    splitter: Any, dataset: Dataset, memory_limit: int, scratch: StoreNamespace
) -> FitGenerator[Folds]:
    """Return the folds of `splitter`. Like a step, it requests summaries of the target and groups."""
    groups = dataset.roles.groups
    splitter_folds.check_split_count(getattr(splitter, "n_splits", 0))
    if type(splitter) is HashedKFold:
        hashed_names = dataset.features if groups is None else (groups,)
        dataset.require_features(hashed_names)
        return HashedFolds(splitter, groups, combine_keys(hashed_names))
    if (order := dataset.folds.get_row_order(None)) is not None:
        splitter = ReorderedSplitter(splitter, order)
    if type(splitter) in _CONTIGUOUS_SPLITTERS and not getattr(splitter, "shuffle", False):
        if groups is not None:
            warnings.warn(
                f"{type(splitter).__name__} ignores groups=, so a group's rows may be on both sides of "
                "a split; use cv=GroupKFold() or foldwise.HashedKFold().",
                stacklevel=1,
            )
        request, build = _CONTIGUOUS_SPLITTERS[type(splitter)]
        counts = yield request
        return build(splitter, combine_keys(repr(splitter), dataset.key, dataset.base_key), counts)
    check_splitter_memory(splitter, dataset.source.estimate_rows() or 0, 2 * memory_limit)
    sizes = yield contiguous.BATCH_SIZES_REQUEST
    check_splitter_memory(splitter, sum(size for _, size in sizes.items), memory_limit)
    splitter = yield from learn_index_splitter(splitter, dataset)
    labels_and_groups = yield splitter_folds.request_labels_and_groups(groups)
    return splitter_folds.SplitterFolds(splitter, labels_and_groups, memory_limit, scratch)


def learn_group_folds(
    fold_count: int, dataset: Dataset, memory_limit: int, scratch: StoreNamespace
) -> FitGenerator[Folds]:
    """Return folds that keep groups together: by hash, or by GroupKFold if a fold would be empty."""
    splitter_folds.check_split_count(fold_count)
    splitter = HashedKFold(fold_count)
    request = AggregateRequest(_count_fold_rows, {"splitter": splitter}, "source")
    head = dataset.get_head()
    fills_folds = len(head) and request.to_monoid(head).value.all()
    if not (fills_folds or (yield request).value.all()):
        splitter = GroupKFold(fold_count)
    return (yield from learn_folds(splitter, dataset, memory_limit, scratch))


def _count_fold_rows(batch: Batch, splitter: HashedKFold) -> Sum:
    assert batch.extras is not None
    folds = splitter.assign(batch.extras.columns[:1])
    return Sum(np.bincount(folds, minlength=splitter.n_splits))
