"""Notes: how they are written, recalled and shuffled, for a local policy or a server's."""

import dataclasses
import json
import re

import pytest

import agentrl_jax
from agentrl_jax import InputError, Step, cli
from agentrl_jax.core.records import Feedback, Message, Task
from agentrl_jax.envs.diagnostics.lookup import KEYS, LETTERS
from agentrl_jax.memory import learning, writers
from agentrl_jax.memory.notes import NOTES, Note, Reader, notes_in
from tests import support
from tests.cli.test_endpoint_policy import completion
from tests.parts.test_requirements import checked
from tests.recipes.test_rewards import reporting


def tried(question, action, success):
  feedback = Feedback("seen", float(success), success=success)
  return reporting(
    feedback, text=action, prompt=(Message("system", "rules"), Message("user", question))
  )


def lines(step):
  return list(map(str, notes_in(step.memory)))


def test_cases_are_distinct_and_the_oldest_go_first():
  step, first = (
    Step(),
    [tried("red cup", "<think>no</think> A", False), tried("a =>\nb", "B", True)],
  )
  learning.add_cases(3, [support.group(*first, *first)], step)
  assert lines(step) == ["red cup => bad: A", "a -> b => good: B"]
  learning.add_cases(3, [support.group(tried("red box", "C", True), tried("cup", "D", True))], step)
  assert lines(step) == ["a -> b => good: B", "red box => good: C", "cup => good: D"]
  assert step.metrics == {"memory/notes": 3, "memory/new_notes": 2}


def test_a_prompt_shows_the_nearest_notes_and_the_control_mixes_their_advice():
  memory = {NOTES: [["red cup", "1"], ["blue box", "2"], ["red box", "3"], ["hat", "4"]]}
  recall, prompt = Reader("Notes:", False, 2)(memory), [Message("user", "a blue box")]
  memory[NOTES].clear()  # A reader keeps the notes that it was given.
  assert recall(Task("t"), prompt) == "Notes:\nblue box => 2\nred box => 3"
  assert (
    recall(Task("t"), [Message("user", "else")])
    == Reader("Notes:", False)({})(Task("t"), prompt)
    == ""
  )
  memory = {NOTES: [[f"key{n}", str(n)] for n in range(20)]}
  mixed = [line.split(" => ") for line in Reader("", True)(memory)(Task("t"), prompt).splitlines()]
  assert sorted(int(advice) for _, advice in mixed) == list(range(20))
  assert sum(key == f"key{advice}" for key, advice in mixed) < 5


def test_a_reply_is_read_as_people_and_models_write_lists():
  reply = "<think>a => b</think>Here, as Situation => Advice:\r\n1. lost => go back\r\n"
  reply += "- won => stop => rest\n\n* lost => go back\n=> x"
  assert writers.read_notes(reply) == [Note("lost", "go back"), Note("won", "stop => rest")]
  assert len(str(writers.read_notes(f"{'a' * 9999} => {'b' * 9999}")[0])) < 820


def scripted(*replies):
  replies, asked = list(replies), []

  def write(briefs, step):
    asked.extend(briefs)
    return [replies.pop(0) for _ in briefs]

  return write, asked


def test_lessons_come_from_mixed_groups_and_are_merged_once():
  mixed = support.group(tried("q", "A", True), tried("q", "B", False))
  groups = [mixed, support.group(tried("r", "A", True), tried("r", "B", True)), mixed]
  step = Step(memory={NOTES: [["old", "0"]]})
  write, asked = scripted("a => 1\nb => 2", "no idea", "a => 3\nold => 4\nc => 5")
  learning.add_lessons(2, write, groups, step)
  assert [len(brief.episodes) for brief in asked] == [2, 2, 0]
  assert asked[-1].notes == [Note("old", "0"), Note("a", "1")]
  assert lines(step) == ["a => 3", "old => 4"] and step.metrics["memory/unusable_replies"] == 1
  learning.add_lessons(2, scripted("d => 6", "Sorry.")[0], [mixed], step)
  assert lines(step) == ["old => 4", "d => 6"]


def test_a_playbook_is_rewritten_and_survives_an_unusable_reply():
  step, groups = Step(), [support.group(tried("q", "A", False))]
  write, asked = scripted("a => 1\nb => 2", "b => 3", "I cannot.")
  for expected in (["a => 1", "b => 2"], ["b => 3"], ["b => 3"]):
    learning.revise(8, write, groups, step)
    assert lines(step) == expected
  assert [len(brief.notes) for brief in asked] == [0, 2, 1]


def test_a_model_writers_prompt_fits_its_room(chatml):
  writer = writers.ModelWriter(
    lambda prompts, _: [x[0].content for x in prompts], chatml.tokenizer, 400
  )
  brief = writers.Brief(
    "Write.", [Note("a", "1")], [tried("q", "long " * 999, x) for x in (True, False)]
  )
  [text] = writer([brief], Step())
  assert len(chatml.tokenizer.encode(text)) <= 400 and "a => 1" in text
  assert re.findall(r"Outcome: (\w+)", text) == ["success", "failure"]
  [text] = writer([brief._replace(episodes=brief.episodes * 99)], Step())
  assert re.findall(r"Outcome: (\w+)", text) == ["success", "success", "failure"]
  with pytest.raises(InputError, match=r"Raise rollout\.max_tokens"):
    dataclasses.replace(writer, room=100)([brief], Step())


