import collections
import dataclasses

import pytest

from agentrl_jax import InputError, Step
from agentrl_jax.core.sampling import Sampling
from agentrl_jax.core.step import next_step
from agentrl_jax.envs import ENVIRONMENTS, Environment, Feedback, Mixture, Task, check_environment
from agentrl_jax.envs.diagnostics.lookup import Lookup
from agentrl_jax.envs.diagnostics.tool_chain import ToolChain
from agentrl_jax.envs.tool_use import call_format
from agentrl_jax.parts import requirements
from agentrl_jax.parts.resources import LoopResources
from agentrl_jax.records import Group
from agentrl_jax.rollout.episode import Budgets
from agentrl_jax.rollout.runner import EpisodeSpec
from agentrl_jax.rollout.worker import RolloutWorker
from tests import support
from tests.scripted import ScriptedEngine

BUDGETS = Budgets(4, 256, 32, 32)


@dataclasses.dataclass(frozen=True)
class Listed(Environment):
  """Its tasks have numbers as ids, and its observation repeats the action."""

  count: int
  stop_strings: tuple = ()
  reads_thoughts: bool = False

  def tasks(self, split):
    return [Task(number, data={"split": split}) for number in range(self.count)]

  def reset(self, task):
    assert task in self.tasks(task.data["split"])
    return task.id, "ab"

  def step(self, state, action, rng):
    return state, Feedback(action, done=True)

  def gold(self, task):
    return f"{task.id + 1} of {self.count}"


def test_held_out_tasks_come_once_each_and_training_takes_the_members_in_turn():
  mixture = Mixture({"c": Listed(2), "a": Listed(1), "b": Listed(4), "d": Listed(2)}, {"a": 0})
  assert [
    task.id for task in mixture.tasks("eval")
  ] == "a/0 b/0 c/0 d/0 b/1 c/1 d/1 b/2 b/3".split()
  assert [task.id for task in mixture.tasks("train")[4:8]] == ["a/0", "b/1", "c/1", "d/1"]
  assert mixture.gold(mixture.tasks("eval")[-1]) == "4 of 4"


def test_a_mixture_passes_the_checks_and_supports_what_all_its_members_do():
  assert len(check_environment(Mixture({"a": Lookup(), "b": ToolChain()}))) == 5
  mixture = Mixture({"a": Lookup(), "b": Listed(1)})
  assert not any(map(mixture.supports, ("oracle", "fork", "gold")))
  config = support.smoke("method=arpo")
  config.env.name, config.env.search.hops = mixture, 2
  with pytest.raises(InputError, match="`fork` method, and the mixture's member b has none"):
    requirements.Environments.checked(support.parts_of(config))


@pytest.mark.parametrize(
  ("envs", "weights", "message"),
  [
    ({}, {}, "at least one"),
    ({"a/b": Lookup()}, {}, "letters, digits"),
    ({"a": Lookup}, {}, "must be an Environment"),
    ({"a": Mixture({"b": Lookup()})}, {}, "is a mixture"),
    ({"a": Lookup()}, {"b": 1}, "weight for 'b'"),
    ({"a": Lookup()}, {"a": -1}, "0 or more"),
    ({"a": Lookup()}, {"a": [(5, 1), (2, 1)]}, "rising steps"),
    ({"a": Lookup(), "b": Lookup()}, {"a": 0, "b": [(0, 1), (7, 0)]}, "0 after 7 steps"),
  ],
)
def test_a_bad_mixture_is_refused(envs, weights, message):
  with pytest.raises(InputError, match=message):
    Mixture(envs, weights)


def test_each_member_has_its_own_stop_strings_and_its_own_view_of_thoughts(chatml):
  mixture = Mixture({"a": Listed(1, ("x",)), "b": Listed(1, ("y",), reads_thoughts=True)})
  engine = ScriptedEngine(lambda context, rng: chatml.encode("<think>a</think>b"))
  tasks = {(index,): task for index, task in enumerate(mixture.tasks("eval"))}
  groups = RolloutWorker(EpisodeSpec(mixture, chatml, BUDGETS)).roll_out(
    engine, tasks, 1, Sampling()
  )
  assert [request.stop.strings for request in engine.requests] == [("x",), ("y",)]
  seen = [group.episodes[0].turns[0].feedback.observation for group in groups]
  assert seen == ["b", "<think>a</think>b"]


def test_a_demonstration_ends_as_its_own_member_would_end_it(chatml):
  """The letter that `lookup` replies with is a stop string of `tool_chain`."""
  parts = support.parts_of(mixed("cold_start.batch_size=16", a="lookup", b="tool_chain"))
  demonstrator = support.demonstrator_of(parts, env := parts.build_environment())
  ends = {
    (episode.task.id[0], episode.turns[-1].action.tokens[-1] == chatml.end_token)
    for episode in demonstrator.episodes(1, EpisodeSpec(env, chatml, BUDGETS))
  }
  assert ends == {("a", True), ("b", False)}
  assert {" last", "ba"} <= set(demonstrator.text_with([], show=False))


def mixed(overrides="", **members):
  named = (f"mixture.members.{name}.env.name={env}" for name, env in members.items())
  return support.smoke(f"env.search.hops=2 {' '.join(named)} {overrides}")


