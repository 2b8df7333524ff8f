"""These tests cover the `svamp` environment, on invented rows in SVAMP's layout."""

import csv
import json
import shlex

import pytest

import agentrl_jax
from agentrl_jax import InputError
from agentrl_jax.data import stories
from agentrl_jax.envs import check_environment
from agentrl_jax.envs.svamp import Svamp
from experiments import svamp
from tests import support

STORIES = [
  ("Mira", "glazed", "mugs", "hot brick kiln behind her village pottery", "bowls"),
  ("Otto", "netted", "trout", "cold mountain lake near his wooden hut", "perch"),
  ("Pavel", "printed", "posters", "noisy city studio under an iron bridge", "flyers"),
  ("Quinn", "potted", "ferns", "damp glass greenhouse beside some tall hedges", "tulips"),
  ("Rosa", "folded", "cranes", "quiet public library across from town hall", "boats"),
  ("Sven", "carved", "spoons", "dusty little workshop above their family barn", "ladles"),
  ("Tara", "knitted", "scarves", "snowy forest cabin during one long winter", "mittens"),
  ("Umar", "tuned", "violins", "grand old theatre ahead of opening night", "cellos"),
]


def variants(name, did, things, place, others):
  """The variants swap the sentences, the question, the objects and the name."""
  first, second = f"{name} {did} 12 {things} at the {place}.", f"Then 5 {things} were sold."
  yield f"{first} {second}", f"How many {things} are left?", "( 12.0 - 5.0 )", 7.0
  yield f"{second} Before that {first}", f"How many {things} remain?", "( 12.0 - 5.0 )", 7.0
  body = f"{name} {did} 9 {things} and 30 {others} at the {place} on each of 2 days."
  yield body, "How many is that in all?", "( ( 9.0 + 30.0 ) * 2.0 )", 78.0
  body = f"A friend {did} 8 {others} at the {place}. If 4 {others} fill a box"
  yield body, "How many boxes are full?", "( 8.0 / 4.0 )", 2.0


ROWS = [
  {
    "ID": f"{story[0]}-{n}",
    **dict(zip(("Body", "Question", "Equation", "Answer"), row, strict=True)),
  }
  for story in STORIES
  for n, row in enumerate(variants(*story))
]


@pytest.fixture
def write(tmp_path):
  def write(rows=ROWS):
    (file := tmp_path / "SVAMP.json").write_text(json.dumps(rows, indent=4))
    return str(file)

  return write


def ids_of(env):
  return {name: [task.id for task in part] for name, part in env.parts.items()}


def test_each_story_is_whole_in_one_part(write):
  parts = Svamp(write()).parts
  assert {name: len(part) for name, part in parts.items()} == {
    "test": 8,
    "validation": 8,
    "train": 16,
  }
  found = {(name, t.data["story"], t.id[:-2]) for name, part in parts.items() for t in part}
  assert len(found) == len({story for _, story, _ in found}) == len(STORIES)


def test_a_very_large_story_is_for_training():
  parts = stories.split([[0], [1], [2], [3], [*range(4, 20)]], {"test": 0.1, "validation": 0.05})
  assert parts == {"test": [[3], [2]], "validation": [[1]], "train": [[0], [*range(4, 20)]]}


def test_the_parts_depend_on_neither_the_order_of_rows_nor_the_format(write, tmp_path):
  with (table := tmp_path / "svamp.csv").open("w", newline="") as file:
    csv.writer(file).writerows([ROWS[0], *(row.values() for row in reversed(ROWS))])
  assert ids_of(Svamp(str(table))) == ids_of(Svamp(write()))


@pytest.mark.parametrize("held_out", ["test", "validation"])
def test_the_config_conforms_and_evaluates_the_chosen_part(held_out, write):
  overrides = f"env.svamp.file={shlex.quote(write())} env.svamp.held_out={held_out}"
  env, turns = support.environment("svamp", overrides)
  assert len(check_environment(env, turns)) == 5
  assert (env.tasks("train"), env.tasks("eval")) == (env.parts["train"], env.parts[held_out])


