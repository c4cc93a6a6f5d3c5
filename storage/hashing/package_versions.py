"""The version of the installed library that a module belongs to."""

import functools
import importlib.metadata
import sys
import sysconfig
from importlib.machinery import EXTENSION_SUFFIXES
from pathlib import Path
from typing import Any

import xxhash

_SITE_DIRECTORIES = ("site-packages", "dist-packages")


@functools.cache
def get_package_version(module: str | None) -> str | None:
    """Return the version of the library that contains `module`, or None for user code."""
    package = (module or "__main__").partition(".")[0]
    if package == "foldwise":
        return "foldwise"  # covered by `get_environment_key`
    if package in sys.builtin_module_names:
        return "python"
    file = Path(getattr(sys.modules.get(module or ""), "__file__", None) or "")
    site = next((parent for parent in file.parents if parent.name in _SITE_DIRECTORIES), None)
    if package == "__main__":
        return None
    if site is None:
        is_stdlib = file.is_relative_to(sysconfig.get_path("stdlib"))
        return "python" if is_stdlib and package in sys.stdlib_module_names else None
    if checksum := _hash_direct_installs(site).get(package):
        return checksum
    if version := getattr(sys.modules.get(package), "__version__", None):
        return str(version)
    return ",".join(map(importlib.metadata.version, _get_distributions().get(package, []))) or None


def is_user_extension(module: str) -> bool:
    """Return whether `module` is a compiled extension that belongs to no installed library."""
    file = getattr(sys.modules.get(module), "__file__", None) or ""
    return file.endswith(tuple(EXTENSION_SUFFIXES)) and not get_package_version(module)


def is_importable(value: Any, module: str | None, name: str) -> bool:
    """Return whether `module.name` is `value`. An object created at run time may reuse a name."""
    target = sys.modules.get(module or "")
    for attribute in name.split("."):
        target = getattr(target, attribute, None)
    return getattr(target, "__func__", target) is value or target is value


@functools.cache
def _hash_direct_installs(site: Path) -> dict[str, str]:
    """Hash the packages installed from a directory or repository, which change within a version."""
    checksums: dict[str, str] = {}
    for origin in sorted(site.glob("*.dist-info/direct_url.json")):
        record_file = origin.with_name("RECORD")
        lines = record_file.read_text(errors="replace").splitlines() if record_file.exists() else []
        files = sorted(line for line in lines if ".dist-info/" not in line and line[:2] != "..")
        checksum = xxhash.xxh3_128_hexdigest("".join(files).encode())
        checksums |= {line.partition("/")[0].partition(".")[0]: checksum for line in files}
    return checksums


_get_distributions = functools.cache(importlib.metadata.packages_distributions)
