"""The flags that a `Comparison` reads."""

from collections.abc import Sequence
from pathlib import Path
from typing import Literal, Protocol

from plumbing.rollouts.environments import EpisodeArgs


class SampleArgs(Protocol):
    """`Comparison` reads these fields of sample.py's `Args`, which explains them.

    It also passes on each field that has the name of one in `ModelArgs`, `DataArgs` or `MemoryArgs`.
    """

    @property
    def model(self) -> Sequence[str]: ...

    @property
    def reference(self) -> str | None: ...

    @property
    def episode(self) -> EpisodeArgs: ...

    @property
    def data(self) -> Sequence[str]: ...

    @property
    def out(self) -> Path: ...

    @property
    def samples(self) -> int: ...

    @property
    def temperature(self) -> float: ...

    @property
    def top_k(self) -> int | None: ...

    @property
    def top_p(self) -> float | None: ...

    @property
    def max_new_tokens(self) -> int: ...

    @property
    def max_length(self) -> int | None: ...

    @property
    def seed(self) -> int: ...

    @property
    def solved_by(self) -> int | None: ...

    @property
    def solved_at(self) -> float | None: ...

    @property
    def dry_run(self) -> bool: ...

    @property
    def chat_template(self) -> str | None: ...

    @property
    def quantize(self) -> Literal["4bit", "8bit"] | None: ...

    @property
    def trust_remote_code(self) -> bool: ...

    @property
    def batch_size(self) -> int: ...

    @property
    def compile(self) -> bool: ...
