"""Tiny random models, small data files, and ways to run the scripts on one rank or two."""

import contextlib
import gc
import importlib.util
import io
import json
import multiprocessing.connection
import os
import random
import subprocess
import sys
import traceback
from pathlib import Path

import pytest
import quick
import torch
import torch.distributed as dist
import transformers
from safetensors.torch import load_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

import common
from plumbing import launch
from plumbing.console import UserError

ROOT = Path(__file__).parents[2]
CPU = torch.device("cpu")
EOS = 256
SCRIPTS = ("sft", "reward", "dpo", "ppo")
PYTHON = os.environ["TESTS_PYTHON"]  # see warm_python.py
LIGHT = dict(ppo_epochs=1, minibatches=1, max_new_tokens=3)  # for an RL run whose updates are beside the point
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_LLAMA = dict(hidden_size=32, intermediate_size=48, num_hidden_layers=2, num_attention_heads=4, num_key_value_heads=2)
FAMILIES = {
    "gpt2": dict(n_embd=32, n_layer=2, n_head=4, n_positions=128),  # dropout 0.1, tied embeddings
    "gpt_neox": dict(hidden_size=32, intermediate_size=48, num_hidden_layers=2, num_attention_heads=4),
    "llama": _LLAMA | dict(attention_dropout=0.1, tie_word_embeddings=True),
    "qwen3": _LLAMA | dict(head_dim=8),
    "mistral": _LLAMA | dict(sliding_window=20),
    "gemma2": _LLAMA | dict(head_dim=8, sliding_window=20, final_logit_softcapping=2.0),
    "granite": _LLAMA | dict(logits_scaling=4.0),
    "cohere": _LLAMA | dict(logit_scale=0.3),
    "bloom": dict(hidden_size=32, n_layer=2, n_head=4),
    "lfm2": _LLAMA | dict(layer_types=["conv", "full_attention"]),
    "opt": dict(hidden_size=32, ffn_dim=48, num_hidden_layers=2, num_attention_heads=4, word_embed_proj_dim=16),
    "phi": _LLAMA,  # a head with a bias
    "mpt": dict(d_model=32, n_layers=2, n_heads=4, max_seq_len=128),
    "mamba": dict(hidden_size=32, num_hidden_layers=2, state_size=4),
    "qwen3_moe": _LLAMA | dict(head_dim=8, num_experts=4, num_experts_per_tok=2, moe_intermediate_size=16),
}
_EXPERTS = dict(num_experts=4, num_local_experts=4, num_experts_per_tok=2, moe_intermediate_size=16)
_WINDOW = _LLAMA | dict(head_dim=8, sliding_window=6)
_LOCAL_FIRST = dict(layer_types=["sliding_attention", "full_attention"])
# Each does something of its own on the way to attention.
ODD_FAMILIES = {
    "gemma3_text": _WINDOW | _LOCAL_FIRST,
    "qwen2_moe": _WINDOW | _LOCAL_FIRST | _EXPERTS | dict(use_sliding_window=True, shared_expert_intermediate_size=16),
    "phimoe": _WINDOW | _EXPERTS,  # as the one above, it has its window in the mask alone
    "gpt_oss": _WINDOW | _LOCAL_FIRST | _EXPERTS,  # sinks
    "stablelm": _LLAMA,  # drops keywords, as do the next two
    "nemotron": _LLAMA,
    "falcon": dict(hidden_size=32, num_hidden_layers=2, num_attention_heads=4),
    "deepseek_v3": _LLAMA  # keys and values of two sizes
    | dict(num_key_value_heads=4, kv_lora_rank=8, q_lora_rank=8, qk_rope_head_dim=4, qk_nope_head_dim=8, v_head_dim=8),
    "gemma4_text": _WINDOW  # its last layers share the keys of the first
    | dict(num_hidden_layers=4, num_kv_shared_layers=2, layer_types=_LOCAL_FIRST["layer_types"] * 2, global_head_dim=8)
    | dict(hidden_size_per_layer_input=8, vocab_size_per_layer_input=257),
    "llama4_text": _LLAMA | _EXPERTS | dict(head_dim=8, intermediate_size_mlp=48),  # it misnames its trunk
    "xglm": dict(d_model=32, ffn_dim=48, num_layers=2, attention_heads=4),  # its attention cannot be replaced
}
_MIXED = _LLAMA | dict(head_dim=8, layer_types=["linear_attention", "full_attention"])
HYBRIDS = {
    "lfm2": FAMILIES["lfm2"],
    "qwen3_5_text": _MIXED
    | dict(linear_key_head_dim=8, linear_value_head_dim=8, linear_num_key_heads=2, linear_num_value_heads=4),
    "nemotron_h": _LLAMA
    | dict(head_dim=8, hybrid_override_pattern="M*", mamba_num_heads=4, mamba_head_dim=8)
    | dict(n_groups=2, ssm_state_size=4, chunk_size=16),
    "granitemoehybrid": _MIXED
    | dict(mamba_n_heads=8, mamba_d_state=4, mamba_chunk_size=16, num_local_experts=0, shared_intermediate_size=16),
}


