"""What a reward model reads of an episode: all of it, as the model was trained, with the policy's text as text."""

from collections import Counter
from typing import Literal, NamedTuple

from plumbing.chat import templates
from plumbing.chat.encoding import Content, TooLong, encode
from plumbing.chat.messages import Chat, as_chat
from plumbing.chat.templates import SEAM, Style, TemplateOptions, Text
from plumbing.storage import model_names

Input = Literal["auto", "joined", "joined-eos", "pair", "completion"]  # the values of --reward-inputs
ClassifierInputs = dict[str, list[int]]  # the `input_ids` of one text, and perhaps its `token_type_ids`


class Exchange(NamedTuple):
    """A prompt and its answer are both text, or both messages."""

    prompt: str | Chat
    answer: str | Chat
    template_options: TemplateOptions


def was_trained_with_eos(name: str) -> bool:
    """TRL's RewardTrainer ends raw text with EOS since its config has had that field. The pickle is never loaded."""
    path = model_names.file(name, "training_args.bin")
    saved = path.read_bytes() if path else b""
    return b"trl.trainer.reward_config" in saved and b"eos_token" in saved


def _contents(text: Text, chat: str | Chat) -> str:
    return "\n\n".join(message["content"] for message in text.quoted_chat(as_chat(chat, "assistant")))


def _without_template(text: Text, mode: Input, exchange: Exchange) -> tuple[str, str]:
    """Return the text that is read before the completion, and the completion's."""
    if isinstance(exchange.prompt, str):
        assert isinstance(exchange.answer, str)
        before = exchange.prompt
        completion = text.quoted_answer(exchange.answer)
    else:
        before = _contents(text, exchange.prompt) + "\n\n"
        completion = _contents(text, exchange.answer)
    if mode == "completion":
        before = ""
    return before, completion


def reward_model_ids(style: Style, mode: Input, exchange: Exchange, limit: int) -> list[int]:
    """Encode it for a model from reward.py, as one side of a pair. To such a model, the mode `pair` is `joined`."""
    if mode == "auto":
        content = Content(exchange.prompt, (exchange.answer,), template_kwargs=exchange.template_options)
        last = encode(style, content, limit, False, Counter())[-1]
        return [*last.prompt.tolist(), *last.continuations[0].tolist()]
    tokenizer = style.tokenizer
    before, completion = _without_template(style, mode, exchange)
    ids = style.ids(before + completion + tokenizer.eos_token)
    if ids[:1] != style.bos:
        start = style.bos if before else style.ids(tokenizer.bos_token or tokenizer.eos_token)
        ids = start + ids
    if len(ids) > limit:
        raise TooLong(limit)
    return ids


def classifier_inputs(text: Text, mode: Input, adds_eos: bool, exchange: Exchange, limit: int) -> ClassifierInputs:
    """Encode it for a classifier that was trained elsewhere, in the way that its tokenizer is usually called."""
    if not isinstance(exchange.prompt, str) and mode == "auto" and text.tokenizer.chat_template:
        chat = text.quoted_chat(exchange.prompt + as_chat(exchange.answer, "assistant"))
        rendered = templates.apply(text.tokenizer, chat, text.quoted(exchange.template_options))
        inputs = {"input_ids": text.ids(rendered)}
    else:
        inputs = _inputs_without_template(text, mode, adds_eos, exchange)
    if len(inputs["input_ids"]) > limit:
        raise TooLong(limit)
    return inputs


def _inputs_without_template(text: Text, mode: Input, adds_eos: bool, exchange: Exchange) -> ClassifierInputs:
    tokenizer = text.tokenizer
    is_chat = not isinstance(exchange.prompt, str)
    before, completion = _without_template(text, mode, exchange)
    if mode == "pair" or (is_chat and mode == "auto" and not adds_eos):
        segments = [before.removesuffix("\n\n") if is_chat else before, completion]
    else:
        segments = [before + completion]
    batches_of_one = [[segment.replace(SEAM, "")] for segment in segments]  # A lone empty second text would be lost.
    spells_a_control_token = SEAM in before + completion
    encoded = tokenizer(
        *batches_of_one, split_special_tokens=spells_a_control_token, return_attention_mask=False, verbose=False
    )
    inputs = {name: rows[0] for name, rows in encoded.items()}
    needs_eos = adds_eos or mode == "joined-eos"
    if needs_eos and inputs["input_ids"][-1:] != [tokenizer.eos_token_id]:
        return {"input_ids": [*inputs["input_ids"], tokenizer.eos_token_id]}
    return inputs
