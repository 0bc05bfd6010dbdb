"""What a reward function gives to TRL's `log_metric` and `log_extra`, collected from every rank."""

import json
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from plumbing import runs
from plumbing.console import UserError

# A sample's own fields
_OURS = ("step", "model", "prompt", "completion", "finished", "length", "score", "kl", "turns", "messages")


def _plain(value: Any) -> Any:
    """As JSON holds it: arrays and tensors as numbers, a non-finite number as null, and other objects as text."""
    text = json.dumps(value, default=lambda other: other.tolist() if hasattr(other, "tolist") else str(other))
    return json.loads(text, parse_constant=lambda _: None)


class Logs:
    """For one batch of episodes."""

    def __init__(self) -> None:
        self._metrics: list[tuple[dict[str, float], int]] = []  # each with the size of the share that it describes
        self._columns: dict[str, dict[int, Any]] = {}

    def recorders(self, episodes: list[int]) -> tuple[Callable[[str, float], None], Callable[[str, list], None]]:
        """`log_metric` and `log_extra`, for a call on these episodes."""

        def log_metric(name: str, value: float) -> None:
            try:
                self._metrics.append(({f"reward/{name}": float(value)}, len(episodes)))
            except (TypeError, ValueError, RuntimeError):
                raise UserError(f"gave log_metric {str(value)[:80]!r} for {name}; it takes one number") from None

        def log_extra(column: str, values: Iterable[Any]) -> None:
            is_taken = str(column).split("/")[0] in _OURS or str(column).startswith("_")
            cells = self._columns.setdefault(f"reward/{column}" if is_taken else str(column), {})
            if (
                isinstance(values, str)
                or not isinstance(values, Iterable)
                or len(values := list(values)) != len(episodes)
            ):
                raise UserError(f"must give log_extra a list for {column}, with one value for each completion")
            cells.update(zip(episodes, map(_plain, values)))

        return log_metric, log_extra

    def add_rows(self, episodes: list[int], rows: list[dict[str, Any]]) -> None:
        """What came beside each score: numbers as metrics, and anything else as a column."""
        for episode, row in zip(episodes, map(_plain, rows)):
            for name, value in row.items():
                if isinstance(value, int | float):
                    self._metrics.append(({f"reward/{name}": float(value)}, 1))
                elif value is not None:
                    self.recorders([episode])[1](name, [value])

    def add_early(self, episode: int, early: dict[str, Any]) -> None:
        """What a call on this episode alone had logged."""
        self._metrics.append((early.get("metrics", {}), 1))
        for column, value in early.get("columns", {}).items():
            self._columns.setdefault(column, {})[episode] = value


def merged(ranks: Sequence[Logs], episodes: int) -> tuple[dict[str, float], list[dict[str, Any]]]:
    """Each metric's mean, weighted by the ranks' shares, and each episode's extra fields."""
    extras: list[dict[str, Any]] = [{} for _ in range(episodes)]
    for column, cells in (each for logs in ranks for each in logs._columns.items()):
        for episode, value in cells.items():
            extras[episode][column] = value
    return runs.weighted_means([call for logs in ranks for call in logs._metrics]), extras
