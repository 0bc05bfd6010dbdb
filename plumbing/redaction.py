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
    """A text, or a flag's value. All the text of a flag whose `name` speaks of a secret goes."""
    if isinstance(value, list):
        return [redacted(each, name) for each in value]
    if not isinstance(value, str):
        return value
    if _SECRET_NAME.search(name):
        return "REMOVED"
    for variable, secret in os.environ.items():
        value = value.replace(secret, "REMOVED") if len(secret) >= 8 and _SECRET_NAME.search(variable) else value
    for pattern, replacement in _SECRETS:
        value = re.sub(pattern, replacement, value)
    return value


def of_settings(settings: dict[str, Any]) -> dict[str, Any]:
    return {name: redacted(value, name if name.isidentifier() else "") for name, value in settings.items()}
