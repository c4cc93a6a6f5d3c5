"""Indexed access to items that are generated sequentially, such as slices of a compressed file."""

import os
import threading
from collections import OrderedDict
from collections.abc import Callable, Generator, Hashable, Iterator
from contextlib import contextmanager

# Workers request indices in nearly increasing order, out of order by at most their number.
MAX_WINDOW_SIZE = min(os.cpu_count() or 1, 16) + 2
_MAX_OPEN_CURSORS = max(3, MAX_WINDOW_SIZE // 2)


class _Cursor[T]:
    def __init__(self, generate: Callable[[], Generator[T]]) -> None:
        self._generate, self._items, self._position = generate, generate(), 0
        self._buffered: dict[int, T] = {}
        self._lock = threading.Lock()

    def get(self, index: int, window_size: int) -> T:
        with self._lock:
            if index < self._position and index not in self._buffered:
                self._reset()
            try:
                while self._position <= index:
                    self._buffered[self._position] = next(self._items)
                    self._buffered.pop(self._position - window_size, None)
                    self._position += 1
            except BaseException:
                self._reset()  # a generator cannot resume after an exception
                raise
            return self._buffered.pop(index)

    def _reset(self) -> None:
        self._items.close()
        self._items, self._position, self._buffered = self._generate(), 0, {}


class CursorCache[T]:
    """An LRU cache of open generators, each at its current position."""

    def __init__(self) -> None:
        self._cursors: OrderedDict[Hashable, _Cursor[T]] = OrderedDict()
        self.window_size = MAX_WINDOW_SIZE
        self._lock = threading.Lock()

    def get(self, key: Hashable, generate: Callable[[], Generator[T]], index: int) -> T:
        """Return item `index` of the sequence `key`, which `generate` yields from the start."""
        with self._lock:
            cursor = self._cursors.setdefault(key, _Cursor(generate))
            self._cursors.move_to_end(key)
            if len(self._cursors) > _MAX_OPEN_CURSORS:
                self._cursors.popitem(last=False)
        return cursor.get(index, self.window_size)

    @contextmanager
    def use_single_reader(self) -> Iterator[None]:
        """Disable buffering for one sequential reader, and clear the cache before and after."""
        self._cursors.clear()
        previous_size, self.window_size = self.window_size, 1
        try:
            yield
        finally:
            self.window_size = previous_size
            self._cursors.clear()
