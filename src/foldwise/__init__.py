"""Train and cross-validate scikit-learn pipelines on data larger than memory.

Names are imported on first use, so that `import foldwise` and the command line start quickly.
"""

lazy from foldwise.backends.columnar.batch import Batch
lazy from foldwise.backends.errors import BudgetError, DataError, FoldwiseError, StoreError
lazy from foldwise.flows.api.check_operator import check_operator
lazy from foldwise.flows.api.cross_val_predict import cross_val_predict
lazy from foldwise.flows.api.cross_validation import cross_val_score, cross_validate
lazy from foldwise.flows.api.default_pipeline import default_pipeline
lazy from foldwise.flows.api.evaluate import evaluate
lazy from foldwise.flows.api.explain import Explanation, explain
lazy from foldwise.flows.api.fit import fit
lazy from foldwise.flows.api.learning_curve import learning_curve
lazy from foldwise.flows.api.permutation_importance import permutation_importance
lazy from foldwise.flows.api.predict import predict, transform
lazy from foldwise.flows.api.score import score
lazy from foldwise.flows.api.search import search
lazy from foldwise.flows.api.search_result import SearchResult
lazy from foldwise.flows.api.train_test_split import train_test_split
lazy from foldwise.flows.estimator import OutOfCore
lazy from foldwise.flows.folds.hashed import HashedKFold
lazy from foldwise.flows.reporting.evaluation import Evaluation
lazy from foldwise.flows.reporting.report import Report, last_report
lazy from foldwise.flows.runtime.options import JobOptions
lazy from foldwise.monoids.estimators.bagging import (
    BatchedBaggingClassifier,
    BatchedBaggingRegressor,
)
lazy from foldwise.monoids.estimators.project import Project, categorical
lazy from foldwise.monoids.metrics.fairness import (
    accuracy_and_disparate_impact,
    disparate_impact,
    symmetric_disparate_impact,
)
lazy from foldwise.monoids.monoid import Monoid
lazy from foldwise.monoids.operator import FitContext, FitResult, Operator
lazy from foldwise.monoids.registry import register
lazy from foldwise.monoids.requests import (
    AggregateRequest,
    EpochRequest,
    FitGenerator,
    FullDataRequest,
    ResumableFitRequest,
)
lazy from foldwise.monoids.rowwise import declare_rowwise
lazy from foldwise.selection.imputer import DrawingImputer
lazy from foldwise.selection.recommendation import Recommendation, recommend
lazy from foldwise.selection.study import study
lazy from foldwise.selection.study_results import Study
lazy from foldwise.storage.sources import read
lazy from foldwise.storage.sources.options import ReadOptions
lazy from foldwise.storage.sources.source import Source

__all__ = [
    "AggregateRequest",
    "Batch",
    "BatchedBaggingClassifier",
    "BatchedBaggingRegressor",
    "BudgetError",
    "DataError",
    "DrawingImputer",
    "EpochRequest",
    "Evaluation",
    "Explanation",
    "FitContext",
    "FitGenerator",
    "FitResult",
    "FoldwiseError",
    "FullDataRequest",
    "HashedKFold",
    "JobOptions",
    "Monoid",
    "Operator",
    "OutOfCore",
    "Project",
    "ReadOptions",
    "Recommendation",
    "Report",
    "ResumableFitRequest",
    "SearchResult",
    "Source",
    "StoreError",
    "Study",
    "accuracy_and_disparate_impact",
    "categorical",
    "check_operator",
    "cross_val_predict",
    "cross_val_score",
    "cross_validate",
    "declare_rowwise",
    "default_pipeline",
    "disparate_impact",
    "evaluate",
    "explain",
    "fit",
    "last_report",
    "learning_curve",
    "permutation_importance",
    "predict",
    "read",
    "recommend",
    "register",
    "score",
    "search",
    "study",
    "symmetric_disparate_impact",
    "train_test_split",
    "transform",
]
