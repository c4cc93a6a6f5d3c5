"""Large values as pickles that are stored in chunks, so that no full copy is ever in memory.

The entry under the value's key holds the ID of the write and the size. Chunks are signed entries.
"""

import io
import uuid
from typing import Any

from foldwise.backends.errors import StoreError
from foldwise.backends.runtime import pickling
from foldwise.backends.runtime.cancellation import check_cancelled
from foldwise.storage.hashing.keys import combine_keys
from foldwise.storage.store.store import EntryRef, StoreNamespace

_CHUNK_SIZE = 4 << 20


def put_chunked(namespace: StoreNamespace, key: str, value: Any) -> EntryRef:
    """Store `value`, unless it cannot be pickled."""
    write_id = uuid.uuid4().hex
    chunks = _ChunkFile(namespace, combine_keys(key, write_id))
    try:
        with io.BufferedWriter(chunks, _CHUNK_SIZE) as file:
            pickling.dump(value, file)
    except pickling.PICKLING_ERRORS:
        return EntryRef(key, 0)
    namespace.put(key, (write_id, chunks.size))
    return EntryRef(key, chunks.size)


def get_chunked(namespace: StoreNamespace, key: str, max_size: int) -> Any:
    """Return the stored value, or None if it is missing, corrupt or above `max_size` bytes."""
    match namespace.get(key):
        case (str(write_id), int(size)) if size <= max_size:
            try:
                chunks = _ChunkFile(namespace, combine_keys(key, write_id))
                return pickling.load(io.BufferedReader(chunks))
            except StoreError, MemoryError:
                raise
            except Exception:  # an evicted chunk, or a class that can no longer be imported
                return None
    return None


class _ChunkFile(io.RawIOBase):
    """A sequential file whose chunks are entries. It ends at the first entry that is missing."""

    def __init__(self, namespace: StoreNamespace, key: str) -> None:
        self._namespace, self._key = namespace, key
        self._chunk_count = self.size = 0
        self._unread = io.BytesIO()

    def readable(self) -> bool:
        return True

    def writable(self) -> bool:
        return True

    def write(self, buffer: Any) -> int:
        chunk = bytes(memoryview(buffer)[:_CHUNK_SIZE])
        self._namespace.put(self._generate_key(), chunk)
        self.size += len(chunk)
        return len(chunk)

    def readinto(self, buffer: Any) -> int:
        if count := self._unread.readinto(buffer):
            return count
        chunk = self._namespace.get(self._generate_key())
        self._unread = io.BytesIO(chunk if isinstance(chunk, bytes) else b"")
        return self._unread.readinto(buffer)

    def _generate_key(self) -> str:
        check_cancelled()
        self._chunk_count += 1
        return combine_keys(self._key, self._chunk_count)
