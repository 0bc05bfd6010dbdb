"""What differs among checkpoints: their class, a vision tower, quantised storage, and tensors that need care."""

import copy
import json
import re
import shutil
import tempfile
from pathlib import Path
from typing import Any

import safetensors
import torch
import transformers
from transformers.activations import NewGELUActivation
from transformers.initialization import no_init_weights
from transformers.modeling_layers import GenericForSequenceClassification

from fastpath.paths import plain_path, text_part
from plumbing.console import UserError, say_once, warn
from plumbing.storage import model_names

_PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json")


def _is_multimodal(config: Any) -> bool:
    return type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING and config.get_text_config() is not config


def is_causal(config: Any) -> bool:
    is_listed = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING or _is_multimodal(config)
    return is_listed or hasattr(config, "auto_map")


def model_class(config: Any, classifier: bool) -> Any:
    if not classifier:
        is_listed = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING or not _is_multimodal(config)
        return transformers.AutoModelForCausalLM if is_listed else transformers.AutoModelForImageTextToText
    if type(config) in transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING or hasattr(config, "auto_map"):
        return transformers.AutoModelForSequenceClassification
    if (trunk := transformers.MODEL_MAPPING[type(config)]).can_generate():
        raise UserError(
            f"transformers has no {config.model_type} without its LM head to score with: give a text-only model"
        )
    # transformers has no sequence classifier for some causal families, but its generic one fits them.
    family = trunk.__base__
    name = family.__name__.replace("PreTrainedModel", "ForSequenceClassification")
    members = {"__module__": family.__module__, "base_model_prefix": family.base_model_prefix or "model"}
    return type(name, (GenericForSequenceClassification, family), members)


def widen(config: Any, name: str, quiet: bool = False) -> None:
    """Have a quantised checkpoint dequantised as it loads, or refuse it."""
    stored = getattr(config, "quantization_config", None) or getattr(
        config.get_text_config(), "quantization_config", None
    )
    if not stored:
        return
    method = stored.get("quant_method", "bitsandbytes")
    if method not in ("fp8", "mxfp4"):
        raise UserError(f"{name} is quantised with {method}, which cannot be read: use its original, with --quantize")
    stored["dequantize"] = True
    if not quiet:
        say_once(f"{name} is stored in {method}, and is dequantised as it loads")


def buffers_in_fp32(lm: Any) -> None:
    """Loading in 16 bits also rounds constants that are not stored, such as Gemma's embedding scale. Make them anew."""
    rounded = [name for name, buffer in lm.named_buffers() if buffer.is_floating_point() and buffer.itemsize == 2]
    if not rounded:
        return
    with no_init_weights():  # so its weights are never touched, and take no memory
        exact, stored = type(lm)._from_config(copy.deepcopy(lm.config), dtype=torch.float32), lm.state_dict().keys()
    for name in rounded:
        owner, _, attribute = name.rpartition(".")
        setattr(lm.get_submodule(owner), attribute, (lm if name in stored else exact).get_buffer(name).float())


def hold_router_biases(lm: Any) -> None:
    """They only choose experts, and get no gradient. As buffers they stay in fp32, where a weight would be rounded."""
    for name, weight in list(lm.named_parameters()):
        owner, _, attribute = name.rpartition(".")
        if attribute in ("e_score_correction_bias", "expert_bias"):
            delattr(lm.get_submodule(owner), attribute)
            lm.get_submodule(owner).register_buffer(attribute, weight.data.float())


def fuse_gelu(lm: Any) -> None:
    """The same function, in one pass over memory."""
    for name in [name for name, layer in lm.named_modules(remove_duplicate=False) if type(layer) is NewGELUActivation]:
        lm.set_submodule(name, torch.nn.GELU("tanh"))


def freeze_all_but_text(lm: Any) -> None:
    """A vision or audio tower never sees an input."""
    if not _is_multimodal(lm.config):
        return
    heads = [head for head in (lm.get_output_embeddings(), getattr(lm, "score", None)) if head is not None]
    others = set(lm.parameters()) - {weight for part in (text_part(lm), *heads) for weight in part.parameters()}
    for weight in others:
        weight.requires_grad_(False)
    say_once(f"only the text part trains: the other {sum(x.numel() for x in others):,} weights stay as they are")


def as_its_source(lm: Any, name: str, trust_remote_code: bool) -> Any:
    """Where transformers loaded a multimodal checkpoint's text part alone, put that back into the whole."""
    root = model_names.root_of(name)
    config = model_names.load(transformers.AutoConfig, root, trust_remote_code=trust_remote_code)
    if not _is_multimodal(config) or _is_multimodal(lm.config):
        return lm
    widen(config, name, quiet=True)
    # As it is stored, the source is only mapped from its files, so the host holds no second copy of the text part.
    whole = model_names.load(transformers.AutoModelForImageTextToText, root, config=config, dtype="auto")
    if len(lm.get_input_embeddings().weight) > len(whole.get_input_embeddings().weight):
        whole.resize_token_embeddings(len(lm.get_input_embeddings().weight), mean_resizing=False)
    places = {plain_path(key): weight for key, weight in whole.named_parameters(remove_duplicate=False)}
    if any(key not in places or places[key].shape != weight.shape for key, weight in lm.named_parameters()):
        warn(f"the text part of {name} does not fit back into its class, so it is exported alone")
        return lm
    for key, weight in lm.named_parameters():
        places[key].data = weight.data
    return whole.float()


def unloaded_tensors(lm: Any, name: str) -> dict[str, torch.Tensor]:
    """The layers of the source that transformers passes over, such as those that predict several tokens."""
    root, found = model_names.root_of(name), dict[str, torch.Tensor]()
    index = model_names.file(root, "model.safetensors.index.json")
    files = set(json.loads(index.read_bytes())["weight_map"].values()) if index else {"model.safetensors"}
    opened = [safetensors.safe_open(path, "pt") for file in sorted(files) if (path := model_names.file(root, file))]
    sources, own = {key: file for file in opened for key in file.keys()}, lm.state_dict()  # noqa: SIM118
    for pattern in lm._keys_to_ignore_on_load_unexpected or ():
        keys = [key for key in sources if re.search(pattern, key) and key not in own]
        is_plain = all(sources[key].get_slice(key).get_dtype() in ("F32", "F16", "BF16") for key in keys)
        if is_plain and any(key.endswith(".weight") for key in keys):  # and not an old buffer, or quantised
            found |= {key: sources[key].get_tensor(key) for key in keys}
    return found


def copy_processor_files(name: str, folder: Path) -> None:
    for file in _PROCESSOR_FILES:
        if found := model_names.file(model_names.root_of(name), file):
            shutil.copyfile(found, folder / file)


def rehearse_export(lm: Any, tokenizer: Any, name: str) -> None:
    """Write all of it but the weights, so that what would fail after the last step fails before the first."""
    with tempfile.TemporaryDirectory() as folder:
        copy_processor_files(name, Path(folder))
        if _is_multimodal(lm.config) and not any(Path(folder).iterdir()):
            warn(f"no processor files were found for {name}, so its export will have none")
        try:
            copy.deepcopy(lm.config).save_pretrained(folder)
            tokenizer.save_pretrained(folder)
        except Exception as error:  # each class validates in a way of its own
            reason = " ".join(str(error).split())[:300]
            raise UserError(f"{name} could not be exported after training: fix its files ({reason})") from None
