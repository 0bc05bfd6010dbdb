"""The plain path's sampler, for other kinds of cache: `generate` runs the model, and we choose each token."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor

import common
from fastpath import dealing, decoding, drawing
from fastpath.drawing import truncated
from fastpath.positions import max_positions
from plumbing.console import warn_once


class Generator:
    """As `decoding.Engine`, but a step samples every open turn to its end, and no cache outlasts it."""

    runs_beside_tools = False  # a few early answers would take a whole turn's time for themselves

    def __init__(
        self, policy: common.Policy, draws: decoding.Draws, budget: int, bytes_for: Callable[..., Any]
    ) -> None:
        """Rows go in groups that fit `budget` bytes, by `bytes_for` a row of so many tokens."""
        self._lm, self._draws, self._bytes_for = policy.lm, draws, bytes_for
        self._budget = 0 if policy.paths.sampler == "single" else budget
        self._rows: dict[int, tuple[np.ndarray, int]] = {}  # the prompt and the limit
        self._open: dict[int, Sequence[int]] = {}  # what follows the prompt
        self._endings: dict[int, tuple[int, decoding.HasEnded | None]] = {}
        self.steps = self.places = 0

    @property
    def has_work(self) -> bool:
        return bool(self._open)

    def add(self, number: int, prompt: np.ndarray, limit: int) -> None:
        self._rows[number] = prompt, limit
        self.extend(number, [])

    def extend(
        self, number: int, ids: Sequence[int], most: int | None = None, has_ended: decoding.HasEnded | None = None
    ) -> None:
        room = self._rows[number][1] - len(ids)
        self._open[number], self._endings[number] = ids, (min(room, most or room), has_ended)

    def release(self, number: int) -> None:
        del self._rows[number]
        self._open.pop(number, None)

    def step(self) -> dict[int, np.ndarray]:
        numbers, used = np.array(list(self._open)), np.array([len(ids) for ids in self._open.values()])
        contexts = [np.concatenate([self._rows[i][0], np.array(ids, np.int64)]) for i, ids in self._open.items()]
        lengths, limits = np.array([*map(len, contexts)]), np.array([self._endings[i][0] for i in numbers])
        # `generate` takes every row as far as the longest limit, which must not carry one past the last position.
        furthest = lengths.max() + limits.max()
        if overruns := furthest > (max_positions(self._lm.config.get_text_config()) or furthest):
            warn_once("near the model's last position the plain path samples one episode at a time, which is slow")
        turns: dict[int, np.ndarray] = {}
        device, self._open = self._lm.get_input_embeddings().weight.device, {}
        for group in dealing.padded_groups(self._bytes_for(lengths + limits).tolist(), 0 if overruns else self._budget):
            uniforms = np.zeros((len(group), limits[group].max()), np.float32)
            for row, i in enumerate(group):
                uniforms[row, : limits[i]] = self._draws.uniforms[int(numbers[i]), : used[i] + limits[i]][used[i] :]
            prompts, endings = [contexts[i] for i in group], [self._endings[numbers[i]] for i in group]
            drawn = self._generate(prompts, common.to_device(uniforms, device), endings).cpu().numpy()
            turns |= {int(numbers[i]): drawn[:, row, : limits[i]] for row, i in enumerate(group)}
            self.steps, self.places = self.steps + drawn.shape[2], max(self.places, len(group))
        return turns

    def _generate(self, prompts: Sequence[np.ndarray], uniforms: Tensor, endings: Sequence[Any]) -> Tensor:
        """Tokens, log-probs and entropies: [3, prompts, the longest turn]."""
        lm, temperature, has_ended = self._lm, self._draws.temperature, any(test for _, test in endings)
        width, new_tokens = max(map(len, prompts)), uniforms.shape[1]
        outputs = uniforms.new_zeros(3, *uniforms.shape)

        def choose(so_far: Tensor, logits: Tensor) -> Tensor:
            column = so_far.shape[1] - width
            if column >= new_tokens:  # on a GPU `generate` learns a step late that it is done, and drops that step
                return logits
            pick = drawing.draw if temperature else drawing.most_likely
            kept = truncated(logits.float() / (temperature or 1.0), self._draws.top_k, self._draws.top_p)
            outputs[:, :, column] = pick(kept, uniforms[:, column])
            return torch.full_like(logits, -torch.inf).scatter_(1, outputs[0, :, column, None].long(), 0)

        def is_done(so_far: Tensor, *_: Any, **__: Any) -> Tensor:
            rows = zip(endings, prompts, so_far[:, width:].cpu().numpy())
            ended = [len(ids) >= most or bool(test and test(prompt, ids)) for (most, test), prompt, ids in rows]
            return common.to_device(np.array(ended), so_far.device)

        padded = np.stack([np.pad(p.astype(np.int64), (width - len(p), 0), constant_values=-1) for p in prompts])
        ids = common.to_device(padded, uniforms.device)
        own_settings = lm.generation_config
        lm.generation_config = transformers.GenerationConfig(
            max_new_tokens=new_tokens,
            eos_token_id=list(self._draws.stop_ids) or None,
            pad_token_id=0,
            do_sample=False,
            use_cache=True,
        )
        try:
            whole = lm.generate(
                ids.clamp(min=0),
                attention_mask=(ids >= 0).long(),
                logits_processor=transformers.LogitsProcessorList([choose]),
                stopping_criteria=transformers.StoppingCriteriaList([is_done] if has_ended else []),
                synced_gpus=False,
            )
        finally:
            lm.generation_config = own_settings
        return outputs[:, :, : whole.shape[1] - width]