def model(route, body):
  """This stands in for a model that follows its notes, and notes the attempts that succeeded."""
  text = body["messages"][-1]["content"]
  if "Write each note" in text:
    new = re.findall(r"Task: (\w+)\nAgent: (\w)\nOutcome: success", text)
    known = dict(re.findall(r"^(\w+) => good: (\w)$", text, re.MULTILINE) + new)
    return completion(
      "\n".join(f"- {key} => good: {letter}" for key, letter in known.items()) or "None"
    )
  advice = re.search(rf"^{text.split()[0]} => good: (\w)", text, re.MULTILINE)
  return completion(advice[1] if advice else LETTERS[body["seed"] % 4], tokens=2)


@pytest.mark.slow
@pytest.mark.ci
@pytest.mark.parametrize("method", ["case_memory", "training_free_grpo", "playbook"])
def test_a_servers_model_learns_from_notes_and_not_from_shuffled_ones(
  method, serve, tmp_path, capsys
):
  config = agentrl_jax.default_config()
  keys = f"method={method} env.name=lookup env.lookup.keys=8 rollout.endpoint={serve(model)}/v1#m"
  keys += " rollout.tasks=8 rollout.group_size=4 rollout.max_tokens=4096 eval.tasks=64 steps=2"
  support.overridden(config, f"{keys} log.progress=false eval.sets.control.memory.shuffled=true")
  agentrl_jax.train(config, tmp_path / "resumed")
  config.steps = 8
  summary = agentrl_jax.train(config, tmp_path / "resumed")
  assert summary == agentrl_jax.train(config, tmp_path / "whole")
  assert summary["success_before"] < 0.45 and summary["success_after"] == 1
  assert summary["subsets"]["set/control"]["success_after"] < 0.6
  notes = (tmp_path / "whole/notes.txt").read_text()
  assert notes == (tmp_path / "resumed/notes.txt").read_text()
  assert all(f"{KEYS[n]} => good: {LETTERS[n % 4]}" in notes for n in range(8))
  assert not summary["warnings"] and cli.main(["export", str(tmp_path / "whole")]) == 2
  for step, learnt in [(0, False), (8, True)]:
    assert cli.main(["eval", f"{tmp_path}/whole@{step}", "--json", "--samples=1"]) == 0
    assert (json.loads(capsys.readouterr().out)["success"] == 1) is learnt


@pytest.mark.slow
@pytest.mark.ci
@pytest.mark.parametrize(
  ("written", "kept"), [("a => 1\nb => never ans", "a => 1\n"), ("a => ", "")]
)
def test_a_cut_off_note_is_dropped_and_a_run_without_any_says_so(written, kept, serve, tmp_path):
  def cut_off(route, body):
    return (
      completion(written, 9, "length") if "Write each note" in str(body) else completion("A", 2)
    )

  config = agentrl_jax.default_config()
  keys = f"method=playbook env.name=lookup rollout.endpoint={serve(cut_off)}/v1#m steps=1"
  support.overridden(config, f"{keys} rollout.tasks=2 rollout.max_tokens=4096 eval.tasks=2")
  warnings = agentrl_jax.train(config, tmp_path)["warnings"]
  assert (tmp_path / "notes.txt").read_text() == kept
  assert [x.startswith("No note was written") for x in warnings] == [True] * (not kept)


@pytest.mark.slow
@pytest.mark.ci
def test_a_local_model_writes_with_its_own_weights_and_keeps_them(tmp_path):
  support.write_llama(tmp_path)
  keys = f"model.source={tmp_path} cold_start.steps=0 env.name=lookup method=playbook steps=2"
  config = support.smoke(
    f"{keys} rollout.max_tokens=1024 memory.writer_tokens=8 rollout.max_turn_tokens=2"
  )
  summary = agentrl_jax.train(config, tmp_path / "run")
  rows = support.read_rows(tmp_path / "run/metrics.jsonl")
  assert [(row["memory/unusable_replies"], row["trained/episodes"]) for row in rows] == [(1, 0)] * 2
  config.steps = 0
  assert agentrl_jax.train(config, tmp_path / "start")["params_sha256"] == summary["params_sha256"]


@pytest.mark.parametrize(
  ("overrides", "message"),
  [
    ("method=playbook", "cannot write notes"),
    ("method=case_memory rollout.staleness=1", "Choose one"),
    ("rollout.endpoint=http://127.0.0.1:1/v1#m cold_start.steps=0", "cannot be trained"),
    ("rollout.endpoint=http://127.0.0.1:1/v1#m method=case_memory", "cold_start.steps=0"),
    (
      "rollout.endpoint=http://127.0.0.1:1/v1#m method=playbook cold_start.steps=0",
      "room to write",
    ),
  ],
)
def test_a_memory_says_what_it_lacks(overrides, message):
  with pytest.raises(InputError, match=message):
    checked(overrides)
