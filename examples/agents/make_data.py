"""This writes the examples' tasks and demonstrations: python examples/agents/make_data.py

A customer asks for an item's price, stock or aisle, and each has a tool. No held-out question is
among the training ones. The demonstrations answer a question once with each tool, so they teach
only the format.
"""

import csv
import json
import random
from pathlib import Path
from typing import Any

ITEMS = "lamp rope soap kettle mirror ladder pillow candle basket hammer towel brush".split()
ITEMS += "bucket carpet clock teapot glove shovel blanket spoon".split()
WORDINGS = {
  "price": [
    "what does the {} cost ?",
    "how much is the {} ?",
    "is the {} expensive ?",
    "what do i pay for the {} ?",
    "can i afford the {} ?",
    "is the {} cheap today ?",
  ],
  "stock": [
    "how many of the {} are left ?",
    "is the {} sold out ?",
    "do you still have the {} ?",
    "is the {} available today ?",
    "are you short of the {} ?",
    "how much of the {} remains ?",
  ],
  "aisle": [
    "where is the {} ?",
    "which way to the {} ?",
    "where do you keep the {} ?",
    "how do i find the {} ?",
    "is the {} near the door ?",
    "what shelf has the {} ?",
  ],
}


def task(fact: str, wording: str, item: str, rng: random.Random) -> dict[str, str]:
  facts = dict(zip(WORDINGS, rng.sample("123456789", 3), strict=True))
  return {"question": wording.format(item), "item": item, **facts, "answer": facts[fact]}


def demonstration(row: dict[str, str], fact: str) -> list[dict[str, Any]]:
  call = {"name": fact, "arguments": {"item": row["item"]}}
  return [
    {"role": "user", "content": row["question"]},
    {"role": "assistant", "tool_calls": [call]},
    {"role": "tool", "content": row[fact]},
    {"role": "assistant", "content": row[fact]},
  ]


def write(folder: Path) -> None:
  rng = random.Random(0)
  rows = [task(fact, x, item, rng) for fact in WORDINGS for x in WORDINGS[fact] for item in ITEMS]
  rng.shuffle(rows)
  held_out, train = rows[:128], rows[128:]
  for name, split in (("eval", held_out), ("train", train)):
    with (folder / f"{name}.csv").open("w", newline="") as file:
      writer = csv.DictWriter(file, list(rows[0]), lineterminator="\n")
      writer.writeheader()
      writer.writerows(split)
  shown = (demonstration(row, fact) for row in train[:80] for fact in WORDINGS)
  lines = (json.dumps({"messages": messages}) + "\n" for messages in shown)
  (folder / "demonstrations.jsonl").write_text("".join(lines))


if __name__ == "__main__":
  write(Path(__file__).parent)
