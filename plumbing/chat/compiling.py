"""Compiles a chat template in transformers' sandbox, to render the same text on any day, and to do so quickly."""

import functools
import re
from datetime import datetime

import jinja2
from jinja2.sandbox import SandboxedEnvironment
from transformers.utils.chat_template_utils import _compile_jinja_template

_ASKS_FOR_THE_DATE = r"""strftime_now\(\s*(["'])(?P<format>.*?)\1\s*\)"""
_DATE = datetime(2024, 7, 26)  # today's date would change the tokens between a run and its resumption
_DICT_ATTRIBUTES = frozenset(dir(dict))


def _speed_up_lookups(sandbox: SandboxedEnvironment) -> None:
    """Make `message.role` and `loop.first` cheap, since such lookups are half of a large template's time.

    The sandbox still decides what is safe. It decides by the types and the name, so it is asked once for each.
    """
    look_up = sandbox.getattr
    is_safe = sandbox.is_safe_attribute
    verdicts: dict[tuple[type, str, type], bool] = {}

    def look_up_keys_directly(owner: object, name: str) -> object:
        if type(owner) is not dict or name in _DICT_ATTRIBUTES:
            return look_up(owner, name)
        if name in owner:
            return owner[name]
        return sandbox.undefined(obj=owner, name=name)

    def is_safe_as_before(owner: object, name: str, value: object) -> bool:
        key = (type(owner), name, type(value))
        if key not in verdicts:
            verdicts[key] = is_safe(owner, name, value)
        return verdicts[key]

    vars(sandbox).update(getattr=look_up_keys_directly, is_safe_attribute=is_safe_as_before)


@functools.cache
def compiled(source: str) -> jinja2.Template:
    with_fixed_date = re.sub(_ASKS_FOR_THE_DATE, lambda match: repr(_DATE.strftime(match["format"])), source)
    template = _compile_jinja_template(with_fixed_date)
    template.globals = dict(template.globals)  # every rendering copies them, which is slow for a ChainMap
    _speed_up_lookups(template.environment)
    return template
