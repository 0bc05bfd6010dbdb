import csv
import gzip
import io
import json
import random
import subprocess
import sys
import tracemalloc

import pytest
from helpers import PYTHON, ROOT

from plumbing.console import UserError
from plumbing.data import formats
from plumbing.data.columns import Columns
from plumbing.data.formats import open_rows, plain_name

_ROWS = [{"prompt": "Café, “quoted”?", "completion": 'two\nlines; "x"'}, {"prompt": "007", "completion": "N/A"}]
_PIECES = [*"ab ,;|\t\n\"'\\{}[]é😀\u2028\x85\x0c", "null", "N/A", "007", "prompt", "| Input | Output | Text |\n"]


def _read(path, data=None) -> list[dict]:
    if data is not None:
        path.write_bytes(data.encode() if isinstance(data, str) else data)
    rows = open_rows(str(path), Columns().known, "train")[0]()
    return [{plain_name(key): value for key, value in row.items()} for _, row in rows]


def _table(rows, **dialect) -> str:
    text = io.StringIO()
    csv.writer(text, **dialect).writerows([rows[0].keys(), *(row.values() for row in rows)])
    return text.getvalue()


def _random_rows(rng: random.Random) -> list[dict]:
    def text():
        return "".join(rng.choices(_PIECES, k=rng.randrange(12)))

    return [{"prompt": text() + "?", "completion": text()} for _ in range(rng.randint(1, 8))]


def _saved(rng: random.Random, text: str) -> bytes:
    data = text.encode(rng.choice(["utf-8", "utf-8-sig", "utf-16", "utf-32"]))
    return gzip.compress(data) if rng.random() < 0.3 else data


def test_any_table_reads_back_as_written(tmp_path):
    for seed in range(300):
        rng = random.Random(seed)
        rows, ending = _random_rows(rng), rng.choice(["\n", "\r\n"])
        quoting = rng.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
        text = _table(rows, delimiter=rng.choice(",;\t|"), lineterminator=ending, quoting=quoting)
        text = text.replace("prompt", rng.choice(["prompt", "PROMPT", "Prompt "]), 1)
        text = rng.choice(["", f"Our data, June{ending}{ending}", f"sep=;{ending}"]) + text + ending * rng.randrange(3)
        assert _read(tmp_path / rng.choice(["a.csv", "a.tsv", "a.txt"]), _saved(rng, text)) == rows, seed


def test_any_json_reads_back_as_written(tmp_path):
    for seed in range(300):
        rng = random.Random(seed)
        rows, options = _random_rows(rng), {"indent": rng.choice([None, 2]), "ensure_ascii": rng.random() < 0.5}
        lines = rng.choice(["\n", "\n\n", ""]).join(json.dumps(row, **options) for row in rows)
        wrapped = json.dumps({"version": 1, "data": rows}, **options)
        text, names = rng.choice([lines, json.dumps(rows, **options), wrapped]), ["a.json", "a.csv", "a.txt"]
        names += ["a.jsonl"] * (text != wrapped)
        text = text.replace("\n", rng.choice(["\n", "\r\n"]))
        assert _read(tmp_path / rng.choice(names), _saved(rng, text)) == rows, seed


def test_damaged_files_give_rows_or_a_message_but_never_a_crash(tmp_path):
    for seed in range(600):
        rng = random.Random(seed)
        rows = _random_rows(rng)
        data = bytearray(_saved(rng, rng.choice([_table(rows), json.dumps(rows)])))
        for _ in range(3):
            at = rng.randrange(len(data))
            data[at : at + rng.randrange(3)] = rng.randbytes(rng.randrange(3))
        try:
            _read(tmp_path / rng.choice(["a.csv", "a.json", "a.txt"]), bytes(data))
        except UserError as error:
            assert str(tmp_path) in str(error)


@pytest.mark.parametrize("indent", [None, 1])
def test_an_array_longer_than_the_row_limit_is_streamed(tmp_path, indent):
    rows = [{"prompt": f"{index} " + "é" * 500} for index in range(3000)]  # nine million characters once escaped
    assert _read(tmp_path / "a.json", json.dumps(rows, indent=indent)) == rows


def test_cells_that_look_like_other_things_stay_text(tmp_path):
    rows = [{"prompt": text, "completion": " x"} for text in ["null", "N/A", "007", "a\nb", "x" * 200_000]]
    assert _read(tmp_path / "a.csv", _table(rows)) == rows


