"""Take passwords and keys out of flags and of failures' texts, before they go anywhere that others read."""

import os
import re
from typing import Any

_SECRET_WORDS = "(api)?keys?|token|secrets?|passwords?|passwd|auth(orization)?|credentials?"
_SECRET_NAME = re.compile(f"(^|[_-])({_SECRET_WORDS})($|[_-])", re.IGNORECASE)
_SECRETS = [
    (r"(?<=://)[^/\s]*@", ""),  # a URL's user and password
    (r"(://[^\s?]*)\?\S*", r"\1"),  # and its query
    (r"(?<!\S)(/[^\s?]*)\?[\w%.-]+=\S*", r"\1"),  # also where only the path is shown, as urllib3 does
    (r"(?<![A-Za-z0-9])(?:hf_|sk-|gh[pousr]_|AKIA)[\w-]{16,}", "REMOVED"),
    (r"""(?i)(authorization["']?\s*[=:]\s*["']?)[^"',]+""", r"\1REMOVED"),
    (r"""(?i)((?:key|token|secret|password|bearer)["']?(?:\s*[=:]\s*|(?<=bearer) )["']?)[^\s"',]+""", r"\1REMOVED"),
]


def redacted(value: Any, name: str = "") -> Any:
    """Return a text or a flag's value without its secrets. If the flag's `name` suggests a secret, all text goes."""
    if isinstance(value, list):
        return [redacted(each, name) for each in value]
    if not isinstance(value, str):
        return value
    if _SECRET_NAME.search(name):
        return "REMOVED"
    for variable, secret in os.environ.items():
        if len(secret) >= 8 and _SECRET_NAME.search(variable):
            value = value.replace(secret, "REMOVED")
    for pattern, replacement in _SECRETS:
        value = re.sub(pattern, replacement, value)
    return value


def of_settings(settings: dict[str, Any]) -> dict[str, Any]:
    """Return a run's settings without their secrets. Only a key that is an identifier counts as a flag's name."""
    return {name: redacted(value, name if name.isidentifier() else "") for name, value in settings.items()}
