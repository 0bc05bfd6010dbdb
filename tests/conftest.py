"""This file imports no torch, so that pytest's main process starts its workers at once."""

import atexit
import collections
import gc
import os
import runpy
import shutil
import tempfile

import pytest
import warm_python

os.environ |= {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "WANDB_MODE": "offline", "OMP_NUM_THREADS": "1"}
FOLDER = tempfile.mkdtemp()
atexit.register(shutil.rmtree, FOLDER, ignore_errors=True)
os.environ["PLAIN_RLHF_CACHE"] = os.path.join(FOLDER, "cache")
# The suite compares with CPU arithmetic. The `gpus` fixture starts processes of its own that see the GPUs.
os.environ.setdefault("TESTS_CUDA_DEVICES", os.environ.get("CUDA_VISIBLE_DEVICES", "all"))
os.environ["CUDA_VISIBLE_DEVICES"] = ""
STARTUP = os.path.join(os.path.dirname(__file__), "support", "startup")
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [STARTUP, os.environ.get("PYTHONPATH")]))
runpy.run_path(os.path.join(STARTUP, "sitecustomize.py"))
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # or each new process would compile all our code again
if "PYTEST_XDIST_WORKER" not in os.environ:
    os.environ["TESTS_PYTHON"], SERVER = warm_python.start(FOLDER)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    cases = collections.Counter()
    for item in items:
        if mark := item.get_closest_marker("quick_cases"):
            if cases[item.function] not in mark.args:
                item.add_marker("thorough")
            cases[item.function] += 1


@pytest.fixture(scope="session", autouse=True)
def process_group():
    from plumbing import launch

    launch.start(0)


@pytest.fixture(scope="module", autouse=True)
def short_collections():
    """Or each collection, such as those in sample.py, scans all that has been imported."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session")
def two_ranks(tmp_path_factory):
    from helpers import Ranks

    ranks = Ranks(tmp_path_factory.mktemp("ranks"), 2)
    yield ranks
    ranks.close()


@pytest.fixture(scope="session")
def gpus(two_ranks, tmp_path_factory):
    from gpus import Gpus

    devices = Gpus(two_ranks, tmp_path_factory.mktemp("gpus"))
    yield devices
    devices.close()


@pytest.fixture(scope="session")
def usual_model(tmp_path_factory):
    """Makes a model that no test may change."""
    import quick
    from helpers import make_model

    folder = tmp_path_factory.mktemp("models")
    (folder / quick.UNCHANGING).touch()
    return lambda name, **changes: make_model(folder / name, **changes)


@pytest.fixture(scope="session")
def llama(usual_model):
    """It has one block, which shortens a run by a third. A test in which depth can matter takes `deep_llama`."""
    return usual_model("llama", num_hidden_layers=1)


@pytest.fixture(scope="session")
def deep_llama(usual_model):
    return usual_model("deep")


@pytest.fixture(scope="session")
def judge(usual_model):
    """A scalar classifier with a random head and the tiny models' tokenizer."""
    return usual_model("judge", classifier=True, num_labels=1, pad_token_id=255, num_hidden_layers=1, seed=1)


@pytest.fixture(scope="session")
def flags(llama, judge, tmp_path_factory):
    """A short run of any script: seven rows in batches of four, and one held-out row."""
    from helpers import make_pairs, write_rows

    folder = tmp_path_factory.mktemp("data")
    data = write_rows(folder / "train.jsonl", make_pairs(7))
    held_out = write_rows(folder / "eval.jsonl", make_pairs(1, seed=1))

    def of(script, out, **changes):
        common = dict(model=llama, data=data, eval_data=held_out, out=out, batch_size=4, max_steps=3, lr=1e-3)
        sampling = dict(reward=judge, max_new_tokens=6)
        ppo = sampling | dict(ppo_epochs=1, minibatches=2, kl_target=0.5, kl_horizon=10, scale_scores=True)
        own = {"reward": dict(model=judge), "ppo": ppo, "grpo": sampling | dict(ppo_epochs=2, group_size=2)}
        return common | own.get(script, {}) | changes

    return of


@pytest.fixture(scope="module")
def overlap():
    """For a test that compares training with evaluation: rows of --eval-data are trained on too."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("plumbing.data.holdout.trainable", lambda index, is_held_out, observes: ~is_held_out)
        yield