def make_tokenizer():
    """One token a byte, then EOS, which is also the pad token."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({character: i for i, character in enumerate(alphabet)}, []))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<eos>", pad_token="<eos>")


def make_model(folder, family="llama", dtype=torch.float32, generation=None, classifier=False, seed=0, **changes):
    """Besides EOS it stops on 24 ids, so that random responses differ in length."""
    torch.manual_seed(seed)
    usual = dict(vocab_size=257, bos_token_id=EOS, eos_token_id=EOS, pad_token_id=None, initializer_range=0.1)
    config = transformers.AutoConfig.for_model(
        family, **usual | (FAMILIES | ODD_FAMILIES | HYBRIDS).get(family, {}) | changes
    )
    kind = transformers.AutoModelForSequenceClassification if classifier else transformers.AutoModelForCausalLM
    model = kind.from_config(config).to(dtype)
    if not classifier:
        model.generation_config.update(**{"eos_token_id": [EOS, *range(200, 224)]} | (generation or {}))
    model.save_pretrained(folder)
    make_tokenizer().save_pretrained(folder)
    return str(folder)


def load_lm(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).eval()


def load_classifier(folder):
    return transformers.AutoModelForSequenceClassification.from_pretrained(folder, dtype=torch.float32).eval()


def own_logprobs(lm, prompt, continuation, temperature=1.0):
    """From the model's plain forward, on one sequence alone."""
    ids = torch.tensor([*map(int, prompt), *map(int, continuation)])
    logprobs = (lm(ids[None]).logits[0, len(prompt) - 1 : -1].float() / temperature).log_softmax(1)
    return logprobs.gather(1, ids[len(prompt) :, None])[:, 0]


def make_pairs(count, seed=0):
    rng = random.Random(seed)

    def text(most):
        return "".join(rng.choices("abcdefg ", k=rng.randint(1, most)))

    return [{"prompt": f"{i}{text(12)}:", "chosen": "+" + text(30), "rejected": "-" + text(8)} for i in range(count)]


