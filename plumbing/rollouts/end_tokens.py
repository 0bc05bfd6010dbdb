"""For distill.py alone: the tokens that end an answer, where a student and its teachers do not have the same ones."""

from collections.abc import Sequence
from dataclasses import replace

import common
from plumbing import models
from plumbing.chat import templates
from plumbing.loader import Loader


def share(loader: Loader, student: common.Policy, teacher_names: Sequence[str]) -> None:
    """Make the student stop on its teachers' end tokens too, in its rollouts and in its export.

    Afterwards its `generation_config.eos_token_id` lists every token that ends an answer.
    """
    end_ids = models.stop_ids(student.lm, loader.tokenizer)
    for name in teacher_names:
        tokenizer = models.load_tokenizer(replace(loader.weights, model=name))
        end_ids += templates.stop_ids(tokenizer) + tokenizer.checkpoint_stops
    end_ids = [token for token in dict.fromkeys(end_ids) if 0 <= token < len(loader.tokenizer)]
    student.lm.generation_config.eos_token_id = end_ids
    loader.tokenizer.checkpoint_stops = end_ids  # The export loads the starting model again, and takes these.
