"""Pickling of large models to and from a file, without a second copy of the model in memory.

A scikit-learn tree copies the arrays of its pickled state, and an unpickler keeps all that it has
read until it returns. So the first pickle in the file has empty trees, and each state follows in a
pickle of its own.
"""

import io
import pickle
import types
from collections.abc import Sequence
from contextlib import suppress
from typing import IO, Any

#: What `dump` raises for an object that cannot be pickled.
PICKLING_ERRORS = (pickle.PicklingError, TypeError, AttributeError, RecursionError)


def dump(value: Any, file: IO[bytes], definitions: Sequence[Any] = ()) -> None:
    """Pickle `value` to `file`. The objects in `definitions` are written as their indices."""
    indices = {id(definition): index for index, definition in enumerate(definitions)}
    trees: list[Any] = []

    class Pickler(pickle.Pickler):
        def persistent_id(self, item: Any) -> int | None:
            return indices.get(id(item))

        def reducer_override(self, item: Any) -> Any:
            if (type(item).__module__, type(item).__name__) != ("sklearn.tree._tree", "Tree"):
                return NotImplemented
            trees.append(item)
            return item.__reduce__()[:2]

    # `trees` is complete by the time that the pickler reaches it.
    Pickler(file, pickle.HIGHEST_PROTOCOL).dump((value, trees))
    for tree in trees:
        pickle.dump(tree.__getstate__(), file, pickle.HIGHEST_PROTOCOL)


def load(file: IO[bytes], definitions: Sequence[Any] = ()) -> Any:
    """Read what `dump` wrote with the same `definitions`."""

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, index: int) -> Any:
            return definitions[index]

    value, trees = Unpickler(file).load()
    for tree in trees:
        tree.__setstate__(pickle.load(file))
    return value


def find_definitions(value: Any) -> list[Any]:
    """Return the functions and classes in `value`, including lambdas and local classes."""
    definitions = []

    class Pickler(pickle.Pickler):
        def persistent_id(self, item: Any) -> int | None:
            if not isinstance(item, type | types.FunctionType):
                return None
            definitions.append(item)
            return 0

    with suppress(*PICKLING_ERRORS):
        Pickler(io.BytesIO(), pickle.HIGHEST_PROTOCOL, buffer_callback=lambda _: None).dump(value)
    return definitions
