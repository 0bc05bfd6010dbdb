"""Make transformers' own classes score with an exported reward model as training did.

A classifier reads the last token, and finds it by skipping the pad id. We train it on the terminator of the answer.
"""

import copy
from collections.abc import Collection

from transformers import PreTrainedModel, PreTrainedTokenizerFast


def end_at_terminator(tokenizer: PreTrainedTokenizerFast, terminator_id: int) -> None:
    """Change the chat template so that it adds nothing after the last answer's terminator."""
    chat = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]
    text = tokenizer.apply_chat_template(chat, tokenize=False)
    terminator = tokenizer.decode([terminator_id])
    if terminator not in text:
        return
    tail = text.rpartition(terminator)[2]
    if tail:
        template = tokenizer.get_chat_template().removesuffix("\n")  # jinja drops a last newline.
        tokenizer.chat_template = (
            "{% set whole %}" + template + "{% endset %}"
            f"{{{{ whole if add_generation_prompt else whole.removesuffix({tail!r}) }}}}"
        )


def give_own_pad(lm: PreTrainedModel, tokenizer: PreTrainedTokenizerFast, stop_ids: Collection[int]) -> None:
    """See that a whole model has a pad token which is no terminator. If need be, a token is added."""
    if tokenizer.pad_token_id is None or tokenizer.pad_token_id in stop_ids:
        tokenizer.add_special_tokens({"pad_token": "<|reward_pad|>"})
        if len(tokenizer) > len(lm.get_input_embeddings().weight):
            lm.resize_token_embeddings(len(tokenizer), mean_resizing=False)
            lm.get_input_embeddings().weight.data[tokenizer.pad_token_id] = 0
    lm.config.get_text_config().pad_token_id = tokenizer.pad_token_id
    tokenizer.padding_side = "right"


def tokenizer_for_adapter(
    tokenizer: PreTrainedTokenizerFast, stop_ids: Collection[int], base_pad_id: int | None
) -> PreTrainedTokenizerFast:
    """Return a copy that pads with a special token which it has already, since an adapter cannot add an embedding."""
    special_ids = [token_id for token_id, token in tokenizer.added_tokens_decoder.items() if token.special]
    candidates = [base_pad_id, tokenizer.pad_token_id, *special_ids]
    usable = [token_id for token_id in candidates if token_id in range(len(tokenizer)) and token_id not in stop_ids]

    tokenizer = copy.deepcopy(tokenizer)
    tokenizer.pad_token = tokenizer.convert_ids_to_tokens(usable[0]) if usable else None
    tokenizer.padding_side = "right"
    return tokenizer
