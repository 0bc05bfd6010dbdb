"""`python -m plumbing.plot`, run as a user runs it."""

import json
import runpy
import sys
from pathlib import Path

import pytest


@pytest.fixture(autouse=True)
def _two_runs(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.chdir(tmp_path)
    monkeypatch.delitem(sys.modules, "plumbing.plot", raising=False)
    first = [{"step": 0, "eval/loss": 3.0}, {"step": 1, "loss": 2.0, "eval/loss": 2.5}, {"step": 2, "loss": 1.5}]
    second = [{"step": 1, "loss": None, "kl": 0.25, r"reward/$\odd$": 7}]
    for name, text in {
        "a": "".join(json.dumps(row) + "\n" for row in first) + '{"step": 3, "lo',
        "b": "".join(json.dumps(row) + "\n" for row in second),
        "empty": "",
        "broken": '{"step": 1, "loss": 1}\n[1, 2]\n',
    }.items():
        Path(name).mkdir()
        Path(name, "metrics.jsonl").write_text(text)


def _plot(*arguments: str) -> None:
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "argv", ["plot", *arguments])
        runpy.run_module("plumbing.plot", run_name="__main__")


def test_compares_runs(capsys: pytest.CaptureFixture) -> None:
    _plot("a", "b")
    assert [line.split() for line in capsys.readouterr().out.splitlines()] == [
        ["last", "value", "a", "b"],
        ["step", "2", "1"],
        ["loss", "1.5", "nan"],
        ["kl", "-", "0.25"],
        ["eval/loss", "2.5", "-"],
        ["wrote", "curves.png"],
    ]
    assert Path("curves.png").read_bytes().startswith(b"\x89PNG")


def test_draws_only_the_chosen_metrics() -> None:
    _plot("a", "b", "--metrics", r"reward/$\odd$", "--out", "new/picture.svg")
    picture = Path("new/picture.svg").read_text()
    assert r"reward/$\odd$" in picture and "loss" not in picture


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", "at least one run"),
        ("missing", "missing/metrics.jsonl: No such file"),
        ("empty", "no metrics yet"),
        ("broken", "line 2"),
        ("a --metrics los", "choose from eval/loss, loss"),
        ("a --out curves.doc", "not supported"),
        ("a --out b", "b: Is a directory"),
    ],
)
def test_a_mistake_is_one_line(arguments: str, message: str) -> None:
    with pytest.raises(SystemExit, match=f"^error: .*{message}.*$"):
        _plot(*arguments.split())


def test_names_the_install_command(monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with pytest.raises(SystemExit, match="pip install matplotlib"):
        _plot("a")
