"""What a reward model reads of an episode: all of it, as the model was trained, with the policy's text as text."""

from collections import Counter
from typing import Literal, NamedTuple

from plumbing.chat import templates
from plumbing.chat.encoding import Content, TooLong, encode
from plumbing.chat.messages import Chat, as_chat
from plumbing.chat.templates import TOKEN_BREAK, ChatFormat, TemplateOptions, TextEncoder
from plumbing.storage.model_names import ModelSource

Input = Literal["auto", "joined", "joined-eos", "pair", "completion"]  # the values of --reward-inputs
ClassifierInputs = dict[str, list[int]]  # the `input_ids` of one text, and perhaps its `token_type_ids`


class Exchange(NamedTuple):
    """A prompt and its answer are both text, or both messages."""

    prompt: str | Chat
    answer: str | Chat
    template_options: TemplateOptions


def was_trained_with_eos(source: ModelSource) -> bool:
    """TRL's RewardTrainer ends raw text with EOS since its config has had that field. The pickle is never loaded."""
    path = source.file("training_args.bin")
    saved = path.read_bytes() if path else b""
    return b"trl.trainer.reward_config" in saved and b"eos_token" in saved


def _contents(encoder: TextEncoder, chat: str | Chat) -> str:
    return "\n\n".join(message["content"] for message in encoder.quoted_chat(as_chat(chat, "assistant")))


def _without_template(encoder: TextEncoder, mode: Input, exchange: Exchange) -> tuple[str, str]:
    """Return the text that is read before the completion, and the completion's."""
    if isinstance(exchange.prompt, str):
        assert isinstance(exchange.answer, str)
        before = exchange.prompt
        completion = encoder.quoted_answer(exchange.answer)
    else:
        before = _contents(encoder, exchange.prompt) + "\n\n"
        completion = _contents(encoder, exchange.answer)
    if mode == "completion":
        before = ""
    return before, completion


def reward_model_ids(chat_format: ChatFormat, mode: Input, exchange: Exchange, limit: int) -> list[int]:
    """Encode it for a model from reward.py, as one side of a pair. To such a model, the mode `pair` is `joined`."""
    if mode == "auto":
        content = Content(exchange.prompt, (exchange.answer,), template_kwargs=exchange.template_options)
        last = encode(chat_format, content, limit, False, Counter())[-1]
        return [*last.prompt.tolist(), *last.continuations[0].tolist()]
    tokenizer = chat_format.tokenizer
    before, completion = _without_template(chat_format, mode, exchange)
    ids = chat_format.ids(before + completion + tokenizer.eos_token)
    if ids[:1] != chat_format.bos:
        start = chat_format.bos if before else chat_format.ids(tokenizer.bos_token or tokenizer.eos_token)
        ids = start + ids
    if len(ids) > limit:
        raise TooLong(limit)
    return ids


def classifier_inputs(
    encoder: TextEncoder, mode: Input, adds_eos: bool, exchange: Exchange, limit: int
) -> ClassifierInputs:
    """Encode it for a classifier that was trained elsewhere, in the way that its tokenizer is usually called."""
    if not isinstance(exchange.prompt, str) and mode == "auto" and encoder.tokenizer.chat_template:
        chat = encoder.quoted_chat(exchange.prompt + as_chat(exchange.answer, "assistant"))
        rendered = templates.apply(encoder.tokenizer, chat, encoder.quoted(exchange.template_options))
        inputs = {"input_ids": encoder.ids(rendered)}
    else:
        inputs = _inputs_without_template(encoder, mode, adds_eos, exchange)
    if len(inputs["input_ids"]) > limit:
        raise TooLong(limit)
    return inputs


def _inputs_without_template(encoder: TextEncoder, mode: Input, adds_eos: bool, exchange: Exchange) -> ClassifierInputs:
    tokenizer = encoder.tokenizer
    is_chat = not isinstance(exchange.prompt, str)
    before, completion = _without_template(encoder, mode, exchange)
    if mode == "pair" or (is_chat and mode == "auto" and not adds_eos):
        segments = [before.removesuffix("\n\n") if is_chat else before, completion]
    else:
        segments = [before + completion]
    # Outside a batch, an empty second text would be lost.
    batches_of_one = [[segment.replace(TOKEN_BREAK, "")] for segment in segments]
    spells_a_control_token = TOKEN_BREAK in before + completion
    encoded = tokenizer(
        *batches_of_one, split_special_tokens=spells_a_control_token, return_attention_mask=False, verbose=False
    )
    inputs = {name: rows[0] for name, rows in encoded.items()}
    needs_eos = adds_eos or mode == "joined-eos"
    if needs_eos and inputs["input_ids"][-1:] != [tokenizer.eos_token_id]:
        return {"input_ids": [*inputs["input_ids"], tokenizer.eos_token_id]}
    return inputs
