"""Secrets that a config has read from the environment, and their removal from any text that is stored or shown."""

import html
import json
import os
import re

_SECRET_NAME = re.compile(r"TOKEN|SECRET|PASSW|CREDENTIAL|APIKEY|(^|_)(KEY|AUTH|PASS|PAT)(_|$)", re.IGNORECASE)
_URL_WITH_PASSWORD = re.compile(r"://[^/\s@]*:[^/\s@]+@")
_MIN_REDACTED_LENGTH = 8  # a shorter value would also match ordinary text and numbers

_references_by_secret: dict[str, str] = {}


def is_secret(name: str, value: str) -> bool:
    """Return whether the environment variable `name` with this value looks like a credential."""
    is_path = os.path.exists(value)  # noqa: PTH110 (Path.exists raises on an overlong name)
    return bool(_SECRET_NAME.search(name) or _URL_WITH_PASSWORD.search(value)) and not is_path


def register_secret(name: str, value: str) -> None:
    """Make `redact_secrets` replace `value`, also in its JSON and HTML encodings."""
    if len(value) >= _MIN_REDACTED_LENGTH:
        for encoded in (value, json.dumps(value)[1:-1], html.escape(value)):
            _references_by_secret[encoded] = f"${{oc.env:{name}}}"


def redact_secrets(text: str) -> str:
    """Replace each registered secret in `text` with `${oc.env:NAME}`."""
    for secret, reference in _references_by_secret.items():
        text = text.replace(secret, reference)
    return text
