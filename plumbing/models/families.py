"""What differs among checkpoints: their class, a vision tower, quantised storage, and tensors that need care."""

import copy
import json
import re
import shutil
import tempfile
from pathlib import Path
from typing import cast

import safetensors
import torch
import transformers
from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerFast
from transformers.activations import NewGELUActivation
from transformers.initialization import no_init_weights
from transformers.modeling_layers import GenericForSequenceClassification

from fastpath.paths import plain_path, text_part
from plumbing.console import UserError, say_once, warn
from plumbing.storage.model_names import ModelSource, Pretrained

_PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json")


def _is_multimodal(config: PreTrainedConfig) -> bool:
    return type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING and config.get_text_config() is not config


def is_causal(config: PreTrainedConfig) -> bool:
    """Say whether the model can load as a causal LM. One that brings its own code is taken to."""
    is_listed = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING or _is_multimodal(config)
    return is_listed or hasattr(config, "auto_map")


def model_class(config: PreTrainedConfig, classifier: bool) -> Pretrained:
    """Return the class that loads this model as a causal LM, or as a sequence classifier."""
    if classifier:
        return _classifier_class(config)
    if _is_multimodal(config) and type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        return transformers.AutoModelForImageTextToText
    return transformers.AutoModelForCausalLM


def _classifier_class(config: PreTrainedConfig) -> Pretrained:
    if type(config) in transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING or hasattr(config, "auto_map"):
        return transformers.AutoModelForSequenceClassification
    trunk_class = transformers.MODEL_MAPPING[type(config)]
    if trunk_class.can_generate():
        raise UserError(
            f"transformers has no {config.model_type} without its LM head to score with: give a text-only model"
        )
    # transformers has no sequence classifier for some causal families, but its generic one fits them.
    family = trunk_class.__base__
    name = family.__name__.replace("PreTrainedModel", "ForSequenceClassification")
    members = {"__module__": family.__module__, "base_model_prefix": family.base_model_prefix or "model"}
    return cast(Pretrained, type(name, (GenericForSequenceClassification, family), members))


def dequantize_on_load(config: PreTrainedConfig, name: str, quiet: bool = False) -> None:
    """Have a quantised checkpoint dequantised as it loads, or refuse it."""
    quantization = getattr(config, "quantization_config", None)
    if not quantization:
        quantization = getattr(config.get_text_config(), "quantization_config", None)
    if not quantization:
        return
    method = quantization.get("quant_method", "bitsandbytes")
    if method not in ("fp8", "mxfp4"):
        raise UserError(f"{name} is quantised with {method}, which cannot be read: use its original, with --quantize")
    quantization["dequantize"] = True
    if not quiet:
        say_once(f"{name} is stored in {method}, and is dequantised as it loads")


def buffers_in_fp32(lm: PreTrainedModel) -> None:
    """Make every buffer fp32. Constants that loading in 16 bits rounded, such as Gemma's scale, are made anew."""
    rounded = [name for name, buffer in lm.named_buffers() if buffer.is_floating_point() and buffer.itemsize == 2]
    if not rounded:
        return
    with no_init_weights():  # Its weights are then never touched, and take no memory.
        exact = type(lm)._from_config(copy.deepcopy(lm.config), dtype=torch.float32)
    stored_names = lm.state_dict().keys()
    for name in rounded:
        buffer = lm.get_buffer(name) if name in stored_names else exact.get_buffer(name)
        owner, _, attribute = name.rpartition(".")
        setattr(lm.get_submodule(owner), attribute, buffer.float())


def hold_router_biases(lm: PreTrainedModel) -> None:
    """Turn the routers' biases into buffers, which stay in fp32. They only choose experts, and get no gradient."""
    for name, weight in list(lm.named_parameters()):
        owner, _, attribute = name.rpartition(".")
        if attribute in ("e_score_correction_bias", "expert_bias"):
            router = lm.get_submodule(owner)
            delattr(router, attribute)
            router.register_buffer(attribute, weight.data.float())


def fuse_gelu(lm: PreTrainedModel) -> None:
    """Replace transformers' tanh GELU by torch's, which computes the same function in one pass over memory."""
    names = [name for name, layer in lm.named_modules(remove_duplicate=False) if type(layer) is NewGELUActivation]
    for name in names:
        lm.set_submodule(name, torch.nn.GELU("tanh"))


