"""Load transformers models on the host, with LoRA or frozen layers, and refuse those that cannot work."""

import contextlib
import functools
import json
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

import safetensors
import torch
import transformers
from torch import nn

import common
from fastpath.paths import Paths, WithPaths, blocks
from fastpath.positions import max_positions, stated_positions
from plumbing.chat import templates, tokenizers
from plumbing.console import UserError, say, say_once, warn
from plumbing.flags import Count, Fixed, Inherited, MayChange, Needs, Place, Positive
from plumbing.models import adapters, families, host_memory, overlays, quantize, token_rows
from plumbing.models.adapters import import_peft
from plumbing.models.overlays import as_list
from plumbing.storage import model_names
from plumbing.storage.model_names import commit, location, tokenizer_source

_ENDLESS = 2**20  # tokens, for a model that states no positions


@dataclass(frozen=True)
class ModelArgs:
    """The model, and which of its weights train."""

    model: Place[str]
    """A causal LM: its hub name or NAME@REVISION, its folder, a LoRA adapter's folder, or RUN/checkpoints/step-N."""
    lora_rank: Fixed[Count] = 0
    """Train LoRA adapters of this rank on every linear layer. 0 trains all weights."""
    lora_alpha: Annotated[Fixed[Positive[float] | None], Needs("lora_rank")] = None
    """LoRA's update is scaled by alpha / rank. None is twice the rank."""
    lora_experts: Annotated[Fixed[bool], Needs("lora_rank")] = False
    """Also train adapters on fused experts. Each pass then makes a copy of their weights, and so does the sampler."""
    train_top_layers: Fixed[Count] = 0
    """Train only the last N blocks, and any value or score head. 0 trains all."""
    precision: Literal["auto", "bf16", "fp32"] = "auto"
    """Of computation and frozen weights; auto is bf16 on a GPU that has it, else fp32. Trained weights are fp32."""
    trust_remote_code: MayChange[bool] = False
    """Run the Python code that comes with a model."""
    quantize: Fixed[Literal["4bit", "8bit"] | None] = None
    """Hold the frozen linear layers of every model in this many bits. Training then needs --lora-rank."""
    train_template_tokens: Fixed[bool] = True
    """Where the embeddings are frozen, still train the rows of a template's tokens that the model does not know."""
    all_template_tokens: Inherited[bool] = True
    """This is no flag. A --chat-template of a release up to 08c9a8b added only the control tokens of a plain chat."""

    @property
    def dtype(self) -> torch.dtype:
        native = torch.cuda.is_available() and torch.cuda.is_bf16_supported(including_emulation=False)
        return torch.bfloat16 if self.precision == "bf16" or (self.precision == "auto" and native) else torch.float32


@contextlib.contextmanager
def _loading(name: str) -> Iterator[None]:
    if Path(name, "args.json").is_file() and not Path(name, "config.json").is_file():
        model, checkpoint = Path(name, "model"), Path(name, "checkpoints", "step-N")
        raise UserError(f"{name} is a run's folder: its model is {model}, once the run has finished, or {checkpoint}")
    try:
        yield
    except Exception as error:  # the hub, safetensors and each config class raise types of their own
        if isinstance(error, UserError | MemoryError) or "allocate memory" in str(error):
            raise
        if "trust_remote_code" in str(error):
            raise UserError(f"{name} runs Python code of its own: if you trust it, add --trust-remote-code") from None
        reason = str(error).strip().partition("\n")[0][:300]
        raise UserError(f"cannot load the model {name}; give a hub name or a model's folder ({reason})") from None


def load_config(name: str, trust_remote_code: bool = False) -> Any:
    with _loading(name):
        if base := model_names.base_of(name):
            return load_config(base, trust_remote_code)
        return model_names.load(transformers.AutoConfig, name, trust_remote_code=trust_remote_code)


