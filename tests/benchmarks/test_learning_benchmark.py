"""The accuracy experiment's baseline."""

from data_fixtures import load_pairs, load_tokenizer
from helpers import write_rows

from benchmarks import learning
from plumbing import data


def test_the_longer_answer_baseline_counts_a_tie_as_half(llama, tmp_path):
    answers = [("long one", "a"), ("another", "b"), ("c", "longer"), ("same", "size")]
    path = write_rows(tmp_path / "pairs.jsonl", [{"prompt": "Q:", "chosen": c, "rejected": r} for c, r in answers])
    pairs, _ = load_pairs(data.DataArgs((path,), eval_fraction=0), load_tokenizer(llama), 64, 0)
    assert learning.longer_wins(pairs) == 2.5 / 4
