"""What a reward model reads of an episode: all of it, as the model was trained, with the policy's text as text."""

from collections import Counter
from typing import Any, Literal

from plumbing.chat import templates
from plumbing.chat.encoding import Content, TooLong, encode
from plumbing.chat.templates import SEAM, Style, Text
from plumbing.storage import model_names

Input = Literal["auto", "joined", "joined-eos", "pair", "completion"]


def was_trained_with_eos(name: str) -> bool:
    """TRL's RewardTrainer ends raw text with EOS since its config has had that field. The pickle is never loaded."""
    saved = path.read_bytes() if (path := model_names.file(name, "training_args.bin")) else b""
    return b"trl.trainer.reward_config" in saved and b"eos_token" in saved


def _with_no_template(text: Text, how: Input, prompt: Any, answer: Any) -> tuple[str, str]:
    """What is read before the completion, and the completion."""
    if isinstance(prompt, str):
        return prompt * (how != "completion"), text.quoted_answer(answer)
    before, completion = ("\n\n".join(x["content"] for x in text.quoted_chat(chat)) for chat in (prompt, answer))
    return (before + "\n\n") * (how != "completion"), completion


def ours(style: Style, how: Input, prompt: Any, answer: Any, options: dict[str, Any], limit: int) -> list[int]:
    """For reward.py's models: as one side of a pair. To a causal model, `pair` is two texts joined."""
    if how == "auto":
        last = encode(style, Content(prompt, (answer,), template_kwargs=options), limit, False, Counter())[-1]
        return [*last.prompt.tolist(), *last.continuations[0].tolist()]
    before, completion = _with_no_template(style, how, prompt, answer)
    ids = style.ids(before + completion + style.tokenizer.eos_token)
    start = style.bos if before else style.ids(style.tokenizer.bos_token or style.tokenizer.eos_token)
    if len(ids := start * (ids[:1] != style.bos) + ids) > limit:
        raise TooLong(limit)
    return ids


def foreign(
    text: Text, how: Input, adds_eos: bool, prompt: Any, answer: Any, options: dict[str, Any], limit: int
) -> dict[str, list[int]]:
    """For a classifier that was trained elsewhere: as its tokenizer is usually called."""
    tokenizer, is_chat = text.tokenizer, not isinstance(prompt, str)
    if is_chat and how == "auto" and tokenizer.chat_template:
        whole = templates.apply(tokenizer, text.quoted_chat([*prompt, *answer]), text.quoted(options))
        inputs = {"input_ids": text.ids(whole)}
    else:
        before, completion = _with_no_template(text, how, prompt, answer)
        is_pair = how == "pair" or (is_chat and how == "auto" and not adds_eos)
        texts = [before.removesuffix("\n\n" * is_chat), completion] if is_pair else [before + completion]
        settings = {
            "split_special_tokens": SEAM in before + completion,
            "return_attention_mask": False,
            "verbose": False,
        }
        inputs = {
            name: rows[0] for name, rows in tokenizer(*([x.replace(SEAM, "")] for x in texts), **settings).items()
        }
        if (adds_eos or how == "joined-eos") and inputs["input_ids"][-1:] != [tokenizer.eos_token_id]:
            inputs = {"input_ids": [*inputs["input_ids"], tokenizer.eos_token_id]}
    if len(inputs["input_ids"]) > limit:
        raise TooLong(limit)
    return inputs
