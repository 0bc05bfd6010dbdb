"""Loading a tokenizer, and giving it a chat template with the control tokens that this needs."""

import os
import re
from collections.abc import Callable, Iterable

from transformers import AddedToken, AutoTokenizer, PreTrainedTokenizerFast

from plumbing.chat import templates
from plumbing.console import UserError, say

_PLAIN_TEMPLATE = r"""
{%- if tools %}{{ 'Tools: ' + tools | tojson + '\n\n' }}{% endif %}
{%- for message in messages %}
    {%- set content = message.content or '' %}
    {%- if not loop.first %}{{ '\n\n' }}{% endif %}
    {{- 'Human:' if message.role == 'user' else message.role | capitalize + ':' }}
    {{- ' ' + content if content[:1].strip() else content }}
    {%- for call in message.tool_calls or [] %}{{ ' Call: ' + call.function | tojson }}{% endfor %}
    {%- if message.role == 'assistant' %}{{ eos_token }}{% endif %}
{%- endfor %}
{%- if add_generation_prompt %}{{ '\n\nAssistant:' }}{% endif %}"""
_ROUND_TRIP = "one and two make 3"  # no tokenizer has a reason to change it


def saved(name: str, trust_remote_code: bool, revision: str | None = None) -> PreTrainedTokenizerFast:
    """Load a tokenizer as it was saved, which may be with no template."""
    try:
        return AutoTokenizer.from_pretrained(name, trust_remote_code=trust_remote_code, revision=revision or "main")
    except Exception as error:  # the hub and the library have many kinds, and each is the user's to fix
        reason = " ".join(str(error).split())
        raise UserError(f"{name}: no tokenizer loads from it; check the name or path ({reason})") from None


def round_trip_fault(tokenizer: PreTrainedTokenizerFast, name: str) -> str | None:
    """Return a message if the tokenizer changes a plain text that it encodes and decodes.

    Some versions of transformers give a tokenizer its class's own rules, in place of those in tokenizer.json.
    """
    ids = tokenizer.encode(_ROUND_TRIP, add_special_tokens=False)
    text = tokenizer.decode(ids).strip()
    unknown_tokens = {tokenizer.unk_token, getattr(tokenizer.backend_tokenizer.model, "unk_token", None)}
    if text == _ROUND_TRIP or unknown_tokens & set(tokenizer.convert_ids_to_tokens(ids)):
        return None
    return (
        f"{name}: as transformers loads it, its tokenizer turns {_ROUND_TRIP!r} into {text!r}. Try a newer version, "
        'or in a copy of the model set "tokenizer_class" in tokenizer_config.json to "PreTrainedTokenizerFast"'
    )


def prepare_for_chats(tokenizer: PreTrainedTokenizerFast, name: str) -> None:
    """Refuse a tokenizer that we cannot train with. If it has no template, give it the Human/Assistant one."""
    if not tokenizer.is_fast:
        raise UserError(f"{name}: its tokenizer gives no character offsets; use a copy that has a tokenizer.json")
    if fault := round_trip_fault(tokenizer, name):
        raise UserError(fault)
    if tokenizer.eos_token is None:
        raise UserError(f"{name}: its tokenizer has no EOS token to end answers with; use a causal language model")
    if not tokenizer.chat_template:
        bos = "{{ bos_token }}" if templates.added_bos(tokenizer) else ""
        tokenizer.chat_template = bos + _PLAIN_TEMPLATE


def load(name: str) -> PreTrainedTokenizerFast:
    """Load a tokenizer that needs no model beside it, always with a template."""
    tokenizer = saved(name, trust_remote_code=False)
    prepare_for_chats(tokenizer, name)
    return tokenizer


def _add_control_tokens(tokenizer: PreTrainedTokenizerFast, text: str, candidates: Iterable[AddedToken]) -> list[str]:
    """Add the candidates that are in the text, and whatever there looks like a control token. Return the new ones."""
    is_special = dict.fromkeys(re.findall(templates.TAG, text), True)
    is_special |= {token.content: token.special for token in candidates if token.content.strip()}
    written = {token for token in is_special if token in text}
    missing = sorted(written - tokenizer.get_added_vocab().keys())
    for token in missing:
        tokenizer.add_tokens([token], special_tokens=is_special[token])
    return missing


def set_template(
    tokenizer: PreTrainedTokenizerFast,
    name: str,
    load_other: Callable[[str], PreTrainedTokenizerFast],
    all_tokens: bool = True,
) -> None:
    """Give the tokenizer the template of a jinja file, or of another model, whose tokenizer `load_other` loads.

    The control tokens of a plain chat get the first new ids. With `all_tokens`, those of tools and reasoning follow.
    """
    tokens_of_other: list[AddedToken] = []
    if os.path.isfile(name):
        with open(name, encoding="utf-8-sig", errors="replace") as file:
            tokenizer.chat_template = file.read()
    elif name.endswith((".jinja", ".j2")):
        raise UserError(f"--chat-template {name}: no such file; check the path")
    else:
        other = load_other(name)
        tokenizer.chat_template = other.chat_template
        tokens_of_other = list(other.added_tokens_decoder.values())
    if not tokenizer.chat_template:
        raise UserError(f"--chat-template {name}: has no template; name a jinja file or a chat model")

    special_tokens = [token for token in tokens_of_other if token.special]
    added = _add_control_tokens(tokenizer, templates.plain_sample(tokenizer), special_tokens)
    if all_tokens:
        added += _add_control_tokens(tokenizer, templates.every_sample(tokenizer), tokens_of_other)
    if added:
        say(f"Added the template's control tokens to the tokenizer: {' '.join(added)}")
