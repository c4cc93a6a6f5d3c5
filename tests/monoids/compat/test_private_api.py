"""Tests of the modules that wrap other libraries' private APIs."""

import importlib
import pkgutil
import subprocess
import sys

import pytest
from sklearn.cluster import MiniBatchKMeans
from sklearn.preprocessing import OneHotEncoder

from foldwise.monoids.compat import check_attributes, override_methods, sklearn


@pytest.mark.parametrize("library", ["category_encoders", "lightgbm", "sklearn", "xgboost"])
def test_private_imports_resolve(library):
    pytest.importorskip(library)
    module = importlib.import_module(f"foldwise.monoids.compat.{library}")
    for name in getattr(module, "__all__", ()):
        assert getattr(module, name) is not None


@pytest.mark.parametrize("path", sklearn.PRIVATE_ATTRIBUTES)
def test_sklearn_private_attributes_exist(path):
    pkgutil.resolve_name(path)
    check_attributes({path: sklearn.PRIVATE_ATTRIBUTES[path]})


def test_missing_attribute_raises_with_name(monkeypatch):
    monkeypatch.delattr(MiniBatchKMeans, "_random_reassign")
    with pytest.raises(ImportError, match=r"MiniBatchKMeans\._random_reassign, which sklearn"):
        check_attributes(sklearn.PRIVATE_ATTRIBUTES)


def test_override_of_missing_method_raises():
    with (
        pytest.raises(ImportError, match=r"OneHotEncoder\._removed"),
        override_methods(OneHotEncoder(), {"_removed": print}),
    ):
        pass


def test_override_ends_after_error():
    encoder = OneHotEncoder()
    with pytest.raises(KeyError), override_methods(encoder, {"_fit": print}):
        assert encoder._fit is print
        raise KeyError
    assert "_fit" not in vars(encoder)


def test_import_loads_only_requested_subpackage():
    code = (
        "import sys; from foldwise.monoids.compat.sklearn import safe_min; "
        "sys.exit('sklearn.neural_network' in sys.modules or 'sklearn.impute' not in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
