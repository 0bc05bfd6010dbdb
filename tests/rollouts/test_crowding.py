"""An episode does not depend on its rank, the size of the cache, or the order in which tools answer."""

import dataclasses

import numpy as np
import pytest
from helpers import assert_same_run, metrics, run

from plumbing.sampling import cache_size, own_engine, scheduler

OWN_CODE = """
import asyncio, os, random

order = random.Random(os.environ.get("ORDER"))

async def tool(completion):
    for _ in range(order.randrange(3)):
        await asyncio.sleep(order.random() / 200)
    return None if completion.endswith(tuple("abcdef")) else "[ok]"

def score(prompts, completions):
    return [(text.count("[ok]") + len(text) / 10) * (int(prompt[0]) % 3) for prompt, text in zip(prompts, completions)]
"""
LONG = dict(max_new_tokens=60, batch_size=12, group_size=3, ppo_epochs=1, kl_coef=0, max_steps=2, eval_every=1)


@pytest.fixture(scope="module")
def long_run(flags, deep_llama, tmp_path_factory):
    code = tmp_path_factory.mktemp("own") / "my.py"
    code.write_text(OWN_CODE)
    tool = dict(environment=f"{code}:tool", reward=f"{code}:score", stop=list("abcdefghijklmnopqrstuvwxyz"))
    return lambda out, **changes: flags("grpo", out, model=deep_llama, **LONG | tool | changes)


@pytest.fixture(scope="module")
def roomy(long_run, tmp_path_factory):
    return run("grpo", **long_run(tmp_path_factory.mktemp("roomy")))


def run_crowded(seed, flags):
    """Tools answer in the seed's order, rooms are tight, and for odd seeds the host looks as rarely as on a GPU.

    Returns how many rows were evicted.
    """
    evicted, plan, capacity = [], scheduler.Scheduler.plan, cache_size.capacity

    def counted(self):
        held = [row for row in self._requests.values() if row.slots]
        result = plan(self)
        evicted.extend(row for row in held if not row.slots)
        return result

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ORDER", str(seed))
        patch.setattr(scheduler.Scheduler, "plan", counted)
        patch.setattr(
            cache_size, "capacity", lambda *args: dataclasses.replace(capacity(*args), min_growth=1, batch_size=5)
        )
        patch.setattr(own_engine, "steps_between_checks", lambda _: 1 + 7 * (seed % 2))
        run("grpo", **flags)
    return len(evicted)


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.quick_cases(0, 1)
def test_rollouts_are_the_same_on_any_ranks_with_any_cache_in_any_order(seed, roomy, long_run, two_ranks, tmp_path):
    rng = np.random.default_rng(seed)
    given = long_run(tmp_path, cache_gib=rng.uniform(2e-5, 4e-5), micro_batch_tokens=rng.integers(5, 200))
    assert sum(two_ranks.call(run_crowded, seed, given) if seed % 3 == 0 else [run_crowded(seed, given)]) > 0
    assert_same_run(tmp_path, roomy)
    assert all(line["turns"] > 2 and line["equal_groups"] > 0 < line["grad_norm"] for line in metrics(tmp_path)[1:])
