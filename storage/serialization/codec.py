"""Serialization of values as a JSON descriptor and raw buffers. Every pickle is signed."""

import dataclasses
import hashlib
import hmac
import io
import os
from collections.abc import Iterator
from typing import Any

import joblib
import numpy as np
import pyarrow as pa
from scipy import sparse

from foldwise.backends.columnar.batch import Batch
from foldwise.backends.columnar.columns import DictionaryColumn
from foldwise.backends.columnar.features import BlockMatrix
from foldwise.backends.columnar.table import Table
from foldwise.backends.runtime.pickling import PICKLING_ERRORS
from foldwise.storage.home import get_secret
from foldwise.storage.serialization.packing import PackedDecimals, downcast_integers, pack_decimals

_CONTAINERS: dict[str, Any] = {"tuple": tuple, "list": list, "dict": dict}
_DATACLASSES: dict[str, Any] = {}


class CorruptEntryError(Exception):
    """An entry is malformed, or its checksum or signature does not match."""


class SerializationError(Exception):
    """A value contains an object that cannot be pickled."""


def register_dataclass[T](cls: type[T]) -> type[T]:
    """Register a dataclass to be stored field by field instead of pickled."""
    _DATACLASSES[_get_class_name(cls)] = cls
    return cls


def encode(value: Any, buffers: list[memoryview], context: str = "") -> Any:
    """Return the JSON descriptor of `value`, and append its binary data to `buffers`.

    A pickle's signature covers `context`, so it decodes only with the same `context`.
    """
    cls = type(value)
    if value is None or cls in (bool, int, float, str):
        return value
    if cls in _CONTAINERS.values():
        items = value.items() if cls is dict else value
        return [cls.__name__, [encode(item, buffers, context) for item in items]]
    if cls is np.ndarray and (decimals := pack_decimals(value)):
        return ["decimals", encode(tuple(decimals), buffers, context)]
    if (cls is np.ndarray or isinstance(value, np.generic)) and value.dtype.kind in "biufcmMSU":
        order = "F" if value.flags.fnc else "C"
        packed = downcast_integers(np.ravel(value, order))  # type: ignore[call-overload]
        buffers.append(packed.view(np.uint8).data)
        shape = value.shape if cls is np.ndarray else None
        return ["numpy", packed.dtype.str, value.dtype.str, shape, order]
    if isinstance(value, pa.Array):
        sink = pa.BufferOutputStream()
        batch = pa.record_batch([value], [""])
        with pa.ipc.new_stream(sink, batch.schema) as writer:
            writer.write_batch(batch)
        buffers.append(memoryview(sink.getvalue()).cast("B"))
        return ["arrow"]
    if cls in (sparse.csr_matrix, sparse.csr_array):
        arrays = (value.data, value.indices, value.indptr)
        return [cls.__name__, encode(arrays, buffers, context), list(map(int, value.shape))]
    if _DATACLASSES.get(name := _get_class_name(cls)) is cls:
        fields = (getattr(value, field.name) for field in dataclasses.fields(cls))
        return ["dataclass", name, [encode(field, buffers, context) for field in fields]]
    file = io.BytesIO()
    try:
        joblib.dump(value, file)
    except PICKLING_ERRORS as error:
        raise SerializationError from error
    buffers.append(memoryview(file.getvalue()))
    return ["signed", _sign(buffers[-1], context)]


def decode(descriptor: Any, buffers: Iterator[memoryview], context: str = "") -> Any:
    """Invert `encode`. Arrays are read-only views of `buffers` where possible."""
    match descriptor:
        case [str(name), items] if name in _CONTAINERS:
            return _CONTAINERS[name](decode(item, buffers, context) for item in items)
        case ["numpy", packed, dtype, shape, order]:
            if packed != dtype and np.dtype(dtype).kind != "i":  # only integers are downcast
                raise CorruptEntryError
            flat = np.frombuffer(next(buffers), packed).astype(dtype, copy=False)
            return flat[0] if shape is None else flat.reshape(shape, order=order)
        case ["decimals", arrays]:
            return PackedDecimals(*decode(arrays, buffers, context)).to_floats()
        case ["arrow"]:
            array = pa.ipc.open_stream(pa.py_buffer(next(buffers))).read_next_batch().column(0)
            array.validate(full=True)
            return array
        case ["csr_matrix" | "csr_array" as class_name, arrays, shape]:
            data, indices, indptr = decode(arrays, buffers, context)
            matrix = getattr(sparse, class_name)((data, indices, indptr), tuple(shape), copy=True)
            matrix.check_format()  # SciPy's kernels do not check the indices
            return matrix
        case ["dataclass", name, fields] if name in _DATACLASSES:
            return _DATACLASSES[name](*(decode(field, buffers, context) for field in fields))
        case ["signed", signature]:
            pickled = next(buffers)
            if not hmac.compare_digest(signature, _sign(pickled, context)):
                raise CorruptEntryError
            return joblib.load(io.BytesIO(pickled))
        case list() | dict():
            raise CorruptEntryError
    return descriptor


def _get_class_name(cls: type) -> str:
    return f"{cls.__module__}.{cls.__qualname__}"


def _sign(pickled: memoryview, context: str) -> str:
    key = os.environ.get("FOLDWISE_SIGNING_KEY") or get_secret("signing-key")
    context_key = hmac.digest(key.encode(), context.encode(), hashlib.sha256)
    return hmac.new(context_key, pickled, hashlib.sha256).hexdigest()


for _class in (Batch, DictionaryColumn, BlockMatrix, Table):
    register_dataclass(_class)