@pytest.mark.parametrize(
    ("encoding", "text"),
    [
        ("utf-8", "Is ¬(q∨p)→(¬q∨¬r) valid?"),
        ("utf-16-le", "Is it so?"),
        ("cp1252", "Un café très chaud, s’il vous plaît"),
        ("cp1251", "Сколько будет дважды два?"),
        ("gb18030", "今天天气怎么样"),
    ],
)
def test_text_is_read_in_its_encoding_and_json_only_in_unicode(tmp_path, capsys, encoding, text):
    rows = [{"prompt": text, "completion": "Yes"}] * 20
    as_json = json.dumps(rows, ensure_ascii=False).encode(encoding)
    assert _read(tmp_path / "a.csv", _table(rows).encode(encoding)) == rows
    if encoding.startswith("utf"):
        assert _read(tmp_path / "a.json", as_json) == rows and not capsys.readouterr().out
    else:
        assert f"is read as {encoding}" in capsys.readouterr().out
        with pytest.raises(UserError, match="must be Unicode"):
            _read(tmp_path / "a.json", as_json)


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
def test_an_encoding_that_shows_only_late_in_a_file_is_found(tmp_path, monkeypatch, encoding):
    monkeypatch.setattr(formats, "_ENCODING_SAMPLE", 200_000)
    rows = [{"prompt": "plain words " * 100}] * 400 + [{"prompt": "Un café très chaud, s’il vous plaît"}] * 9
    assert _read(tmp_path / "a.csv", _table(rows).encode(encoding)) == rows


@pytest.mark.parametrize("sample", [1 << 17, (1 << 17) + 1, (1 << 17) + 2])
def test_a_character_across_the_end_of_the_encodings_sample_is_no_fault(tmp_path, monkeypatch, sample):
    monkeypatch.setattr(formats, "_ENCODING_SAMPLE", sample)
    rows = [{"prompt": "天气" * 40_000}]
    assert _read(tmp_path / "a.jsonl", json.dumps(rows[0], ensure_ascii=False)) == rows


def test_a_file_is_never_whole_in_memory(tmp_path):
    (tmp_path / "a.jsonl").write_text((json.dumps({"text": "word " * 1000}) + "\n") * 4000)  # 20 MB
    tracemalloc.start()
    try:
        count = sum(1 for _ in open_rows(str(tmp_path / "a.jsonl"), (), "train").rows())
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert count == 4000 and peak < 5_000_000


@pytest.mark.parametrize(("name", "count"), [("a.jsonl", 1), ("a.json", 3)])
def test_a_row_that_holds_a_list_of_objects_is_still_the_row(tmp_path, name, count):
    rows = [{"query": "Q", "candidates": [{"text": "A"}, {"text": "B"}]}] * count
    assert _read(tmp_path / name, "\n".join(map(json.dumps, rows))) == rows


def test_a_table_inside_a_cell_is_not_the_header(tmp_path):
    rows = [{"prompt": "Fill in:\n| Question | Answer |\nplease", "id": "1"}]
    assert _read(tmp_path / "a.csv", _table(rows)) == rows


@pytest.mark.parametrize(
    "text",
    [
        "Question, answer, repeat\nWhy is that?\nYes, sir\nHello\n",
        "Text, then speak\nHello, world\nWell, well\n",
        "Define this\ninput, output\nName a river\n",
        "question\nanswer\ntext\n",
        "1,000\n2,000\n",
        "Paris,France\nLima,Peru\n",
        "Input, output\nHello, world\n",
    ],
)
def test_prose_is_never_a_table(tmp_path, text):
    assert _read(tmp_path / "a.txt", text) == [{"prompt": line} for line in text.splitlines()]


@pytest.mark.parametrize(
    ("name", "text", "rows"),
    [
        ("a.txt", "id\tprompt\n1\tHi, you\n", [{"id": "1", "prompt": "Hi, you"}]),
        ("a.txt", "Query\tReply\nHi\tNo\n", [{"query": "Hi", "reply": "No"}]),
        ("a.txt", 'Prompt\nHi, you\n"a ""b"""\n', [{"prompt": "Hi, you"}, {"prompt": 'a "b"'}]),
        ("a.txt", "No.\tQuestion\tIs it good?\n1\tHi\n", [{"no": "1", "question": "Hi", "isitgood": None}]),
        ("a.csv", ",q,kind\n0,Hi,text\n", [{"q": "Hi", "kind": "text"}]),
        ("a.csv", "Quiz,2024\n\nquestion,answer\nQ,A\n", [{"question": "Q", "answer": "A"}]),
        ("a.csv", "prompt,a,b\nx,question,text\n", [{"prompt": "x", "a": "question", "b": "text"}]),
        ("a.csv", "q,a,b\nx,question,text\ny,z,z\n", [dict(q="x", a="question", b="text"), dict(q="y", a="z", b="z")]),
    ],
)
def test_a_table_is_known_by_its_header_and_data_is_no_header(tmp_path, name, text, rows):
    assert _read(tmp_path / name, text) == rows


@pytest.mark.parametrize("form", ["{}\n{}\n", "[{},\n{}]"])
def test_an_array_of_messages_is_one_conversation(tmp_path, form):
    chats = [[{"role": "user", "content": text}, {"from": "gpt", "value": "A"}] for text in "ab"]
    assert _read(tmp_path / "a.json", form.format(*map(json.dumps, chats))) == [{"messages": chat} for chat in chats]


