"""Operators for OrdinalEncoder, OneHotEncoder, BinaryEncoder, BaseNEncoder and CountEncoder."""

import math
from collections.abc import Hashable
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, Self

import category_encoders as library
import pandas as pd

from foldwise.monoids.compat import MethodOverrides
from foldwise.monoids.operators.category_encoders.encoder import CategoryEncoderOperator, DummyData
from foldwise.monoids.registry import register


@register(library.OrdinalEncoder)
class OrdinalEncoderOperator(CategoryEncoderOperator):
    """Codes are assigned in order of first appearance in the full data set."""


@register(library.OneHotEncoder)
class OneHotEncoderOperator(CategoryEncoderOperator):
    """The fitted encoder stores a square table per column, which counts against the budget."""

    def estimate_output_width(self, count: int) -> int:
        return count


@register(library.BaseNEncoder, library.BinaryEncoder)
class BaseNEncoderOperator(CategoryEncoderOperator):
    """Codes are assigned in order of first appearance in the full data set."""

    def estimate_output_width(self, count: int) -> int:
        base = self.estimator.base
        return math.ceil(math.log(count + 2, base)) if base > 1 else count


@register(library.CountEncoder)
class CountEncoderOperator(CategoryEncoderOperator):
    def make_method_overrides(self, fitted: Any, dummy: DummyData) -> MethodOverrides:
        count = fitted._fit_count_encode
        return {"_fit_count_encode": lambda X, y: count(_FrameProxy(X, dummy), y)}


@dataclass(frozen=True)
class _FrameProxy:
    """Replaces the frame that CountEncoder reads, and reports the counts of the full data."""

    frame: pd.DataFrame
    dummy: DummyData

    @property
    def shape(self) -> tuple[int, int]:
        return self.dummy.row_count, self.frame.shape[1]

    def copy(self, deep: bool) -> Self:
        return self

    def __getitem__(self, name: Hashable) -> SimpleNamespace:
        counts = self.dummy.count_values(self.frame[name])
        proportions = (counts / self.dummy.row_count).rename("proportion")
        return SimpleNamespace(value_counts=lambda normalize: proportions if normalize else counts)
