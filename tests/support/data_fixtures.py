"""Tiny tokenizers, templates in the manner of the stock ones, and shortcuts for the data tests."""

import functools
import json
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import PreTrainedTokenizerFast

from plumbing import data
from plumbing.chat import tokenizers
from plumbing.chat.messages import as_answer
from plumbing.chat.templates import ChatFormat
from plumbing.data import DataArgs
from plumbing.rewards import reading


def _load(args, tokenizer, *others, **options):
    """`tokenizer` may be a chat format already."""
    chat_format = tokenizer if isinstance(tokenizer, ChatFormat) else ChatFormat(tokenizer)
    return data.load(args, chat_format, *others, **options)


load_prompts, load_demonstrations, load_pairs = (functools.partial(_load, answers=n) for n in range(3))

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
# BOS, headers made of several tokens, trimmed text.
HEADERS = (
    "{{ bos_token }}{% for m in messages %}<|head|>{{ m.role }}<|body|>\n{{ m.content | trim }}<|eot|>{% endfor %}"
    "{% if add_generation_prompt %}<|head|>assistant<|body|>\n{% endif %}"
)
# No generation prompt, and a system prompt that silently vanishes.
BRACKETS = (
    "{{ bos_token }}{% for m in messages %}{% if m.role == 'user' %}[INST] {{ m.content }} [/INST]"
    "{% elif m.role == 'assistant' %}{{ m.content + eos_token }}{% endif %}{% endfor %}"
)
# Refuses a system prompt, and two turns running from one speaker.
STRICT = (
    "{{ bos_token }}{% for m in messages %}"
    "{% if m.role != loop.cycle('user', 'assistant') %}{{ raise_exception('take turns') }}{% endif %}"
    "<start_of_turn>{{ loop.cycle('user', 'model') }}\n{{ m.content }}<end_of_turn>\n{% endfor %}"
    "{% if add_generation_prompt %}<start_of_turn>model\n{% endif %}"
)
# Hides the reasoning of every turn but the last.
REASONING = CHATML.replace("m.content", "m.content if loop.last else m.content.split('</think>')[-1]")
TOOLS = "{% if tools %}{{ tools | tojson }}{% endif %}" + CHATML.replace(
    "<|im_end|>", "{% for call in m.tool_calls or [] %}{{ call.function | tojson }}{% endfor %}<|im_end|>"
)
CONTROL = ["<|im_start|>", "<|im_end|>", "<|head|>", "<|body|>", "<|eot|>", "<start_of_turn>", "<end_of_turn>"]
_CORPUS = ["The price is $5 or $7 and it is 5 or 7 . one two three four five six yes no Human: Assistant:\n\n"] * 3


@functools.cache
def _trained(metaspace: bool) -> str:
    backend = Tokenizer(models.BPE())
    if metaspace:
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
        backend.decoder = decoders.Metaspace(prepend_scheme="first")
    else:
        backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    alphabet = [*pre_tokenizers.ByteLevel.alphabet(), "\n"]
    backend.train_from_iterator(_CORPUS, trainers.BpeTrainer(initial_alphabet=alphabet, show_progress=False))
    return backend.to_str()


def make_tokenizer(template: str | None = CHATML, bos: bool = False, metaspace: bool = False, control: bool = True):
    """A BPE in which " one" to " six" and " $" are single tokens, and pad is EOS."""
    backend = Tokenizer.from_str(_trained(metaspace))
    backend.add_special_tokens(["<s>", "</s>", *(CONTROL if control else [])])
    if bos:
        backend.post_processor = processors.TemplateProcessing("<s> $A", None, [("<s>", backend.token_to_id("<s>"))])
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", pad_token="</s>", chat_template=template
    )


def chat(*texts: str, system: str | None = None) -> list[dict]:
    turns = [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(texts)]
    return [{"role": "system", "content": system}, *turns] if system else turns


def write_jsonl(path: Path, rows: list) -> str:
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def load(loader, folder: Path, rows: list, tokenizer, max_length: int = 500, columns: tuple = (), **options):
    """The rows as one data set, with none held out."""
    args = DataArgs(
        (write_jsonl(folder / "rows.jsonl", rows),), eval_fraction=0, columns=columns, max_length=max_length
    )
    return loader(args, tokenizer, max_length, 0, **options)[0]


def load_tokenizer(folder, chat_template=None, **flags):
    """A tokenizer's folder needs no model."""
    tokenizer = tokenizers.load(str(folder))
    if chat_template:
        tokenizers.set_template(tokenizer, str(chat_template), lambda name: tokenizers.saved(name, False), **flags)
    return tokenizer


def as_scored(tokenizer, prompt, answer, limit=500):
    """The ids that a model from reward.py reads."""
    return reading.reward_model_ids(
        ChatFormat(tokenizer), "auto", reading.Exchange(prompt, as_answer(prompt, answer), {}), limit
    )


def whole(example, side: int = 0) -> list[int]:
    return [*example.prompt.tolist(), *example.continuations[side].tolist()]


def targets(tokenizer, example, side: int = 0) -> list[str]:
    """The text of each unbroken run of targets."""
    ids, mask = example.continuations[side], example.targets[side]
    assert mask[-1]
    return [
        tokenizer.decode(run.tolist())
        for run in np.split(ids, np.flatnonzero(np.diff(mask)) + 1)[int(not mask[0]) :: 2]
    ]


THINKS = CHATML.replace("assistant\n{% endif %}", "assistant\n{{ '<think>\n' if think is not false }}{% endif %}")
