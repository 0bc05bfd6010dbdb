"""The token cache changes no result, and the ranks share the tokenising."""

import functools
import shutil

import pytest
from data_fixtures import CHATML, THINKS, chat, make_tokenizer, write_jsonl
from helpers import ROOT

from plumbing import data
from plumbing.data import formats, reading, token_cache


def fingerprint(path, shared=False, tokenizer=None, max_length=50, seed=0, **flags):
    """And the rows that this process tokenised."""
    done, encode = [], reading._encode
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(reading, "_encode", lambda batch, *rest: done.extend(batch) or encode(batch, *rest))
        parts = data.load_prompts(
            data.DataArgs((path,), **flags), tokenizer or make_tokenizer(), max_length, seed, shared
        )
    return [part.fingerprint for part in parts], len(done)


def test_the_cache_is_used_and_follows_all_that_decides_the_tokens(tmp_path):
    rows = [{"messages": chat("Q" * 20, "A", f"R{n}"), "other": f"O{n}"} for n in range(9)]
    path, added = write_jsonl(tmp_path / "a.jsonl", rows), make_tokenizer(THINKS)
    added.add_tokens(["QQ"])
    changes = [dict(max_length=40), dict(seed=1), dict(system_prompt="S"), dict(template_kwargs=("think=false",))]
    changes += [dict(columns=("system=other",)), dict(tokenizer=added), dict(tokenizer=make_tokenizer(CHATML)), {}]
    changes = [dict(tokenizer=make_tokenizer(THINKS), max_length=90) | each for each in changes]
    first, second = ([fingerprint(path, **each) for each in changes] for _ in range(2))
    assert second == [(value, 0) for value, _ in first] and len({str(value) for value, _ in first}) == len(changes)
    assert fingerprint(path + "@0.5", **changes[-1])[0] != first[-1][0]
    write_jsonl(tmp_path / "a.jsonl", rows[::-1])
    assert fingerprint(path, **changes[-1])[0] != first[-1][0]


def test_the_cache_follows_the_stop_ids_the_code_and_the_libraries(tmp_path, monkeypatch):
    path, tokenizer = write_jsonl(tmp_path / "a.jsonl", [{"messages": chat("Q", "A")}]), make_tokenizer(CHATML)

    def is_read_anew_once():
        monkeypatch.setattr(token_cache, "_program", functools.cache(token_cache._program.__wrapped__))  # a new process
        return [fingerprint(path, tokenizer=tokenizer)[1] for _ in range(2)] == [1, 0]

    assert is_read_anew_once()
    tokenizer.checkpoint_stops = [tokenizer.convert_tokens_to_ids("<|eot|>")]
    assert is_read_anew_once()
    assert token_cache._CODE == ROOT / "plumbing"
    monkeypatch.setattr(token_cache, "_CODE", code := shutil.copytree(token_cache._CODE, tmp_path / "fork"))
    for name in ("chat/templates.py", "data/layouts.py", "launch/user_code.py"):
        (code / name).write_text("a fork")
        assert is_read_anew_once()
    monkeypatch.setattr(token_cache.importlib.metadata, "version", lambda _: "99")
    assert is_read_anew_once()


def test_a_large_files_encoding_is_found_once(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(reading, "_LARGE_FILE", 0)
    (tmp_path / "a.txt").write_text("Café au lait\nThé\n", "cp1252")
    expected = fingerprint(str(tmp_path / "a.txt"))[0]
    monkeypatch.setattr(formats, "_encoding", lambda *_: 1 / 0)
    assert fingerprint(str(tmp_path / "a.txt")) == (expected, 0) and capsys.readouterr().out.count("Windows-1252") == 2


def test_a_torn_misplaced_or_unwritable_cache_changes_nothing(tmp_path, monkeypatch, capsys):
    path = write_jsonl(tmp_path / "a.jsonl", [{"question": f"Q{n}"} for n in range(9)])
    monkeypatch.setenv("PLAIN_RLHF_CACHE", "")
    expected = fingerprint(path)
    monkeypatch.setenv("PLAIN_RLHF_CACHE", str(tmp_path / "cache"))
    fingerprint(path, seed=1)
    (other,) = (tmp_path / "cache").iterdir()
    assert fingerprint(path) == expected
    (file,) = set((tmp_path / "cache").iterdir()) - {other}
    whole = file.read_bytes()
    for damaged in (b"", whole[:-30], whole[:200] + bytes([whole[200] ^ 1]) + whole[201:], other.read_bytes()):
        file.write_bytes(damaged)
        assert fingerprint(path) == expected and "made again" in capsys.readouterr().out
    monkeypatch.setattr(token_cache, "_UNUSED_DAYS", -1)
    fingerprint(path, seed=2)
    assert not other.exists()
    monkeypatch.setenv("PLAIN_RLHF_CACHE", path + "/cache")
    assert fingerprint(path) == expected and "cannot cache" in capsys.readouterr().out


def test_ranks_share_the_work_and_its_errors(tmp_path, two_ranks):
    rows = [{"question": f"Q{n}"} for n in range(600)]
    path = write_jsonl(tmp_path / "a.jsonl", rows)
    (first, done), (second, also_done) = two_ranks.call(fingerprint, path, True)
    alone = fingerprint(shutil.copy(path, tmp_path / "b.jsonl").as_posix())
    assert first == second == alone[0] and (done, also_done, alone[1]) == (344, 256, 600)
    assert two_ranks.call(fingerprint, path, True) == [(first, 0)] * 2
    rows[300] = {"question": None}
    assert all("line 301" in str(e) for e in two_ranks.call(fingerprint, write_jsonl(tmp_path / "a.jsonl", rows), True))
