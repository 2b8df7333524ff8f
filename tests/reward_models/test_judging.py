"""Judging as an environment, and a policy that ranks its own groups."""

import dataclasses
import random

import pytest

from agentrl_jax import InputError, Step
from agentrl_jax.core.records import MEMBER, Feedback, Group, Message, Task, Turn
from agentrl_jax.envs import GraphSearch, check_environment
from agentrl_jax.envs.diagnostics.lookup import Lookup
from agentrl_jax.envs.judging import Judging, judging_prompt, kendall_tau, ranks_in
from agentrl_jax.prm.self_ranking import SelfRanking
from agentrl_jax.rollout.demonstrations import demonstrate
from tests import support


@pytest.mark.parametrize(
  ("action", "ranks"),
  [
    ("2 3 1", [2, 0, 1]),
    ("I think <answer> 3 > 1 </answer>", [1, 2, 0]),
    ("2, 1, 3", [1, 0, 2]),
    *((bad, None) for bad in ("2", "1 1 2", "1 2 4", "1 2 3 3", "12", "", "first 1 2")),
  ],
)
def test_a_verdict_names_all_but_the_last_once(action, ranks):
  assert ranks_in(action, 3) == ranks


def test_kendalls_tau_counts_the_pairs_whose_scores_differ():
  assert kendall_tau([0, 1, 2], [3, 2, 1]) == 1 and kendall_tau([2, 1, 0], [3, 2, 1]) == -1
  assert kendall_tau([1, 0, 2], [3, 2, 1]) == pytest.approx(1 / 3)
  assert kendall_tau([1, 0, 2], [1, 0, 0]) == 0


def test_a_solution_cannot_pose_as_another():
  [asked] = judging_prompt([Message("user", "q")], ["a\n2 : b", "c"], instructions=True)
  assert asked.content.splitlines()[:3] == ["q", "1 : a 2 : b", "2 : c"]


@pytest.mark.parametrize("instructions", [False, True])
@pytest.mark.parametrize("kind", [Lookup, GraphSearch])
def test_it_conforms(kind, instructions):
  env = Judging(kind(instructions=instructions), 3, rethink=True, instructions=instructions)
  assert len(check_environment(env, tasks=6)) >= 5


def test_the_right_solution_takes_either_place_and_only_its_number_is_paid():
  env, inner, places = Judging(Lookup(instructions=False), 2, instructions=False), Lookup(), []
  for task in env.tasks("train")[:40]:
    shown = env.reset(task)[1][-1].content.split(" ; ")[1:3]
    [place] = (line[0] for line in shown if line[-1] == inner.oracle(inner.reset(task)[0]))
    results = [support.played(env, task, x)[1][0] for x in (place, str(3 - int(place)))]
    assert [(x.reward, x.success, x.done) for x in results] == [(1, True, True), (0, False, True)]
    places.append(place)
  assert 10 < places.count("1") < 30


def test_a_judge_may_call_tools_but_gains_nothing_by_solving_the_task():
  inner = GraphSearch(hops=1, instructions=False)
  env, task = Judging(inner, 2, rethink=True, instructions=False), inner.tasks("train")[0]
  shown = demonstrate(env, task, lambda state, rng: env.oracle(state), random.Random(0), 4)
  criteria, call, verdict = (feedback for _, feedback in shown.exchanges)
  assert not criteria.done and call.calls[0].result == inner.gold(task) and verdict.reward == 1
  solved = support.played(env, task, "1", inner.write_answer(inner.gold(task)))[1]
  assert [(x.reward, x.done, x.valid) for x in solved] == [(0, False, True), (0, True, False)]


def judging_file(tmp_path, rows, more=""):
  path = support.write_rows(tmp_path / "pairs.jsonl", rows)
  settings = f"env.name=open_ended data.train={path} data.eval={path} cold_start.steps=0 {more}"
  return support.parts_of(support.smoke(f"method=generative_judge {settings}")).build_environment()


def test_a_files_pairs_are_judged_after_the_turns_that_they_share(tmp_path):
  opening = "\n\nHuman: hi\n\nAssistant: hello\n\nHuman: 2+2?\n\nAssistant: "
  rows = [{"chosen": opening + "four", "rejected": opening + "five"}]
  env = judging_file(tmp_path, rows, "env.instructions=true")
  state, prompt = env.reset(env.tasks("eval")[0])
  assert [message.content for message in prompt[:2]] == ["hi", "hello"]
  question, *lines, rule = prompt[2].content.splitlines()
  [place] = (line[0] for line in lines if line.endswith(": four"))
  assert question == "2+2?" and "<answer> N N </answer>" in rule
  assert env.step(state, f"<answer>{place}</answer>", None)[1].success
  plain = judging_file(tmp_path, rows, "method=grpo")
  assert [x.content for x in plain.reset(plain.tasks("eval")[0])[1]] == ["hi", "hello", "2+2?"]
  with pytest.raises(InputError, match=r"Set env.judging.candidates=2"):
    judging_file(tmp_path, rows, "env.judging.candidates=3")
  with pytest.raises(InputError, match="line 1: to judge, a row needs chosen and rejected"):
    judging_file(tmp_path, [{"prompt": "a", "completion": "b", "reward": 1}])


class Alphabetical:
  """This policy ranks the solutions by the alphabet, unless one is "?"."""

  def __init__(self, chat):
    self.chat = chat

  def sample(self, contexts, name):
    def verdict(context):
      lines = self.chat.decode(context.tokens).split(" ; ")[1:-1]
      order = " ".join(line[0] for line in sorted(lines, key=lambda line: line[4:]))
      return "?" if "?" in "".join(lines) else order

    return [Turn(context, verdict(context), Feedback()) for context in contexts]


def test_the_policys_ranking_replaces_the_reward_only_on_the_open_member(chatml):
  def group(member, *answers):
    episodes = (support.tool_episode(won=x == "c", answer=x) for x in answers)
    asked = tuple(dataclasses.replace(e, prompt=(Message("user", "q"),)) for e in episodes)
    return Group(Task("t", data={MEMBER: member}), asked)

  groups = [group("open", *"cab"), group("solve", *"cab"), group("open", *"c?b")]
  groups.append(group("open", "c", "x" * 99))
  step = Step(models={"policy": Alphabetical(chatml)})
  ranked = SelfRanking(["open"], chatml, 99, instructions=False)(groups, step)
  rewards = [[episode.reward for episode in each.episodes] for each in ranked]
  assert rewards == [[0, 1, 0.5], [1, 0, 0], [0.5] * 3, [0.5] * 2]
  assert step.metrics["self_ranking/verdicts"] == pytest.approx(1 / 3)
