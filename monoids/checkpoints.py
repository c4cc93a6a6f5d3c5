"""Intermediate results of a long fit, which a resumed job loads instead of computing."""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from foldwise.storage.hashing.keys import combine_keys
from foldwise.storage.store.chunked import get_chunked, put_chunked
from foldwise.storage.store.store import StoreNamespace


@dataclass(frozen=True)
class Checkpoints:
    """Named values other than None, under `key`. Without a `namespace`, nothing is saved."""

    namespace: StoreNamespace | None = None
    key: str = ""

    def get_scope(self, name: str) -> Checkpoints:
        return Checkpoints(self.namespace, combine_keys(self.key, name))

    def load(self, name: str) -> Any:
        """Return the value that was saved under `name`, or None."""
        key = combine_keys(self.key, name)
        return self.namespace and get_chunked(self.namespace, key, sys.maxsize)

    def save[T](self, name: str, value: T) -> T:
        if self.namespace:
            put_chunked(self.namespace, combine_keys(self.key, name), value)
        return value

    def compute[T](self, name: str, function: Callable[..., T], *arguments: Any) -> T:
        """Return the saved value, or else save and return `function(*arguments)`."""
        value: T | None = self.load(name)
        return self.save(name, function(*arguments)) if value is None else value
