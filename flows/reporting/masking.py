"""Detection and masking of credentials in values that a Prefect server would store or display."""

import re
from collections.abc import Mapping
from typing import Any

# The patterns are also part of a deployment's JSON schema, so they must be valid in JavaScript,
# which has no inline flag for case-insensitive matching.
_SECRET_PARAMETER_PATTERN = re.sub(
    "[a-z]",
    lambda letter: f"[{letter[0].upper()}{letter[0]}]",
    "sig|signature|token|key|secret|password|passwd|pwd|auth|authorization|credentials?|hmac|jwt",
)
SECRET_URL_PATTERN = (
    r"://[^/:]*:(?!\d+(/|$))[^@]*@"
    r"|https?://[^/]*@"
    rf"|://.*[?&][^=&]*({_SECRET_PARAMETER_PATTERN})="
)
SECRET_NAME_PATTERN = (
    r"(^|[_-])([Aa]pi[Kk]ey|[Kk]ey|key_id|[Ss]ecret|[Tt]oken|[Pp]ass(wd|word|phrase)|pwd|credentials?"
    r"|[Aa]uth(orization)?|[Cc]ookies?|headers|connection_string)$"
)


def mask_credentials(value: Any, name: object = "") -> Any:
    """Return the setting `name` for display: credentials become "***", objects their class name."""
    is_secret_url = isinstance(value, str) and re.search(SECRET_URL_PATTERN, value)
    if is_secret_url or re.search(SECRET_NAME_PATTERN, str(name)):
        return "***"
    if isinstance(value, Mapping):
        return {key: mask_credentials(item, key) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(mask_credentials, value))
    if steps := getattr(value, "steps", None):
        return " >> ".join(str(mask_credentials(step)) for _, step in steps)
    if hasattr(value, "tolist"):
        return mask_credentials(value.tolist())
    if isinstance(value, str | int | float | None):
        return value
    return getattr(value, "__name__", type(value).__name__)
