"""Detection of a text file's encoding, and decoding to UTF-8."""

import codecs
import io
import re
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import filterfalse, islice
from typing import IO

import pyarrow as pa
lazy import chardet

from foldwise.backends.errors import DataError
from foldwise.storage.sources import limits
from foldwise.storage.sources.formats.listing import File

_SAMPLE_LINES = 100
_NON_ASCII_BYTES = bytes(range(128, 256))
# A byte above "?" can continue a character, and so can the digits of GB18030's four-byte form.
_WORD = re.compile(rb"(?:(?:[\x81-\xfe]\d){2}|[^\t\n\r -?])+")
# chardet gave up to 0.117 to wrong results, such as Mac Latin 2 for a curly apostrophe in cp1252.
_MIN_CONFIDENCE = 0.12
# chardet's default result. Western European words have too few accents to score high.
_DEFAULT_ENCODING = "cp1252"


def detect_encoding(file: File) -> str:
    """Return the codec that chardet finds for `file`, or raise DataError if it is doubtful."""
    with file.open() as stream:
        sample = _select_sample(stream.read(limits.MEGABYTE))
    if not sample:  # ASCII, for which importing chardet would cost more than reading a small file
        return "utf-8"
    result = chardet.detect(sample, prefer_superset=True, compat_names=False)
    if result["encoding"] is None:
        raise DataError(f"{file.label} is not text; pass its format= or its encoding=.")
    encoding = codecs.lookup(result["encoding"]).name
    if result["confidence"] < _MIN_CONFIDENCE and encoding != _DEFAULT_ENCODING:
        word = sample.partition(b"\r")[0][:60]
        choices = " or ".join(
            f"encoding={name!r} if it has {word.decode(name, 'replace')!r}"
            for name in (_DEFAULT_ENCODING, encoding)
        )
        raise DataError(
            f"{file.label} is not UTF-8, and its encoding is ambiguous; pass the right one, "
            f"such as {choices}."
        )
    return encoding.removesuffix("-sig")  # the parsers skip a byte-order mark


def _select_sample(head: bytes) -> bytes:
    """Return the first distinct words of `head` that are not ASCII, one per line.

    chardet scores pairs of bytes, so numbers, English names and repeated labels would mislead it.
    """
    if b"\0" in head[:4] or head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return head  # UTF-16 and UTF-32 cannot be split at a byte
    if len(head) == limits.MEGABYTE:
        head = head.rstrip(_NON_ASCII_BYTES)  # it can end inside a character
    lines = () if head.isascii() else filterfalse(bytes.isascii, io.BytesIO(head))
    words = _WORD.findall(b"".join(islice(lines, _SAMPLE_LINES)))
    return b"".join(word + b"\r\n" for word in dict.fromkeys(words) if not word.isascii())


@contextmanager
def open_as_utf8(file: File, encoding: str) -> Iterator[IO[bytes]]:
    with file.open() as stream:
        if encoding == "utf-8":
            yield stream
        else:
            yield pa.transcoding_input_stream(pa.input_stream(stream), encoding, "utf-8")