def test_a_text_file_is_one_prompt_a_line(tmp_path):
    assert _read(tmp_path / "a.txt", 'One, "two"\r\n\r\n[3] ends in a space \n') == [
        {"prompt": 'One, "two"'},
        {"prompt": "[3] ends in a space "},
    ]


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("a.jsonl", None, "no such file"),
        ("a.jsonl", "", "is empty"),
        ("a.csv", "\n\n", "is empty"),
        ("a.csv", "prompt,completion\n", "is empty"),
        ("a.json", "version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        ("a.xlsx", b"PK\x03\x04", "spreadsheet"),
        ("a.jsonl", '{"text": "a"}\n\n{"text": oops}\n', "line 3: the row is not valid JSON"),
        ("a.jsonl", '{"text": "a"}\n{"text": "b', "line 2: the row is not valid JSON"),
        ("a.jsonl", '{"text": "a"}\n"b"\n', "line 2: a row must be an object"),
        ("a.json", '[{"text": "a"}, {"text": b}]', r"line 1 \(item 2\)"),
        ("a.json", '[{"text": "a"},\n', "never closes"),
        ("a.csv", 'Title\nprompt,completion\n"a\nb",c\nd,e,f\n', "line 5: 3 cells under 2 names"),
        ("a.csv", 'prompt,completion\na,"b\nc,d\n', "line 2: broken quoting"),
        ("a.csv", "prompt,prompt\na,b\n", "'prompt' twice"),
        ("a.tsv", 'prompt\tcompletion\n"a\tb\nc\td\n12"\te\n', "line 2: a quote here joins 3 lines"),
        ("a.gz", gzip.compress(b'{"text": "a"}\n' * 99, mtime=0)[:-9], "cannot be read"),
        ("a.parquet", b"PAR1 and no more", "not readable Parquet"),
        ("a.jsonl", '{"text": ' + "[" * 101 + "]" * 101 + ', "b": ' + "[" * 102 + "]" * 102 + "}", "nests deeper"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_file_is_named_with_its_fault(tmp_path, name, data, message):
    with pytest.raises(UserError, match=f"{name}.*{message}"):
        _read(tmp_path / name, data)


@pytest.mark.skipif(sys.platform != "linux", reason="the memory cap is Linux's")
def test_huge_deep_and_explosive_files_are_refused_under_a_memory_cap(tmp_path):
    files = {
        "long.jsonl": (b'{"text": "' + b"a" * 30_000_000 + b'"}', "longer than the limit"),
        "long.txt": (b"a" * 9_000_000, "longer than the limit"),
        "open-quote.csv": (b'prompt,completion\na,"' + (b"b" * 99 + b"\n") * 90_000, "longer than the limit"),
        "deep.jsonl": (b'{"text": ' + b"[" * 1_000_000, "nests deeper"),
        "bomb.jsonl.gz": (gzip.compress(b"\n" * 10_000_000) * 1000, "expands past"),  # ten gigabytes
    }
    for name, (data, _) in files.items():
        (tmp_path / name).write_bytes(data)
    script = """
import resource, sys
from plumbing.data.formats import open_rows
from plumbing.console import UserError
limit = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize() + 250_000_000
resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
for path in sys.argv[1:]:
    try:
        list(open_rows(path, {"prompt", "completion"}, "train")[0]())
    except UserError as error:
        print(error)
"""
    command = [PYTHON, "-c", script, *(str(tmp_path / name) for name in files)]
    output = subprocess.check_output(command, cwd=ROOT, text=True, timeout=60)
    for line, (name, (_, message)) in zip(output.splitlines(), files.items(), strict=True):
        assert name in line and message in line


def test_parquet_and_saved_folders(tmp_path):
    datasets = pytest.importorskip("datasets")
    data = datasets.Dataset.from_list(_ROWS)
    data.to_parquet(tmp_path / "a.parquet")
    data.save_to_disk(tmp_path / "one")
    datasets.DatasetDict(train=data, test=data.select([1])).save_to_disk(tmp_path / "two")
    assert _read(tmp_path / "a.parquet") == _read(tmp_path / "one") == _read(tmp_path / "two") == _ROWS
    assert _read(tmp_path / "two::test") == _ROWS[1:]
    with pytest.raises(UserError, match="no split 'dev'.*train, test"):
        _read(tmp_path / "two::dev")


def test_a_parquet_bomb_is_refused_from_its_footer(tmp_path):
    pyarrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    parquet.write_table(pyarrow.table({"text": ["a" * 20_000_000]}), tmp_path / "a.parquet", compression="zstd")
    with pytest.raises(UserError, match="expands past"):
        _read(tmp_path / "a.parquet")


def test_hub_sources_name_their_config_and_split(monkeypatch):
    def load_dataset(name, config, split):
        if name != "org/set":
            raise FileNotFoundError("not on\nthe hub")
        return datasets.Dataset.from_list([{"config": config, "split": split}])

    datasets = pytest.importorskip("datasets")
    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    assert _read("org/set") == [{"config": None, "split": "train"}]
    assert _read("org/set:main:test[:5]") == [{"config": "main", "split": "test[:5]"}]
    with pytest.raises(UserError, match="org/typo: not a file.*not on the hub"):
        _read("org/typo")


def test_a_missing_extra_names_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "datasets", None)
    with pytest.raises(UserError, match="pip install datasets"):
        _read("org/set")
