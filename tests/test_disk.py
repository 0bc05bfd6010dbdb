"""Atomic writes, and reading JSONL that a kill has torn."""

import pytest

from plumbing import disk

MAKERS = {
    "file": lambda path: path.write_text("new"),
    "folder": lambda path: path.mkdir() or (path / "inside").write_text("new"),
    "link": lambda path: path.symlink_to("elsewhere"),
}


@pytest.mark.parametrize("kind", MAKERS)
def test_a_write_appears_whole_or_not_at_all(kind, tmp_path):
    target = tmp_path / "target"
    MAKERS[kind](tmp_path / "target.partial")  # left by a kill
    with pytest.raises(OSError, match="full"), disk.atomically(target) as partial:
        MAKERS[kind](partial)
        raise OSError("full")
    assert list(tmp_path.iterdir()) == []
    with disk.atomically(target) as partial:
        MAKERS[kind](partial)
        assert list(tmp_path.iterdir()) == [partial]
    assert list(tmp_path.iterdir()) == [target]
    assert (target.is_file(), target.is_dir(), target.is_symlink()) == tuple(kind == each for each in MAKERS)


def test_a_failed_write_keeps_the_old_file(tmp_path):
    disk.replace(tmp_path / "a", ["old"])
    with pytest.raises(ZeroDivisionError):
        disk.replace(tmp_path / "a", (str(1 / n) for n in (1, 0)))
    assert (tmp_path / "a").read_text() == "old"


def test_damaged_lines_are_marked_and_an_unfinished_last_one_is_left_out(tmp_path):
    disk.append(path := tmp_path / "log.jsonl", [{"step": 1}, {"text": "a\u2028b"}])
    with path.open("ab") as file:
        file.write(b'\n{"torn\xff\n7\n{"step": 2}\n{"step": 3, "lo')
    assert list(disk.read_lines(path)) == [
        (1, {"step": 1}),
        (2, {"text": "a\u2028b"}),
        (4, {}),
        (5, {}),
        (6, {"step": 2}),
    ]
