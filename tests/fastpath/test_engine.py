"""The rollout engine: its schedule on the host, and its tokens beside a loop with no cache."""

import contextlib
import functools

import numpy as np
import pytest
import torch
from exactness import load
from gpus import on_exact_gpu
from helpers import load_lm, make_model, own_logprobs

from plumbing.sampling import SamplingConfig, Workload, local
from plumbing.sampling.own_engine import EngineOptions
from plumbing.sampling.scheduler import Capacity, Request, Scheduler


def new_row(number, length, limit):
    return Request.new(number, np.zeros(length), limit, np.zeros)


@pytest.mark.parametrize("ragged", [False, True])
@pytest.mark.parametrize("seed", range(20))
def test_no_row_ever_loses_or_shares_a_slot(seed, ragged):
    """Each slot holds its row's number and its position, in place of keys."""
    rng = np.random.default_rng(seed)
    rows = {i: new_row(i, int(rng.integers(1, 30)), int(rng.integers(1, 90))) for i in range(25)}
    capacity, steps = (
        Capacity(int(rng.integers(120, 900)), int(rng.integers(1, 26)), 120, min_growth=3),
        1 + 7 * (seed % 2),
    )
    schedule, slots = Scheduler(rows, capacity, ragged, steps), np.full((capacity.slots, 2), -1)
    while rows:
        for row in rows.values():
            if row.is_paused and rng.random() < 0.3:
                row.is_paused, row.length = False, min(row.length + int(rng.integers(20)), len(row.tokens) - 1)
        if all(row.is_paused for row in rows.values()):
            continue
        running, moves = schedule.plan()
        before = slots.copy()
        for source, target, count in moves:
            slots[target : target + count] = before[source : source + count]
        held = sorted((row for row in rows.values() if row.slots), key=lambda row: row.start)
        assert all(a.start + a.slots <= b for a, b in zip(held, [*(row.start for row in held[1:]), capacity.slots]))
        assert all(
            slots[r.start : r.start + r.cached].tolist() == [[r.number, i] for i in range(r.cached)] for r in held
        )
        assert 0 < len(running) <= capacity.batch_size and not any(row.is_paused for row in running)
        assert ragged or [row.start for row in running] == [i * schedule.width for i in range(len(running))]
        for row in running:
            row.length = min(row.length + steps, len(row.tokens))
            row.cached, row.is_paused = row.length - 1, rng.random() < 0.1
            assert row.length <= row.slots
            slots[row.start : row.start + row.cached] = np.reshape(
                [[row.number, i] for i in range(row.cached)], (-1, 2)
            )
            if row.length == len(row.tokens) or rng.random() < 0.02:
                del rows[row.number]


@pytest.mark.parametrize("ragged", [False, True])
def test_a_full_cache_evicts_a_paused_row_and_then_the_youngest_and_a_freed_place_is_taken(ragged):
    rows = {i: new_row(i, 10, 90) for i in range(5)}
    schedule = Scheduler(rows, Capacity(slots=100, batch_size=4, max_length=100, min_growth=10), ragged, 1)

    def held_at(length):
        for row in rows.values():
            row.length = length if row.slots and not row.is_paused else row.length
        schedule.plan()
        return [number for number, row in rows.items() if row.slots]

    assert held_at(10) == [0, 1, 2, 3]
    del rows[1]
    assert held_at(10) == [0, 2, 3, 4]
    rows[0].is_paused = True
    assert held_at(22) == [2, 3, 4]
    assert held_at(35) == [2, 3]


def plain_turn(lm, context, uniforms, stops):
    ids = []
    while len(ids) < len(uniforms) and not (ids and ids[-1] in stops):
        probs = (lm(torch.tensor([[*context, *ids]])).logits[0, -1] / 1.3).softmax(0)
        ids.append(int((probs.cumsum(0) <= uniforms[len(ids)]).sum()))
    return ids


@pytest.mark.parametrize(
    ("family", "on_gpu", "seed"),
    [
        *[("llama", False, seed) for seed in range(3)],
        ("gemma3_text", False, 3),
        ("llama", True, 4),
        *[(family, False, 6) for family in ("lfm2", "qwen3_5_text", "nemotron_h")],
        *(
            pytest.param(family, True, 5, marks=pytest.mark.thorough)
            for family in ("gpt2", "mistral", "gemma2", "qwen3_5_text")
        ),
    ],
)
@torch.no_grad()
@pytest.mark.quick_cases(0, 1, 5)
def test_turns_are_those_of_a_plain_loop_however_rows_move_wait_and_are_evicted(family, on_gpu, seed, tmp_path):
    folder, rng, stops, limit = make_model(tmp_path, family), np.random.default_rng(seed), list(range(30)), 36
    lm, uniforms = load_lm(folder), rng.random((9, limit), np.float32)
    prompts = [prompt for size in (1, 12, 5) for prompt in [rng.integers(256, size=size)] * 3]
    ids, paused, evicted, turns = [[] for _ in prompts], [], set(), []
    with on_exact_gpu() if on_gpu else contextlib.nullcontext() as gpu:
        config, policy = SamplingConfig(1.3, stops), load(folder)
        replays, capacity = gpu and gpu.replays, Capacity(slots=120, batch_size=6, max_length=12 + limit, min_growth=2)
        with local.open_local(policy, config, Workload([], []), EngineOptions(10, capacity=capacity)) as engine:
            for number, prompt in enumerate(prompts):
                engine.add(number, prompt, limit, functools.partial(np.resize, uniforms[number]))
            while engine.has_work or paused:
                held = [row for row in engine._requests.values() if row.slots]
                for number, turn in (engine.step() if engine.has_work else {}).items():
                    turns.append((number, list(ids[number]), turn))
                    kept = turn.ids[: rng.integers(1, len(turn) + 3)]  # as when a stop string is found late
                    ids[number] += [*kept.astype(int).tolist(), *rng.integers(256, size=rng.integers(7)).tolist()]
                    paused.append(number) if len(ids[number]) < limit else engine.release(number)
                evicted |= {row.number for row in held if not row.slots}
                for number in [number for number in paused if rng.random() < 0.4]:
                    engine.extend(number, ids[number])
                    paused.remove(number)
    assert evicted and len(turns) > 20 and (not gpu or gpu.replays > replays)
    for number, before, turn in turns:
        context = [*prompts[number], *before]
        assert turn.ids.tolist() == plain_turn(lm, context, uniforms[number, len(before) :], stops)
        np.testing.assert_allclose(turn.logprobs, own_logprobs(lm, context, turn.ids, 1.3), atol=1e-4)
