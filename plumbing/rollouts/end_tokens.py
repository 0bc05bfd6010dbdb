"""For distill.py alone: the tokens that end an answer, where a student and its teachers do not have the same ones."""

from collections.abc import Sequence

import common
from plumbing import models
from plumbing.loader import Loader


def share(loader: Loader, student: common.Policy, teacher_names: Sequence[str]) -> None:
    """Make the student stop on its teachers' end tokens too, in its rollouts and in its export.

    Afterwards its `generation_config.eos_token_id` lists every token that ends an answer.
    """
    end_ids = models.stop_ids(student.lm, loader.chat_format)
    for name in teacher_names:
        teacher = loader.spec_of(name).chat_format
        end_ids += [*teacher.stop_ids, *teacher.model_stop_ids]
    end_ids = [token for token in dict.fromkeys(end_ids) if 0 <= token < len(loader.tokenizer)]
    student.lm.generation_config.eos_token_id = end_ids
    loader.set_stop_ids(end_ids)
