"""Classification of file names: format, compression, hidden files and documentation."""

import posixpath
import re
from collections.abc import Collection, Sequence

from foldwise.storage.remote.urls import redact

FORMATS = {
    **dict.fromkeys((".csv", ".tsv", ".tab", ".psv"), "csv"),
    **dict.fromkeys((".parquet", ".pq", ".parq"), "parquet"),
    **dict.fromkeys((".arrow", ".arrows", ".feather", ".ipc"), "arrow"),
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), "jsonl"),
}
COMPRESSIONS = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd", ".zstd": "zstd", ".xz": "xz"}
_DOCUMENT_EXTENSIONS = (".md", ".rst", ".pdf", ".html", ".crc", ".yaml", ".yml", ".names")
_DOCUMENT_NAME = re.compile(r"(?i)(readme|licen[cs]e)(\.txt)?")
_METADATA_NAME = re.compile(
    r"(?i)_?(manifest|metadata|schema|datapackage|dataset[-_](info|metadata)|state"
    r"|notes?|notice|description|codebook|citation|changelog)\.(json|txt)"
)
_HIDDEN_NAME = re.compile(
    r"(\.|~\$)[^=]*"  # hidden by the operating system; Office's lock files
    r"|_SUCCESS|_(common_)?metadata|_(started|committed)_\w+|.*_\$folder\$"  # Hadoop and Spark
    r"|_temporary|_spark_metadata|_delta_log|_foldwise|__MACOSX|__pycache__"
)


def split_extensions(path: str) -> tuple[str, str | None]:
    """Return the format extension of `path`, and its compression codec or None."""
    stem, extension = posixpath.splitext(redact(path).lower())
    if extension in COMPRESSIONS:
        return posixpath.splitext(stem)[1], COMPRESSIONS[extension]
    return extension, None


def is_hidden(name: str) -> bool:
    """Return whether `name` is a hidden file or directory, or metadata of a known writer."""
    return bool(_HIDDEN_NAME.fullmatch(name))


def find_documents(names: Collection[str]) -> set[str]:
    """Return the documentation and metadata files among the file `names` of one data set.

    A name such as metadata.json counts only if the data files have another extension. An ambiguous
    name is read as data, so that it adds its rows or raises an error.
    """
    extensions = {name: split_extensions(name)[0] for name in names}
    has_other_format = not (FORMATS.keys() - {".json"}).isdisjoint(extensions.values())
    documents = {name for name in names if extensions[name] in _DOCUMENT_EXTENSIONS}
    metadata_names = filter(_METADATA_NAME.fullmatch, names) if has_other_format else ()
    return documents.union(filter(_DOCUMENT_NAME.fullmatch, names), metadata_names)


def get_natural_sort_key(names: Sequence[str]) -> tuple[str, str]:
    """Order paths, given as components, as text. Runs of digits compare as numbers."""
    path = "/".join(names)
    return re.sub("0*([0-9]+)", lambda match: f"0{chr(len(match[1]))}{match[1]}", path), path
