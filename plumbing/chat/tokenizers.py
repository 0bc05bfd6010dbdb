"""Loading a tokenizer, and giving it a chat template with the control tokens that this needs."""

import os
import re
from collections.abc import Callable
from typing import Any

from transformers import AutoTokenizer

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


def saved(name: str, trust_remote_code: bool, revision: str | None = None) -> Any:
    try:
        return AutoTokenizer.from_pretrained(name, trust_remote_code=trust_remote_code, revision=revision or "main")
    except Exception as error:  # the hub and the library have many kinds, and each is the user's to fix
        reason = " ".join(str(error).split())
        raise UserError(f"{name}: no tokenizer loads from it; check the name or path ({reason})") from None


def round_trip_fault(tokenizer: Any, name: str) -> str | None:
    """Some versions of transformers give a tokenizer its class's own rules, in place of those in tokenizer.json."""
    ids = tokenizer.encode(_ROUND_TRIP, add_special_tokens=False)
    unknown = {tokenizer.unk_token, getattr(tokenizer.backend_tokenizer.model, "unk_token", None)}
    if (text := tokenizer.decode(ids).strip()) == _ROUND_TRIP or unknown & set(tokenizer.convert_ids_to_tokens(ids)):
        return None
    return (
        f"{name}: as transformers loads it, its tokenizer turns {_ROUND_TRIP!r} into {text!r}. Try a newer version, "
        'or in a copy of the model set "tokenizer_class" in tokenizer_config.json to "PreTrainedTokenizerFast"'
    )


def load(model: str, trust_remote_code: bool = False, revision: str | None = None) -> Any:
    """The model's tokenizer, always with a template."""
    tokenizer = saved(model, trust_remote_code, revision)
    tokenizer.had_template = bool(tokenizer.chat_template)
    if not tokenizer.is_fast:
        raise UserError(f"{model}: its tokenizer gives no character offsets; use a copy that has a tokenizer.json")
    if fault := round_trip_fault(tokenizer, model):
        raise UserError(fault)
    if tokenizer.eos_token is None:
        raise UserError(f"{model}: its tokenizer has no EOS token to end answers with; use a causal language model")
    if not tokenizer.chat_template:
        tokenizer.chat_template = "{{ bos_token }}" * len(templates.added_bos(tokenizer)) + _PLAIN_TEMPLATE
    return tokenizer


def set_template(tokenizer: Any, name: str, load_lender: Callable[[str], Any], all_tokens: bool = True) -> None:
    """Give it the template in a jinja file, or another model's. A plain chat's control tokens get the first new ids."""
    lent = []
    if os.path.isfile(name):
        with open(name, encoding="utf-8-sig", errors="replace") as file:
            tokenizer.chat_template = file.read()
    elif name.endswith((".jinja", ".j2")):
        raise UserError(f"--chat-template {name}: no such file; check the path")
    else:
        lender = load_lender(name)
        tokenizer.chat_template, lent = lender.chat_template, list(lender.added_tokens_decoder.values())
    if not tokenizer.chat_template:
        raise UserError(f"--chat-template {name}: has no template; name a jinja file or a chat model")

    def add_those_in(text: str, candidates: list[Any]) -> list[str]:
        written = {token.content: token.special for token in candidates if token.content.strip()}
        written = dict.fromkeys(re.findall(templates.TAG, text), True) | written
        missing = sorted({token for token in written if token in text} - tokenizer.get_added_vocab().keys())
        for token in missing:
            tokenizer.add_tokens([token], special_tokens=written[token])
        return missing

    added = add_those_in(templates.plain_sample(tokenizer), [token for token in lent if token.special])
    added += add_those_in(templates.every_sample(tokenizer), lent) if all_tokens else []
    if added:
        say(f"Added the template's control tokens to the tokenizer: {' '.join(added)}")