def curriculum_of(config):
  parts = support.parts_of(config)
  resources = LoopResources(parts.build_environment(), None, None, parts.rollout, None)
  return parts.plan.curriculum.build(resources)


def drawn(weights, steps, size=5):
  """This returns the ids of each step's tasks, from members with 7, 3 and 11 tasks."""
  config = support.smoke(f"env.search.hops=2 rollout.tasks={size}")
  config.env.name = Mixture({"a": Listed(7), "b": Listed(3), "c": Listed(11)}, weights)
  curriculum, step, batches = curriculum_of(config), Step(0), []
  for _ in range(steps):
    batches.append(curriculum.draw(step := next_step(step), size))
    ahead = curriculum.draw(dataclasses.replace(step, number=step.number + 2), size)
    curriculum.observe([Group(task, ()) for task in batches[-1]], step)
    yield [task.id for task in batches[-1]], [task.id for task in ahead]


def test_draws_follow_the_weights_to_within_one_task_and_without_bias():
  counts = [collections.Counter(i[0] for i in ids) for ids, _ in drawn({"a": 3, "c": 0}, 400)]
  assert {(each["a"], each["b"], each["c"]) for each in counts} == {(3, 2, 0), (4, 1, 0)}
  assert sum(each["a"] for each in counts) / 2000 == pytest.approx(0.75, abs=0.015)


def test_a_schedule_is_interpolated_and_then_holds():
  weights = {"a": [(0, 4), (4, 0)], "b": [(0, 0), (4, 4)], "c": 0}
  assert [sum(i[0] == "b" for i in ids) for ids, _ in drawn(weights, 6, 4)] == [0, 1, 2, 3, 4, 4]


def test_no_task_is_repeated_before_its_members_others_whatever_the_weights_do():
  weights = {"a": [(0, 5), (9, 0), (20, 3)], "c": [(3, 0), (12, 2)]}
  seen, last = collections.Counter(), {"a": 7, "b": 3, "c": 11}
  for ids, _ in drawn(weights, 40):
    seen.update(ids)
    for name, size in last.items():
      times = [seen[f"{name}/{number}"] for number in range(size)]
      assert max(times) - min(times) <= 1
  assert min(seen.values()) > 2


def test_a_step_that_is_sampled_ahead_gets_the_tasks_that_it_would_have_got():
  now, ahead = zip(*drawn({"a": [(0, 5), (9, 0)]}, 12), strict=True)
  assert now[2:] == ahead[:-2]


def test_each_member_climbs_its_own_levels():
  levels = "mixture.members.{}.curriculum.levels.keys=[2,4,8]"
  settings = f"{levels.format('a')} {levels.format('b')} curriculum.window=1 rollout.tasks=6"
  curriculum, step = curriculum_of(mixed(settings, a="lookup", b="lookup", c="lookup")), Step(0)
  for _ in range(2):
    tasks = curriculum.draw(step := next_step(step), 6)
    episodes = (support.tool_episode(won=task.id[0] != "b") for task in tasks)
    curriculum.observe([Group(t, (e,)) for t, e in zip(tasks, episodes, strict=True)], step)
  levels = {name: x for name, x in step.metrics.items() if name.endswith("level")}
  assert levels == {"member/a/curriculum/level": 1, "member/b/curriculum/level": 0}


def test_members_inherit_the_configs_keys_and_read_their_own_files(tmp_path):
  config = mixed("env.name=qa env.block.episodes=2 mixture.members.b.env.block.episodes=1")
  for name, split in ((name, split) for name in "ab" for split in ("train", "eval")):
    rows = [{"question": f"{name} {split}", "answer": "1"}]
    file = support.write_rows(tmp_path / f"{name}-{split}.jsonl", rows)
    config.mixture.members = {"a": {}} | config.mixture.members
    config.mixture.members[name][f"data.{split}"] = file
  env = support.parts_of(config).build_environment()
  assert [task.data["question"] for task in env.tasks("eval")] == ["a eval", "b eval"]
  firsts = [support.played(env, task, "<answer> 1 </answer>")[1][0] for task in env.tasks("train")]
  assert [(feedback.reward, feedback.done) for feedback in firsts] == [
    ({"correct": 0.5}, False),
    ({"correct": 1.0}, True),
  ]


def test_the_members_of_a_mixture_that_you_built_are_prepared_as_single_environments_are():
  def build(*members, overrides=""):
    config = support.smoke(f"env.search.hops=2 {overrides}")
    config.env.name = Mixture(dict(zip("ab", members, strict=False)))
    return support.parts_of(config).build_environment({"auto": "hermes", "tags": "tags"}.get)

  assert build(ENVIRONMENTS["search"](syntax="auto"), Lookup()).envs["a"].syntax == "hermes"
  with pytest.raises(InputError, match="`stop_strings` must be a tuple"):
    build(Lookup(), Listed(1, "</answer>"))
  with pytest.raises(InputError, match="List its members"):  # A block would mix the members.
    build(Lookup(), Lookup(), overrides="env.block.episodes=2 env.block.same_task=false")


@pytest.mark.parametrize("instructions", [False, True])
def test_a_served_policy_gets_the_prompt_form_that_the_members_had(instructions):
  config = mixed(f"mixture.members.a.env.instructions={instructions}", a="search", b="lookup")
  found = call_format(support.parts_of(config).build_environment())
  assert found == {"syntax": "tags", "instructions": instructions}