def load_tokenizer(args: ModelArgs, chat_template: str | None = None) -> Any:
    """The model's tokenizer, with a chat template. No weights are read."""
    config = load_config(args.model, args.trust_remote_code)
    if config.is_encoder_decoder:
        raise UserError(f"{args.model} is an encoder-decoder model ({config.model_type}): give a causal LM")
    tokenizer = stored_tokenizer(args.model, args.trust_remote_code, tokenizers.load)
    tokenizer.checkpoint_stops = _configured_stops(args.model, config)  # so that the data's turns can end on them
    tokenizer.is_for_chats = bool(tokenizer.had_template or chat_template or model_names.checkpoint(args.model))
    tokenizer.prompting = model_names.notes(args.model)
    if chat_template and tokenizer.prompting.get("prompt_format") == "raw":  # which would leave that template unused
        del tokenizer.prompting["prompt_format"]
    known = len(tokenizer)
    _set_template(tokenizer, chat_template, args.trust_remote_code, args.all_template_tokens)
    tokenizer.has_grown = len(tokenizer) > known
    return tokenizer


def _configured_stops(name: str, config: Any) -> list[int]:
    """What the model's `generation_config` will hold once it is loaded."""
    try:
        return as_list(model_names.load(transformers.GenerationConfig, model_names.root_of(name)).eos_token_id)
    except (OSError, ValueError):  # as transformers does, where there is no such file
        return as_list(getattr(config.get_text_config(), "eos_token_id", None))


def check(args: ModelArgs, trains: bool = True) -> None:
    """Before the data is tokenised: refuse what can be refused with no weights in memory."""
    config, name = load_config(args.model, args.trust_remote_code), args.model
    if not families.is_causal(config):
        raise UserError(f"{name} ({config.model_type}) is not a causal LM")
    families.widen(config, name, quiet=True)
    if trains and args.quantize and not args.lora_rank:
        raise UserError("--quantize needs --lora-rank, such as 16: quantised weights cannot be trained")
    if args.lora_rank:
        import_peft()
    if args.quantize:
        quantize.import_bitsandbytes()
    check_files(name)


def check_files(name: str) -> None:
    """A folder's weights must be there, and whole."""
    if base := model_names.base_of(name):
        return check_files(base)
    if Path(name).is_dir() and not [*Path(name).glob("*.safetensors"), *Path(name).glob("*.bin")]:
        raise UserError(f"cannot load the model {name}: its folder has no weights")
    for path in Path(name).glob("model*.safetensors"):
        with _loading(name), safetensors.safe_open(path, "pt"):
            pass


def _set_template(tokenizer: Any, chat_template: str | None, trust_remote_code: bool, all_tokens: bool) -> None:
    if chat_template is not None:
        lender = functools.partial(stored_tokenizer, trust_remote_code=trust_remote_code)
        tokenizers.set_template(tokenizer, chat_template, lender, all_tokens)


def stored_tokenizer(name: str, trust_remote_code: bool = False, load: Callable[..., Any] = tokenizers.saved) -> Any:
    """As it was saved, which may be with no template. A checkpoint's is as its run would save it."""
    if not (found := model_names.checkpoint(name)):
        source = tokenizer_source(name)
        return load(location(source), trust_remote_code, commit(source))
    tokenizer = stored_tokenizer(found.start, trust_remote_code, tokenizers.load)
    _set_template(tokenizer, found.chat_template, trust_remote_code, found.settings.get("all_template_tokens", False))
    return tokenizer


def fit_length(args: ModelArgs, max_length: int | None) -> int:
    """The positions that the model has, or `max_length` if that is less."""
    config, wanted = load_config(args.model, args.trust_remote_code), max_length or _ENDLESS
    limit, stated = max_positions(config) or wanted, stated_positions(config) or wanted
    if stated < min(limit, wanted):
        say_once(f"{args.model} states {stated} positions, and its RoPE scaling is taken to make that {limit}")
    if max_length and limit < max_length:
        say_once(f"{args.model} has {limit} positions, so --max-length is {limit}, not {max_length}")
    return min(limit, wanted)


