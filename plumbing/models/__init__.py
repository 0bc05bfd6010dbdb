"""A name to a checked model on its device.

`spec` finds out what can be known with no weights in memory, `loading` loads them on the host, `memory` puts them on
the device, and `probe` chooses the fast paths there.
"""

from plumbing.models.loading import (
    WithoutAdapters,
    load_policy,
    load_pretrained,
    load_scorer,
    load_start,
    load_weights,
    without_adapters,
)
from plumbing.models.memory import MemoryArgs, full_tensor, skip_unless_finite
from plumbing.models.overlays import stop_ids
from plumbing.models.routing import balancing
from plumbing.models.spec import (
    ModelArgs,
    ModelSpec,
    check,
    check_files,
    describe,
    fit_length,
    is_classifier,
    load_chat_format,
    load_config,
    resolve,
    stored_tokenizer,
)
