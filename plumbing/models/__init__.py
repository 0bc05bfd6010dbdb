"""A name to a checked model on its device."""

from plumbing.models.loading import (
    ModelArgs,
    WithoutAdapters,
    check,
    check_files,
    fit_length,
    is_classifier,
    load_config,
    load_policy,
    load_pretrained,
    load_scorer,
    load_start,
    load_tokenizer,
    stored_tokenizer,
    without_adapters,
)
from plumbing.models.memory import MemoryArgs, full_tensor, skip_unless_finite
from plumbing.models.overlays import stop_ids
from plumbing.models.routing import balancing