def is_classifier(name: str, trust_remote_code: bool = False) -> bool:
    """Was it saved with a score head? No weights are read."""
    if found := model_names.checkpoint(name):
        return found.is_reward
    if folder := model_names.adapter_folder(name):
        return json.loads((folder / "adapter_config.json").read_text()).get("task_type") == "SEQ_CLS"
    return any("Classification" in kind for kind in load_config(name, trust_remote_code).architectures or ())


def load_pretrained(
    name: str,
    classifier: bool,
    dtype: torch.dtype,
    trust_remote_code: bool = False,
    for_device: bool = False,
    num_labels: int | None = None,
) -> tuple[Any, set[str]]:
    """A causal LM or sequence classifier with any overlays merged in, and the names of weights that it did not find.

    A whole model's weights stay as stored unless `dtype` is fp32, so a host never holds an upcast copy that it does not
    need. Even then they do if they are `for_device` and that is a GPU, to which they go a block at a time.
    """
    with _loading(name):
        root, *over = model_names.chain(name)
        heads = [size for size in map(overlays.labels, over if classifier else ()) if size]
        load = functools.partial(_load_whole, root, classifier, trust_remote_code, heads[-1] if heads else num_labels)
        if over and host_memory.ranks_here() > 1:  # as it is stored, a model takes no rank's own memory
            host_memory.check_copies(load("auto")[0], name)
        upcasts_now = over or (dtype == torch.float32 and not (for_device and torch.cuda.is_available()))
        lm, missing = load(torch.float32 if upcasts_now else "auto")
        if over or dtype == torch.float32:
            families.buffers_in_fp32(lm)
        for each in over:
            lm = overlays.apply(lm, each, stored_tokenizer(each, trust_remote_code))
    # Evaluation mode for good: it is the one switch that turns off every kind of dropout.
    return lm.eval(), missing - ({"score.weight"} if heads else set())


def _load_whole(
    name: str, classifier: bool, trust_remote_code: bool, labels: int | None, dtype: Any
) -> tuple[Any, set[str]]:
    config = load_config(name, trust_remote_code)
    with _loading(name):
        config.update({"num_labels": labels} if labels else {})
        families.widen(config, name)
        options = {"config": config, "dtype": dtype, "trust_remote_code": trust_remote_code}
        lm, report = model_names.load(
            families.model_class(config, classifier), name, output_loading_info=True, **options
        )
        families.hold_router_biases(lm)
        families.fuse_gelu(lm)
        quantize.load_factors(lm, model_names.file(name, quantize.FACTORS))
    return lm, set(report["missing_keys"])


def load_start(
    args: ModelArgs,
    tokenizer: Any,
    classifier: bool,
    dtype: torch.dtype,
    head_gain: float = 0.0,
    for_device: bool = False,
) -> Any:
    """The model that training starts from. A new score head has the deviation `head_gain / sqrt(hidden + 1)`."""
    lm, missing = load_pretrained(args.model, classifier, dtype, args.trust_remote_code, for_device, int(classifier))
    if classifier and not isinstance(getattr(lm, "score", None), nn.Linear):
        raise UserError(f"{args.model} ({lm.config.model_type}) is not a causal LM that can take a score head")
    if "score.weight" in missing:
        generator = torch.Generator().manual_seed(torch.initial_seed())  # --seed: the same head on every rank
        normal = torch.randn(lm.score.weight.shape, generator=generator)
        lm.score.weight.data = normal * head_gain / math.sqrt(lm.score.in_features + 1)
    if absent := sorted(missing - {"score.weight"}):
        raise UserError(f"{args.model} has no weights for {absent[0]}: give a whole causal LM")
    overlays.fit_embeddings(lm, len(tokenizer))
    return lm


