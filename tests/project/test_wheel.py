"""The built wheel, outside the checkout, in a folder whose own files have our modules' names."""

import importlib.metadata
import os
import shutil
import subprocess

from helpers import PYTHON, ROOT, argv, importing, metrics, read_rows


def test_the_console_scripts_ignore_the_users_own_reward_py(flags, tmp_path):
    source = tmp_path / "source"
    for path in ROOT.iterdir():
        if path.is_file() or path.name in ("fastpath", "plumbing", "examples", "benchmarks", "tests"):
            source.mkdir(exist_ok=True)
            (shutil.copy if path.is_file() else shutil.copytree)(path, source / path.name)
    pip, site, work = (
        [PYTHON, "-m", "pip", "-q", "--disable-pip-version-check"],
        tmp_path / "site",
        tmp_path / "work",
    )
    offline = ["--no-deps", "--no-index"]
    subprocess.run([*pip, "wheel", *offline, "--no-build-isolation", "-w", tmp_path, source], check=True)
    subprocess.run([*pip, "install", *offline, "--target", site, *tmp_path.glob("*.whl")], check=True)
    shutil.rmtree(source)
    (wheel,) = importlib.metadata.distributions(path=[str(site)])
    names = {
        f"plain-rlhf-{name}" for name in ("sft", "reward", "dpo", "ppo", "grpo", "distill", "sample", "export", "plot")
    }
    assert {entry.name for entry in wheel.entry_points} == names == {path.name for path in (site / "bin").iterdir()}
    assert all(callable(entry.load()) for entry in wheel.entry_points)
    modules = [site / entry.module.replace(".", "/") for entry in wheel.entry_points]
    assert all(path.with_suffix(".py").is_file() or (path / "__main__.py").is_file() for path in modules)

    shared = {path.relative_to(ROOT) for name in ("fastpath", "plumbing") for path in (ROOT / name).rglob("*.py")}
    assert [path for path in shared if not (site / path).is_file()] == [] and not (site / "tests").exists()

    work.mkdir()
    (work / "reward.py").write_text("def size(completions):\n    return [len(text) for text in completions]\n")
    for name in ("common", "sample"):
        (work / f"{name}.py").write_text("raise SystemExit('the wrong file')\n")
    environment = importing(site) | {"PATH": f"{site / 'bin'}{os.pathsep}{os.environ['PATH']}"}

    def call(*words):
        subprocess.run(words, cwd=work, env=environment, check=True, timeout=180)

    torchrun = [PYTHON, "-m", "torch.distributed.run", "--master-addr", "127.0.0.1", "--standalone"]
    call(*torchrun, "--nproc-per-node", "2", "--no-python", "plain-rlhf-reward", *argv(flags("reward", "trained")))
    assert len(metrics(work / "trained")) == 4
    named = dict(model=flags("sft", None)["model"], reward=["reward.py:size", "trained/checkpoints/step-3"])
    call("plain-rlhf-grpo", *argv(flags("grpo", "grpo", reward="reward.py:size", max_steps=1)))
    assert metrics(work / "grpo")[1]["grad_norm"] > 0
    call("plain-rlhf-sample", *argv(named), "--data", flags("sft", None)["data"], "--max-new-tokens", "4")
    lines = read_rows(work / "runs/sample/samples.jsonl")
    assert len(lines) == 7 and all(line["score/1"] == len(line["completion"]) for line in lines)
