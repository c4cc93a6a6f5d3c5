"""The paper's preprocessors and classifiers by abbreviation, with default parameters."""

from typing import Any

from sklearn.base import clone
from sklearn.cluster import FeatureAgglomeration
from sklearn.decomposition import PCA, FastICA
from sklearn.ensemble import RandomForestClassifier
from sklearn.feature_selection import SelectPercentile
from sklearn.kernel_approximation import RBFSampler
from sklearn.linear_model import LogisticRegression, Perceptron
from sklearn.naive_bayes import GaussianNB
from sklearn.neighbors import KNeighborsClassifier
from sklearn.preprocessing import MinMaxScaler, PolynomialFeatures, StandardScaler
from sklearn.svm import SVC

PREPROCESSORS: dict[str, type] = {
    "MMS": MinMaxScaler,
    "SS": StandardScaler,
    "SP": SelectPercentile,
    "PCA": PCA,
    "ICA": FastICA,
    "FA": FeatureAgglomeration,
    "PF": PolynomialFeatures,
    "RBFS": RBFSampler,
}
CLASSIFIERS: dict[str, type] = {
    "RFC": RandomForestClassifier,
    "LR": LogisticRegression,
    "KNN": KNeighborsClassifier,
    "Per": Perceptron,
    "SVC": SVC,
    "GNB": GaussianNB,
}
NONE = "none"
#: The order of every array with an entry per choice. Index 0 is the baseline.
CHOICES = (NONE, *PREPROCESSORS)


def make_preprocessor(choice: str, seed: int) -> Any:
    return None if choice == NONE else clone_with_seed(PREPROCESSORS[choice](), seed)


def get_display_name(choice: str) -> str:
    return NONE if choice == NONE else PREPROCESSORS[choice].__name__


def clone_with_seed(estimator: Any, seed: int) -> Any:
    """Return a clone of `estimator` in which every unset `random_state` is `seed`."""
    unset = [name for name, value in estimator.get_params().items() if value is None]
    seeds = {name: seed for name in unset if name.rpartition("__")[2] == "random_state"}
    return clone(estimator).set_params(**seeds)


def estimate_output_width(choice: str, width: int) -> int:
    """Return an upper bound on the output columns of `choice` for `width` input columns."""
    widths = {"SP": width // 10 + 1, "FA": 2, "PF": (width + 1) * (width + 2) // 2, "RBFS": 100}
    return widths.get(choice, width)
