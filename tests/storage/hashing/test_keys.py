import importlib
import os
import subprocess
import sys
import textwrap
import threading

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from foldwise.storage.hashing import package_versions
from foldwise.storage.hashing.keys import compute_fingerprint, compute_lenient_fingerprint

PRELUDE = """
import abc, collections, dataclasses, enum, functools, types
import numpy as np, scipy.special
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.linear_model import Ridge
from sklearn.preprocessing import FunctionTransformer
from sklearn.utils.metaestimators import available_if
"""
# Each defines `value`, whose behavior depends on the number that replaces NUMBER.
PROGRAMS = {
    "body": "def value(x): return x + NUMBER",
    "default": "def value(x, y=NUMBER): return x + y",
    "keyword default": "def value(x, *, y=NUMBER): return x + y",
    "global": "scale = NUMBER\ndef value(x): return [scale * each for each in x]",
    "helper": "def helper(): return NUMBER\ndef value(x): return helper() + value(x)",
    "closure": "value = (lambda scale: lambda x: scale * x)(NUMBER)",
    "empty cell": "def make():\n  f = lambda: NUMBER or late\n  return f\n  late = 0\nvalue = make()",
    "function attribute": "def value(): return value.scale\nvalue.scale = NUMBER",
    "query": "limit = NUMBER\ndef value(frame): return frame.query('x > @limit')",
    "partial": "value = functools.partial(np.round, decimals=NUMBER)",
    "cached": "@functools.cache\ndef value(): return NUMBER",
    "vectorized": "value = np.vectorize(abs, otypes=[[0, int, float][NUMBER]]); value([1])",
    "ufunc": "value = lambda x: scipy.special.expit(np.log1p(np.mean(x))) * NUMBER",
    "bound": "value = types.MethodType(lambda self: NUMBER, Ridge())",
    "parameter": "value = Ridge(alpha=NUMBER)",
    "set": "def value(x): return x in {'a', 'b', 'c', 'NUMBER'}",
    "set of functions": "def other(): return value, NUMBER\nvalue = {other, abs, 'a'}",
    "class attribute": "class value: max_request = NUMBER",
    "static call": "class value: __call__ = staticmethod(lambda: NUMBER)",
    "base": "class Base:\n  def f(self): return NUMBER\nclass value(Base): pass",
    "metaclass": "class Meta(type):\n  def f(cls): return NUMBER\nclass value(metaclass=Meta): pass",
    "made class": "value = types.new_class('C', (), {}, lambda space: space.update(x=NUMBER))",
    "setter": "class value: x = property(None, lambda self, x: NUMBER)",
    "dataclass": "@dataclasses.dataclass\nclass Plain: x: int = NUMBER\nvalue = Plain",
    "generic class": "class value[T]: x = NUMBER",
    "generic function": "def value[T](x: T) -> T: return x * NUMBER",
    "frozen dictionary": "value = frozendict(a=lambda: NUMBER)",
    "named tuple": "value = collections.namedtuple('Pair', 'a b', defaults=[NUMBER])",
    "enumeration": "class Size(enum.Enum): ONE = [NUMBER]\nvalue = Size.ONE",
    "decorator object": """
        class Scaled:
            def __init__(self, function, scale):
                functools.update_wrapper(self, function)
                self.scale = scale
        value = Scaled(abs, NUMBER)
    """,
    "wrapper of a library's": "value = functools.wraps(np.isscalar)(lambda x: NUMBER)",
    "estimator": """
        class Own(TransformerMixin, BaseEstimator, abc.ABC):
            def fit(self, X, y=None, sample_weight=None): return super().__repr__()
            def transform(self, X): return X * NUMBER
            def get_feature_names_out(self, names=None): return names
            @available_if(lambda self: True)
            def predict(self, X): return X
        value = Own().set_output(transform="pandas")
    """,
    "mask": "value = np.ma.array([1, 2, 3], mask=np.arange(3) == NUMBER)",
    "long array": "value = np.zeros(10_000); value[5000] = NUMBER",
}


def load(program, number):
    scope = {"__name__": "users"}
    exec(PRELUDE + textwrap.dedent(program).replace("NUMBER", str(number)), scope)
    return scope["value"]


def compute_all_keys():
    return [compute_fingerprint(load(program, 1)) for program in PROGRAMS.values()]


@pytest.mark.parametrize("program", PROGRAMS.values(), ids=list(PROGRAMS))
def test_key_depends_on_behavior(program):
    first, repeated, other = (compute_fingerprint(load(program, number)) for number in (1, 1, 2))
    assert first == repeated != other


def test_keys_equal_across_processes():
    script = f"import runpy; print(runpy.run_path({__file__!r})['compute_all_keys']())"
    environment = os.environ | {"PYTHONHASHSEED": "7"}
    output = subprocess.check_output([sys.executable, "-c", script], env=environment, text=True)
    assert output.strip() == str(compute_all_keys())


