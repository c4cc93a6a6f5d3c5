"""The partial-transform regime: every step is trained up to a batch before the next is scanned."""

from foldwise.flows.partial_transform.learning_curve import LearningCurveConfig
from foldwise.flows.partial_transform.trainer import PartialTransformTrainer

__all__ = ["LearningCurveConfig", "PartialTransformTrainer"]
