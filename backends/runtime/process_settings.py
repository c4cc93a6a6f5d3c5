"""Process-wide settings that jobs change temporarily, in any number of overlapping threads."""

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager


class ReferenceCounted:
    """Enters `apply_setting()` for the first concurrent user, and exits it after the last one.

    If each user saved and restored the setting itself, the first to exit would restore it too
    early, and the last would restore the value that the first had set. Calling an instance
    returns a context manager, which is also a decorator.
    """

    def __init__(self, apply_setting: Callable[[], AbstractContextManager[object]]) -> None:
        self._apply_setting = apply_setting
        self._user_count = 0
        self._stack = ExitStack()
        self._create_lock()
        os.register_at_fork(after_in_child=self._create_lock)  # another thread may hold it

    def _create_lock(self) -> None:
        self._lock = threading.Lock()

    @contextmanager
    def __call__(self) -> Iterator[None]:
        with self._lock:
            if not self._user_count:
                self._stack.enter_context(self._apply_setting())
            self._user_count += 1
        try:
            yield
        finally:
            with self._lock:
                self._user_count -= 1
                if not self._user_count:
                    self._stack.close()
