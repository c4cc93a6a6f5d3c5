"""Paths of real data sets, which are stored outside the repository."""

from pathlib import Path

import pytest

DATA_DIRECTORY = Path(__file__).parents[3] / "shared" / "data"


def get_dataset_path(*parts):
    path = DATA_DIRECTORY.joinpath(*parts)
    if not path.exists():
        pytest.skip(f"the external data set {'/'.join(parts)} is absent")
    return path
