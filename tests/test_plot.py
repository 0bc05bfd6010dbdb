"""`python -m plumbing.plot`, run as a user runs it."""

import csv
import json
import runpy
import sys
from pathlib import Path

import pytest
from helpers import make_model, make_pairs, run, write_rows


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


def _sweep(name, seed, scores, **flags):
    rows = [{"step": 0, "eval/score": 0, "eval/kl": 0}]
    rows += [{"step": n, "score": x, "kl": n * x, "tokens": 10 * n, "time/step": 2} for n, x in enumerate(scores, 1)]
    rows[-1] |= {"eval/score": scores[-1], "eval/kl": 5}
    Path(name).mkdir()
    Path(name, "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    settings = {"seed": seed, "out": name, "save_every": seed, "training data": f"hash {seed}", "beta": 1} | flags
    Path(name, "args.json").write_text(json.dumps({"plain_rlhf_format": 1, "settings": settings}))
    return name


@pytest.fixture
def figures(monkeypatch):
    seen = []
    monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda figure, *_, **__: seen.append(figure))
    return seen


@pytest.mark.parametrize(
    ("x", "places", "eval_places"),
    [("step", [1, 2], [0, 2]), ("tokens", [10, 30], [0, 30]), ("time", [2, 4], [0, 4]), ("kl", [2, 8], [0, 5])],
)
def test_groups_of_seeds(x, places, eval_places, figures, capsys):
    runs = [_sweep(f"m{seed}", seed, [seed + 1, 2 * seed + 2], lr=1) for seed in range(3)] + [
        _sweep("n", 0, [5, 7], lr=2)
    ]
    _plot(*runs, "--group", "--out", "sweep.png", "--x", x, "--metrics", "score", "eval/score")
    table = Path("sweep.csv").read_text().splitlines()
    assert table[0] == "group,metric,step,mean,deviation,seeds" and "warning" not in capsys.readouterr().out
    assert {"lr=1,score,2,4.0,2.0,3", "lr=2,score,2,7.0,,1", "lr=1,kl,2,8.0,4.0,3"} <= set(table)
    (score, held_out), (legend,) = figures[0].axes, figures[0].legends
    assert [text.get_text() for text in legend.texts] == ["lr=1", "lr=2"]
    assert score.lines[0].get_xydata().tolist() == [[places[0], 2], [places[1], 4]]
    assert held_out.lines[0].get_xdata().tolist() == eval_places
    assert {y for _, y in score.collections[0].get_paths()[0].vertices} == {1, 3, 2, 6}


def test_a_group_has_each_seed_once_and_stops_where_all_have_data(figures, capsys):
    runs = [_sweep("m", 0, [1, 2, 3]), _sweep("n", 1, [3, 4])]
    with pytest.raises(SystemExit, match="same seed"):
        _plot(*runs, _sweep("o", 1, [5]), "--group")
    _plot(*runs, "--group")
    assert "different steps" in capsys.readouterr().out
    assert "all runs,score,2,3.0," in Path("curves.csv").read_text()
    with pytest.raises(SystemExit, match="a has no args.json"):
        _plot("a", "--group")
    with pytest.raises(SystemExit, match="needs the metric tokens"):
        _plot("a", "--x", "tokens")


def test_many_runs_look_different(figures):
    _plot(*(_sweep(f"m{n}", 0, [n]) for n in range(45)), "--metrics", "score")
    assert len({(x.get_color(), x.get_linestyle(), x.get_marker()) for x in figures[0].axes[0].lines}) == 45


def test_a_fork_is_a_group_of_its_own_and_an_unset_flag_is_no_difference(figures):
    runs = [_sweep("m", 0, [1]), _sweep("n", 1, [3], newer=None), _sweep("o", 0, [9])]
    for name, script in zip(runs, ("grpo.py", "grpo.py", "mine.py")):
        Path(name, "code.json").write_text(json.dumps([{"script": script, "files": {"common.py": "1"}}]))
    _plot(*runs, "--group")
    assert all(x in Path("curves.csv").read_text() for x in ("file=grpo.py,score,1,2.0,", "file=mine.py,score,1,9.0,"))


def test_other_code_is_another_group_and_no_label_has_a_password(figures):
    runs = [_sweep(name, 0, [1], judge=f"http://me:hunter{n // 2}@127.0.0.1/v1") for n, name in enumerate("mno")]
    for name, version in zip(runs, "122"):
        Path(name, "code.json").write_text(json.dumps([{"script": "grpo.py", "files": {"grpo.py": version}}]))
    _plot(*runs, "--group")
    table = Path("curves.csv").read_text()
    assert table.count(",score,1,1.0,,1") == 3 and "judge=http://127.0.0.1/v1" in table and "hunter" not in table


def test_runs_whose_data_or_starting_weights_differ_are_no_seeds_of_one_group(flags, figures, tmp_path):
    model, rows = make_model(tmp_path / "m"), write_rows(tmp_path / "d.jsonl", make_pairs(12))

    def train(seed, **changes):
        given = flags("sft", f"run-{seed}", model=model, data=rows, eval_data=None, max_steps=1, seed=seed)
        return run("sft", **given, **changes)

    runs = [train(0), train(1, micro_batch_tokens=50)]
    write_rows(rows, make_pairs(12, seed=1))
    runs += [train(2)]
    make_model(model, seed=1)
    _plot(*runs, train(3), "--group")
    table = csv.DictReader(Path("curves.csv").read_text().splitlines())
    assert [row["seeds"] for row in table if row["metric"] == "loss"] == [*"211"]