@pytest.mark.parametrize(
  ("actions", "results", "success"),
  [
    (["(9+30)*2=", "78"], ["78"], True),
    (["9-30=-", "2*9 + 2*30 =", "<answer> 78 </answer>"], ["-21", "78"], True),
    (["(9+30)*2=", "69"], ["78"], False),
    (["(9+30)*2"], [], False),
    (["(9+30)*2=", ""], ["78"], False),
    (["0-78=", "-78"], ["-78"], False),
    (["78/0=", "78 or 69"], ["Error: division by zero"], False),
  ],
)
def test_calls_get_results_and_only_the_answer_counts(actions, results, success, write):
  env = Svamp(write())
  task = next(task for task in env.tasks("train") if task.id.endswith("-2"))
  state, _ = env.reset(task)
  assert env.oracle(state) == "(9+30)*2=" and env.baselines()["subtract"](state, None) == "30-9="
  _, [*calls, last] = support.played(env, task, *actions)
  assert [(x.observation, x.done, x.inline) for x in calls] == [(f"{x}\n", 0, 1) for x in results]
  assert (last.success, last.done, last.reward_parts) == (success, True, {"correct": success})


@pytest.mark.parametrize(
  "equation", ["( 12.0 + 5.0 )", "( 13.0 - 6.0 )", "twelve - 5", "( 12.0 / 0.0 )", None]
)
def test_a_row_whose_equation_does_not_fit_is_left_out(equation, write, caplog):
  env = Svamp(write([ROWS[0] | {"Equation": equation}, *ROWS[1:]]))
  assert {x for ids in ids_of(env).values() for x in ids} == {row["ID"] for row in ROWS[1:]}
  assert (
    "left out 1 row(s) whose Equation does not fit their text and Answer: Mira-0." in caplog.text
  )


@pytest.mark.parametrize(
  ("rows", "message"),
  [
    (None, r"env\.svamp\.file: there is no file .*github\.com/arkilpatel/SVAMP"),
    ([{"question": "What is 2+2?", "answer": "4"}] * 3, "does not look like SVAMP: 0 of its 3"),
    ([row | {"Body": None} for row in ROWS], "0 of its 32 rows .* their Body"),
    (ROWS[:1] + ROWS[4:5], "only 2 stories"),
  ],
)
def test_a_wrong_file_is_refused(rows, message, write, tmp_path):
  with pytest.raises(InputError, match=message):
    Svamp(write(rows) if rows else str(tmp_path / "SVAMP.json"))


def test_a_random_split_leaks_more(write, capsys):
  svamp.print_split(write(), with_stories=True)
  lines = capsys.readouterr().out.splitlines()
  assert lines[0] == "test: 8 problems in 2 stories"
  by_story, at_random = (float(line.partition("similarity of ")[2][:4]) for line in lines[1:3])
  assert by_story < 0.3 < at_random and sum(x.startswith("    ") for x in lines) == len(ROWS)


@pytest.mark.slow
@pytest.mark.ci
def test_a_run_trains_and_its_cost_is_counted(write, tmp_path):
  own = f"env.name=svamp env.svamp.file={shlex.quote(write())} env.search.hops=2 steps=1"
  config = support.smoke(f"{own} rollout.max_turns=2 cold_start.steps=30")
  summary = agentrl_jax.train(config, run := tmp_path / "run")
  assert summary["eval_episodes"] == 8 and summary["greedy_after"] > 0
  assert "env.svamp.file" in json.loads((run / "config.json").read_text())["input_files"]

  def logged(*episodes):
    keys = "input_tokens", "action_tokens", "advantages"
    rows = [{"turns": [dict(zip(keys, x, strict=True)) for x in turns]} for turns in episodes]
    support.write_rows(run / "episodes/train-00000001.jsonl", rows)

  (run / "metrics.jsonl").write_text("")
  cold = svamp.cost_of(run)
  assert cold.sampled == 0 and 30 * 10 < cold.trained == cold.total / 3
  support.write_rows(run / "metrics.jsonl", [{"step": 1, "spent/episodes": 4}])
  tied = [[([1, 9], [4], [0])]] * 2
  logged([([1, 2, 3], [4, 5], [1, 1]), ([7], [8], [1])], [([1, 2, 3], [4, 6], [-1, -1])], *tied)
  assert svamp.cost_of(run) == (4 + 8, cold.trained + 8, cold.total + 12 + 3 * 8)
  logged(*tied)
  with pytest.raises(InputError, match="lacks transcripts of step 1"):
    svamp.cost_of(run)
  config.steps, config.cold_start.steps, config.loss.kl_coef = 0, 0, 0.1
  agentrl_jax.train(config, penalised := tmp_path / "penalised")
  with pytest.raises(InputError, match="would be too low"):
    svamp.cost_of(penalised)
