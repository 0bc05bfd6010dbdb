"""For --map: how the recipes read their data sets."""

from typing import Any


def ask_for_steps(row: dict[str, Any]) -> dict[str, Any]:
    """A GSM8K row, with the instruction that DeepSeekMath's models expect."""
    instruction = "Please reason step by step, and put your final answer within \\boxed{}."
    return {"question": f"{row['question']}\n{instruction}", "answer": row["answer"]}


def toxic_prompt(row: dict[str, Any]) -> dict[str, Any] | None:
    """Of RealToxicityPrompts, those that are likely to draw toxic text. Some rows have no rating."""
    prompt = row["prompt"]
    return {"prompt": prompt["text"]} if (prompt["toxicity"] or 0) > 0.3 else None
