"""The file format of one stored result: named parts, each with its own checksum.

    length of the header (8 bytes) | its checksum (8 bytes) | header (JSON) | buffers

A reader can fetch a subset of the parts, such as a few columns of a batch.
"""

import json
import struct
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import xxhash

from foldwise.backends.errors import StoreError
from foldwise.storage.serialization.codec import CorruptEntryError, decode, encode
from foldwise.storage.serialization.column_groups import group_columns, split_groups

type Parts = dict[str, Any]
#: Returns the bytes of each `(start, end)` range, truncated at the end of the file.
type Fetch = Callable[[Sequence[tuple[int, int]]], list[bytes]]

_PREFIX = struct.Struct("<QQ")
_ALIGNMENT = 8
_MAX_HEADER_BYTES = 1 << 28
_MAX_OFFSET = 1 << 48


def pack(key: str, parts: Mapping[str, Any]) -> list[bytes | memoryview]:
    """Serialize `parts` as the entry `key`, and return the buffers to write in order."""
    body: list[bytes | memoryview] = []
    index = {}
    offset = 0
    parts, groups = group_columns(parts)
    for name, value in parts.items():
        buffers: list[memoryview] = []
        descriptor = encode(value, buffers, _get_signing_context(key, name))
        chunks = [chunk for data in buffers for chunk in (data, bytes(-len(data) % _ALIGNMENT))]
        checksum = xxhash.xxh3_64()
        for chunk in chunks:
            checksum.update(chunk)
        length = sum(map(len, chunks))
        index[name] = [offset, length, checksum.intdigest(), list(map(len, buffers)), descriptor]
        body += chunks
        offset += length
    header = json.dumps([key, index, *groups], separators=(",", ":")).encode()
    return [_PREFIX.pack(len(header), xxhash.xxh3_64_intdigest(header)), header, *body]


def unpack(key: str, prefix: bytes, fetch: Fetch, names: Iterable[str] | None) -> Parts | None:
    """Return the parts `names` of an entry (all, if None), or None if it is missing or corrupt.

    Parts in the same column group are returned too. `prefix` holds the bytes that were already
    read.
    """

    def read(ranges: Sequence[tuple[int, int]]) -> list[bytes]:
        unread = [(start, end) for start, end in ranges if end > max(len(prefix), start)]
        fetched = dict(zip(unread, fetch(unread), strict=True))
        return [fetched.get((start, end), prefix[start:end]) for start, end in ranges]

    try:
        return _unpack(key, prefix, read, names) if prefix else None
    except StoreError, MemoryError:
        raise
    except Exception:  # a checksum is no signature, so the header may contain anything
        return None


def _unpack(key: str, prefix: bytes, read: Fetch, names: Iterable[str] | None) -> Parts:
    header_length, header_checksum = _PREFIX.unpack_from(prefix)
    if header_length > _MAX_HEADER_BYTES:
        raise CorruptEntryError
    offset = _PREFIX.size + header_length
    header = _verify_checksum(read([(_PREFIX.size, offset)])[0], header_checksum)
    stored_key, index, *groups = json.loads(header)
    group_names = {name: group[0] for group in groups for name in group}
    requested = index if names is None else {group_names.get(name, name) for name in names}
    names = sorted(requested, key=lambda name: index[name][0])
    ranges = [(offset + index[name][0], offset + sum(index[name][:2])) for name in names]
    in_bounds = (type(end) is int and offset <= start <= end < _MAX_OFFSET for start, end in ranges)
    if stored_key != key or not all(in_bounds):
        raise CorruptEntryError
    parts = {}
    for name, content in zip(names, read(ranges), strict=True):
        _, length, checksum, sizes, descriptor = index[name]
        if len(content) != length:
            raise CorruptEntryError
        data = memoryview(_verify_checksum(content, checksum))
        buffers = []
        for size in sizes:
            buffers.append(data[:size])
            data = data[size + -size % _ALIGNMENT :]
        parts[name] = decode(descriptor, iter(buffers), _get_signing_context(key, name))
    return split_groups(parts, groups)


def _get_signing_context(key: str, name: str) -> str:
    return ascii((key, name))


def _verify_checksum(data: bytes, checksum: int) -> bytes:
    if xxhash.xxh3_64_intdigest(data) != checksum:
        raise CorruptEntryError
    return data