def freeze_all_but_text(lm: PreTrainedModel) -> None:
    """Freeze any vision or audio tower, since it never sees an input."""
    if not _is_multimodal(lm.config):
        return
    text_modules = [text_part(lm), lm.get_output_embeddings(), getattr(lm, "score", None)]
    text_weights = {weight for module in text_modules if module is not None for weight in module.parameters()}
    other_weights = set(lm.parameters()) - text_weights
    for weight in other_weights:
        weight.requires_grad_(False)
    count = sum(weight.numel() for weight in other_weights)
    say_once(f"only the text part trains: the other {count:,} weights stay as they are")


def as_its_source(lm: PreTrainedModel, source: ModelSource, trust_remote_code: bool) -> PreTrainedModel:
    """Where transformers loaded a multimodal checkpoint's text part alone, put that back into the whole."""
    config = source.root.load(transformers.AutoConfig, trust_remote_code=trust_remote_code)
    if not _is_multimodal(config) or _is_multimodal(lm.config):
        return lm
    dequantize_on_load(config, source.name, quiet=True)
    # As it is stored, the source is only mapped from its files, so the host holds no second copy of the text part.
    whole = source.root.load(transformers.AutoModelForImageTextToText, config=config, dtype="auto")
    vocabulary_size = len(lm.get_input_embeddings().weight)
    if vocabulary_size > len(whole.get_input_embeddings().weight):
        whole.resize_token_embeddings(vocabulary_size, mean_resizing=False)
    in_whole = {plain_path(key): weight for key, weight in whole.named_parameters(remove_duplicate=False)}
    if any(key not in in_whole or in_whole[key].shape != weight.shape for key, weight in lm.named_parameters()):
        warn(f"the text part of {source.name} does not fit back into its class, so it is exported alone")
        return lm
    for key, weight in lm.named_parameters():
        in_whole[key].data = weight.data
    return whole.float()


def _weight_files(root: ModelSource) -> list[Path]:
    filenames = {"model.safetensors"}
    if index := root.file("model.safetensors.index.json"):
        filenames = set(json.loads(index.read_bytes())["weight_map"].values())
    paths = [root.file(filename) for filename in sorted(filenames)]
    return [path for path in paths if path]


def unloaded_tensors(lm: PreTrainedModel, source: ModelSource) -> dict[str, torch.Tensor]:
    """Return the source's layers that transformers passes over, such as those that predict several tokens."""
    files = [safetensors.safe_open(path, "pt") for path in _weight_files(source.root)]
    file_of = {key: file for file in files for key in file.keys()}  # noqa: SIM118
    loaded = lm.state_dict()
    tensors: dict[str, torch.Tensor] = {}
    for pattern in lm._keys_to_ignore_on_load_unexpected or ():
        keys = [key for key in file_of if re.search(pattern, key) and key not in loaded]
        is_unquantised = all(file_of[key].get_slice(key).get_dtype() in ("F32", "F16", "BF16") for key in keys)
        is_layer = any(key.endswith(".weight") for key in keys)  # and not an old buffer
        if is_unquantised and is_layer:
            tensors |= {key: file_of[key].get_tensor(key) for key in keys}
    return tensors


def copy_processor_files(source: ModelSource, folder: Path) -> None:
    """Copy the files with which a multimodal model reads images and video."""
    for filename in _PROCESSOR_FILES:
        if path := source.root.file(filename):
            shutil.copyfile(path, folder / filename)


def rehearse_export(lm: PreTrainedModel, tokenizer: PreTrainedTokenizerFast, source: ModelSource) -> None:
    """Write all of an export but its weights, so that what would fail after the last step fails before the first."""
    with tempfile.TemporaryDirectory() as folder:
        copy_processor_files(source, Path(folder))
        if _is_multimodal(lm.config) and not any(Path(folder).iterdir()):
            warn(f"no processor files were found for {source.name}, so its export will have none")
        try:
            copy.deepcopy(lm.config).save_pretrained(folder)
            tokenizer.save_pretrained(folder)
        except Exception as error:  # Each class validates in a way of its own.
            reason = " ".join(str(error).split())[:300]
            raise UserError(f"{source.name} could not be exported after training: fix its files ({reason})") from None