def test_similar_values_have_distinct_keys():
    values = [
        *(1, 1.0, True, "1", b"1", (1,), [1], {1}, {1: None}, None, "None", 0.0, -0.0),
        *(np.int64(1), np.int32(1), np.array(1), np.array([1]), np.array([[1]])),
        *(np.array(["1"]), np.array(["1"], object), np.array(["\ud800"], object)),
        *(pd.Series([1]), pd.Series([1], index=[1]), pa.array([1]), pa.array([1, None])),
        *(((1,), 2), (1, (2,)), {"a": 1, "b": 2}, {"b": 2, "a": 1}, slice(1), slice(2)),
        *(lambda x, y: 0, lambda x, *y: 0, lambda x, *, y: 0),
    ]
    keys = list(map(compute_fingerprint, values))
    assert len(set(keys)) == len(values)
    assert keys == list(map(compute_fingerprint, values))


class Unpicklable:
    def __reduce__(self):
        raise RuntimeError


@pytest.mark.parametrize(
    "value",
    [threading.Lock(), Unpicklable(), np.frompyfunc(lambda x: x, 1, 1), lambda: globals()["scale"]],
)
def test_undecomposable_value_gets_random_key(value):
    assert compute_fingerprint(value) != compute_fingerprint(value)
    assert (
        compute_lenient_fingerprint(value, 1)
        == compute_lenient_fingerprint(value, 1)
        != compute_lenient_fingerprint(value, 2)
    )


def test_shared_functions_hashed_once():
    """Walking every path through these would take 2**40 steps."""
    layers = (f"def {x}{n + 1}(): return a{n}() + b{n}()" for n in range(40) for x in "ab")
    program = "\n".join(["a0 = b0 = lambda: NUMBER", *layers, "value = a40"])
    assert compute_fingerprint(load(program, 1)) == compute_fingerprint(load(program, 1))


@pytest.fixture
def compute_key_with_files(tmp_path, monkeypatch):
    """A function that writes `files`, imports `helpers` again and returns the key of `program`."""
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def compute_key(program, directory, files):
        for name, text in files.items():
            (tmp_path / directory / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / directory / name).write_text(text)
        monkeypatch.syspath_prepend(tmp_path / directory)
        importlib.invalidate_caches()
        package_versions.get_package_version.cache_clear()
        package_versions._hash_direct_installs.cache_clear()
        try:
            return compute_fingerprint(load(program, 0))
        finally:
            sys.modules.pop("helpers")

    return compute_key


@pytest.mark.parametrize(
    "program",
    [
        "import helpers\ndef value(): return helpers.scale()",
        "lazy from helpers import scale\ndef value(): return scale()",
        "def value():\n  import helpers\n  return helpers.scale()",
        "def value():\n  from helpers import scale\n  return scale()",
    ],
)
def test_key_depends_on_user_modules(compute_key_with_files, program):
    files = ({"helpers.py": f"def scale(): return {number}"} for number in (1, 1, 2))
    first, repeated, other = (
        compute_key_with_files(program, "project", contents) for contents in files
    )
    assert first == repeated != other


def test_resolving_lazy_import_preserves_key():
    function = load("lazy from math import tau\ndef value(): return tau", 0)
    before = compute_fingerprint(function)
    assert function() > 6
    assert compute_fingerprint(function) == before


def test_key_depends_on_library_version(compute_key_with_files):
    files = ({"helpers.py": f"__version__ = '{n}'\ndef value(): pass"} for n in (1, 1, 2))
    first, repeated, other = (
        compute_key_with_files("from helpers import value", "site-packages", f) for f in files
    )
    assert first == repeated != other


def test_key_changes_on_reinstall_with_same_version(compute_key_with_files):
    def compute_key(checksum):
        files = {
            "helpers.py": "__version__ = '0.1'\ndef value(): pass",
            "helpers-0.1.dist-info/direct_url.json": "{}",
            "helpers-0.1.dist-info/RECORD": f"helpers.py,sha256={checksum},1",
        }
        return compute_key_with_files("from helpers import value", "site-packages", files)

    assert compute_key("a") == compute_key("a") != compute_key("b")


def test_densely_linked_objects_hash_by_value():
    def make_graph(last_value):
        nodes = [[value] for value in (*range(39), last_value)]
        for node in nodes:  # the number of paths through them is 40 factorial
            node.extend(nodes)
        return nodes[0]

    assert compute_fingerprint(make_graph(0)) == compute_fingerprint(make_graph(0))
    assert compute_fingerprint(make_graph(0)) != compute_fingerprint(make_graph(1))
