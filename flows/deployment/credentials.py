"""Rejection of credentials in deployment parameters, which a Prefect server stores and displays."""

import re
from collections.abc import Mapping
from typing import Any

from foldwise.flows.reporting.masking import SECRET_NAME_PATTERN, SECRET_URL_PATTERN

_REMEDY = (
    "put it in the environment of the process that runs the job, as AWS_SECRET_ACCESS_KEY or "
    "FSSPEC_<PROTOCOL>_<SETTING>, or in ~/.config/fsspec"
)


def reject_credentials(value: Any) -> Any:
    """Return `value`, or raise ValueError if a URL or key at any depth in it is a credential.

    The error message never includes the value.
    """
    if isinstance(value, str) and re.search(SECRET_URL_PATTERN, value):
        raise ValueError(f"the URL contains a credential; {_REMEDY}")
    if isinstance(value, Mapping):
        for name in value:
            if re.search(SECRET_NAME_PATTERN, str(name)):
                raise ValueError(f"{name} is a credential; {_REMEDY}")
        reject_credentials(list(value.values()))
    if isinstance(value, list):
        for item in value:
            reject_credentials(item)
    return value
