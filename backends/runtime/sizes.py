"""Parsing and formatting of byte sizes."""

import re

from foldwise.backends.errors import FoldwiseError

_PREFIXES = "kmgt"
# pydantic's ByteSize is no replacement: it reads "1,5GB" as 1 byte, and rejects "2G" and "1e9".
_SIZE_PATTERN = r"\s*(\d+(?:\.\d*)?(?:e\+?\d+)?)\s*(?:([kmgt])(i?))?b?\s*"


def parse_size(size: int | str) -> int:
    """Return `size` in bytes. `"1GB"` is 10**9 bytes and `"1GiB"` is 2**30."""
    if not (match := re.fullmatch(_SIZE_PATTERN, str(size).lower())):
        raise FoldwiseError(f'{size!r} is not a size; write it like "512MB" or "2GB".')
    number, prefix, binary = match.groups()
    power = _PREFIXES.index(prefix) + 1 if prefix else 0
    return int(float(number) * (1024 if binary else 1000) ** power)


def format_size(size: float) -> str:
    """Format `size` bytes with a decimal unit, such as `"1.5 GB"`."""
    for unit in ("B", "kB", "MB", "GB"):
        if size < 999.5:
            return f"{size:.3g} {unit}"
        size /= 1000
    return f"{size:,.1f} TB"
