import math

import pytest

from agentrl_jax import InputError
from agentrl_jax.data.steps import read_examples
from agentrl_jax.text.calls import SYNTAXES
from tests import support

ROW = {"prompt": "2 + 2 * 3?", "completions": ["2 * 3 = 6", "2 + 6 = 9"], "labels": [True, False]}


def read(path, content):
  path.write_bytes(content.encode()) if isinstance(content, str) else support.write_rows(
    path, content
  )
  return [
    (
      each.conversation.prompt[-1].content,
      [x for x, _ in each.conversation.exchanges],
      each.labels[1:],
      each.reward,
    )
    for each in read_examples(str(path), SYNTAXES["tags"])
  ]


def test_every_layout_reads_alike(tmp_path):
  expected = [(ROW["prompt"], ROW["completions"], (1, 0), 0)]
  said = zip(
    ["user", "assistant"] * 2, [ROW["prompt"], "2 * 3 = 6", "ok", "2 + 6 = 9"], strict=True
  )
  messages = [{"role": role, "content": text} for role, text in said]
  for row in [
    ROW,
    {"Question": ROW["prompt"], "Steps": ROW["completions"], "Step Labels": ["+", "-"]},
    {**ROW, "prompt": messages[:1], "labels": "[1, 0]"},
    {"messages": messages, "labels": [1.0, "FALSE"]},
    {"messages": messages[:2] + messages[3:], "labels": [1, 0]},
  ]:
    assert read(tmp_path / "steps.jsonl", [row]) == expected
  table = "\ufeffPrompt;Steps;Labels\r\n2 + 2 * 3?;['2 * 3 = 6', '2 + 6 = 9'];[True, False]\r\n"
  assert read(tmp_path / "steps.csv", table) == expected


def test_an_open_label_is_unknown_and_a_reward_overrides_the_worst_label(tmp_path):
  rows = [{**ROW, "labels": [None, 0.75]}, {**ROW, "reward": True}]
  (*_, labels, reward), (*_, given) = read(tmp_path / "steps.jsonl", rows)
  assert math.isnan(labels[0]) and (labels[1], reward, given) == (0.75, 0.75, 1)


@pytest.mark.parametrize(
  ("change", "message"),
  [
    ({"labels": [True]}, "steps need a list of 2 label"),
    ({"labels": [1, -1]}, "from 0 to 1, not -1"),
    ({"labels": ["good", 1]}, "not 'good'"),
    ({"labels": [None, None]}, "no step has a label"),
    ({"labels": None}, "no labels among"),
    ({"completions": "one text"}, "must be a list of strings"),
    ({"reward": "high"}, "the reward must be a number"),
    ({"turns": [{"action": "x"}]}, "not an episode as a run saves it"),
  ],
)
def test_a_mistake_names_its_line(change, message, tmp_path):
  with pytest.raises(InputError, match=f"line 2: .*{message}"):
    read(tmp_path / "steps.jsonl", [ROW, {**ROW, **change}])