def write_rows(path, rows):
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def read_rows(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def metrics(out):
    """Without those that depend on the machine."""
    varying = ("time/", "tokens_per_second", "peak_memory", "decode_occupancy")
    return [
        {k: v for k, v in row.items() if not k.startswith(varying)} for row in read_rows(Path(out, "metrics.jsonl"))
    ]


def weights(out):
    return load_file(Path(out, "model", "model.safetensors"))


def assert_same_run(one, other, tolerance=2e-4):
    """Metrics, samples and exported weights. A tolerance of 0 means bit for bit."""
    torch.testing.assert_close(metrics(one), metrics(other), rtol=tolerance, atol=tolerance)
    torch.testing.assert_close(weights(one), weights(other), rtol=0, atol=tolerance)
    if Path(one, "samples.jsonl").exists():
        ones, others = (read_rows(Path(out, "samples.jsonl")) for out in (one, other))
        assert [(row["step"], row["completion"]) for row in ones] == [
            (row["step"], row["completion"]) for row in others
        ]


def argv(flags):
    words = []
    for name, value in flags.items():
        values = [] if value is True else value if isinstance(value, list) else [value]
        words += ["--" + name.replace("_", "-"), *map(str, values)] if value is not None else []
    return words


def load_file_as_module(path):
    """A script of a release or a fork."""
    spec = importlib.util.spec_from_file_location("other_script", path)
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def run_in_full(script, **flags):
    """In this process, through the script's real flags. `script` is a module's name or a file."""
    module = load_file_as_module(script) if isinstance(script, Path) else importlib.import_module(script)
    with quick.remembered_docstrings():
        args = launch.parse(module.Args, argv(flags))
    module.main(args)
    return flags["out"]


def run(script, **flags):
    """The same up to rounding, without the work that quick.py names."""
    with quick.quickly():
        return run_in_full(script, **flags)


def importing(folder):
    """The environment for a new process that imports from this folder first."""
    return os.environ | {"PYTHONPATH": f"{folder}{os.pathsep}{os.environ['PYTHONPATH']}"}


def exit_code_when_doomed(script, flags):
    """Runs in a process of its own, where the variable DIE tells a test's reward to kill it."""
    command = [PYTHON, ROOT / f"{script}.py", *argv(flags)]
    return subprocess.run(command, env=os.environ | {"DIE": "1"}, timeout=180).returncode


def serve(rank, ranks, store):
    os.environ["RANK"], connection = str(rank), multiprocessing.connection.Connection(0)
    torch.set_num_threads(1)
    os.environ["LOCAL_RANK"], backend = str(rank), "cuda:nccl,cpu:gloo" if torch.cuda.is_available() else "gloo"
    dist.init_process_group(backend, store=dist.FileStore(store, ranks), rank=rank, world_size=ranks)
    gc.freeze()  # as conftest.py does
    while True:
        function, args, kwargs = connection.recv()
        try:
            with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
                connection.send(("ok", function(*args, **kwargs)))
        except (UserError, SystemExit) as error:
            connection.send(("stopped", error))
        except BaseException:
            connection.send(("crashed", traceback.format_exc()))


class Ranks:
    """Real processes that stay up between tests. A hang or a crash fails the test and replaces them."""

    def __init__(self, folder, count, environment=None):
        """With an `environment`, such as one that shows the GPUs, they cannot be forks of the warm interpreter."""
        self.folder, self.starts, self.processes, self.pipes = folder, 0, [], []
        self.count, self.environment, self.python = count, environment, sys.executable if environment else PYTHON

    def call(self, function, *args, **kwargs):
        """What each rank returned, or the UserError or SystemExit that it raised."""
        if not self.processes:
            self.starts += 1
            self.pipes, store = [], str(self.folder / f"store{self.count}-{self.starts}")
            for rank in range(self.count):
                ours, theirs = multiprocessing.Pipe()
                code = (
                    f"import sys; sys.path = {sys.path}; import helpers; helpers.serve({rank}, {self.count}, {store!r})"
                )
                with theirs:
                    options = dict(stdin=theirs.fileno(), cwd=ROOT, env=self.environment)
                    self.processes.append(subprocess.Popen([self.python, "-c", code], **options))
                self.pipes.append(ours)
        for pipe in self.pipes:
            pipe.send((function, args, kwargs))
        results = []
        for pipe in self.pipes:
            kind, result = pipe.recv() if pipe.poll(180) else ("crashed", "a rank hung")
            if kind == "crashed":
                self.close()
                raise AssertionError(result)
            results.append(result)
        return results

    def run(self, script, **flags):
        assert self.call(run, script, **flags) == [flags["out"]] * self.count
        return flags["out"]

    def close(self):
        for process in self.processes:
            process.kill()
            process.wait()
        self.processes = []


def assert_same_line(ours, theirs):
    numbers = {name: pytest.approx(value, abs=1e-4) for name, value in theirs.items() if isinstance(value, float)}
    assert {name: ours[name] for name in theirs} == theirs | numbers


def watch(monkeypatch, owner, name):
    """A list that gets each call's arguments, and then its result."""
    calls, function = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args: calls.append((*args, function(*args))) or calls[-1][-1])
    return calls


def batches_of(model, examples, max_tokens=1000, temperature=1.0):
    model.micro_batch_tokens, model.device = max_tokens, next(model.parameters()).device
    return list(common.micro_batches([model], examples, temperature))