def _make_trainable(lm: Any, args: ModelArgs, tokenizer: Any) -> None:
    """Add LoRA adapters and freeze layers as the flags say. A score head always trains."""
    host_memory.check_export(lm, args.model)
    families.rehearse_export(lm, tokenizer, args.model)
    lm.requires_grad_(True)
    families.freeze_all_but_text(lm)
    if args.lora_rank:
        adapters.describe(lm, args.lora_experts)
        torch.manual_seed(torch.initial_seed())  # the adapters depend on --seed, not on what loading drew
        config = adapters.config(lm, args.lora_rank, args.lora_alpha, args.lora_experts)
        import_peft().inject_adapter_in_model(config, lm).eval()
        adapters.compute_as_the_base(lm)
    if args.train_top_layers:
        top = set(blocks(lm)[-args.train_top_layers :].parameters())
        for parameter in set(lm.parameters()) - top:
            parameter.requires_grad_(False)
    if hasattr(lm, "score"):
        lm.score.requires_grad_(True)


def _prepare(model: WithPaths, args: ModelArgs, max_length: int, known: Paths | None) -> None:
    """For placing it: mark the layers to quantise, and the paths that are still to be checked."""
    quantize.mark(model.lm, args.quantize, args.model)
    if known is not None:
        return model.take(known)
    model.unchecked["trunk"] = max_length, args.model
    if torch.cuda.is_available() and args.precision == "auto" and args.dtype == torch.float32:
        warn(f"this GPU has no native bf16, so {args.model} computes in fp32, which takes more time and memory")


def load_policy(
    args: ModelArgs,
    tokenizer: Any,
    max_length: int,
    value_head: bool = False,
    frozen: bool = False,
    paths: Paths | None = None,
) -> common.Policy:
    """The starting model on the host. Once placed, it takes the fast paths that are exact up to `max_length`.

    `paths` are those of a copy that is already loaded, and spare a second check.
    """
    lm = load_start(args, tokenizer, False, args.dtype, for_device=True)
    policy = common.Policy(lm, value_head).eval()
    _prepare(policy, args, max_length, paths)
    if frozen:
        return policy.requires_grad_(False)
    _make_trainable(lm, args, tokenizer)
    stops_on_terminator = templates.stop_ids(tokenizer)[0] in as_list(lm.generation_config.eos_token_id)
    is_known = stops_on_terminator and not getattr(tokenizer, "has_grown", False)
    if args.train_template_tokens and not is_known and not lm.get_input_embeddings().weight.requires_grad:
        token_rows.add(lm, ids := templates.control_ids(tokenizer))
        say(f"the embeddings of {' '.join(tokenizer.convert_ids_to_tokens(ids))} train too")
    return policy


def load_scorer(
    args: ModelArgs,
    tokenizer: Any,
    max_length: int,
    offset: float = 0.0,
    head_gain: float = 0.0,
    paths: Paths | None = None,
) -> common.Scorer:
    """As `load_policy`, under a scalar head: the checkpoint's own, or else a new one as in `load_start`."""
    scorer = common.Scorer(load_start(args, tokenizer, True, args.dtype, head_gain, for_device=True), offset).eval()
    _prepare(scorer, args, max_length, paths)
    _make_trainable(scorer.lm, args, tokenizer)
    return scorer


@contextlib.contextmanager
def without_adapters(model: nn.Module) -> Iterator[None]:
    """Inside, a LoRA model is its starting model. peft's own switch flips requires_grad, which FSDP must not see."""
    has_adapters = any(hasattr(layer, "lora_A") for layer in model.modules())
    unscaled = import_peft().helpers.rescale_adapter_scale(model, 0.0) if has_adapters else contextlib.nullcontext()
    with unscaled, token_rows.unused(model):
        yield


class WithoutAdapters:
    """A LoRA policy's starting model, as a view of the same weights. Call it as you would the policy."""

    def __init__(self, policy: common.Policy) -> None:
        self.root = policy

    def __call__(self, batch: common.Batch, whole: bool = False) -> common.Output:
        with torch.no_grad(), without_adapters(self.root):
            return self.root(batch, whole)

    def __getattr__(self, name: str) -> Any:
        if name not in ("packed", "device", "micro_batch_tokens"):
            raise AttributeError(f"under LoRA the reference is a view of the policy, and has no `{name}` of its own")
        return getattr(self.root, name)
