"""Against the real verifiers package, with the taskset in `tasksets`, on loopback alone."""

import os
import socket
from pathlib import Path

import pytest

import agentrl_jax
from agentrl_jax import InputError
from agentrl_jax.analysis.metrics import episodes_of
from agentrl_jax.core.sampling import Sampling
from agentrl_jax.envs import Verifiers
from agentrl_jax.rollout.episode import Budgets
from agentrl_jax.rollout.runner import EpisodeSpec
from agentrl_jax.rollout.worker import RolloutWorker
from tests import support
from tests.agent.support import parents, saying
from tests.scripted import ScriptedEngine

pytest.importorskip("verifiers", reason="needs the verifiers extra")

CALL = '<tool_call>\n{"name": "calculator_add", "arguments": {"a": 40, "b": 2}}\n</tool_call>'


@pytest.fixture(autouse=True)
def local(monkeypatch, tmp_path):
  """This also fails a test that looks up the name of any other host."""
  monkeypatch.syspath_prepend(folder := str(Path(__file__).with_name("tasksets")))
  monkeypatch.setenv("PYTHONPATH", folder, prepend=os.pathsep)  # Tool servers import it too.
  monkeypatch.setattr("verifiers.v1.runtimes.subprocess.CACHE_DIR", tmp_path)
  for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
    monkeypatch.delenv(name)
  hosts, resolve = set(), socket.getaddrinfo

  def on_loopback(host, *args, **options):
    hosts.add(host)
    return resolve("127.0.0.1", *args, **options)

  monkeypatch.setattr(socket, "getaddrinfo", on_loopback)
  yield
  assert hosts <= {"127.0.0.1", b"127.0.0.1", "localhost"}


def roll(env, chat, *replies, split="eval", turns=4):
  worker = RolloutWorker(EpisodeSpec(env, chat, Budgets(turns, 2000, 200, 99)))
  tasks = {(task.id,): task for task in env.tasks(split)[:2]}
  return episodes_of(worker.roll_out(ScriptedEngine(saying(chat, *replies)), tasks, 2, Sampling()))


def test_the_tasksets_weighted_rewards_arrive_by_name_and_no_key_stays(chatml):
  episodes = roll(Verifiers(taskset="sums"), chatml, "2")
  assert [[m.content for m in e.prompt] for e in episodes[1:3]] == [
    ["Add.", "0 + 1?"],
    ["Add.", "1 + 1?"],
  ]
  assert [(e.reward_parts, e.success) for e in episodes[1:3]] == [
    ({"answer_reward": 0, "turns": -0.25}, False),
    ({"answer_reward": 2, "turns": -0.25}, True),
  ]
  assert not [name for name in os.environ if name.startswith("AGENTRL_API_KEY")]


@pytest.mark.parametrize(
  ("settings", "held_out", "trained"),
  [({}, "0 + 1?", "3 + 1?"), ({"eval_options": {"start": 90}}, "90 + 1?", "0 + 1?")],
)
def test_the_first_tasks_or_those_of_other_options_are_held_out(
  settings, held_out, trained, chatml
):
  env = Verifiers(taskset="sums", train_tasks=5, eval_tasks=3, **settings)
  assert [len(env.tasks(split)) for split in ("train", "eval")] == [5, 3]
  firsts = (roll(env, chatml, "2", split=split)[0] for split in ("eval", "train"))
  assert [episode.prompt[-1].content for episode in firsts] == [held_out, trained]


def test_tools_run_on_verifiers_own_server_and_a_cut_episode_is_scored(chatml):
  def script(context, rng):
    is_first = "0 + 1?" in chatml.decode(context.all_tokens())
    return saying(chatml, CALL, CALL if is_first else "2")(context, rng)

  env = Verifiers(taskset="sums", options={"calculator": True}, syntax="hermes")
  worker = RolloutWorker(EpisodeSpec(env, chatml, Budgets(3, 2000, 200, 99)))
  tasks = {(task.id,): task for task in env.tasks("eval")[:2]}
  cut, won = episodes_of(worker.roll_out(ScriptedEngine(script), tasks, 1, Sampling()))
  assert (won.error, won.reward, won.calls[0].result, parents(won)) == ("", 1.5, "42", [None, 0])
  assert (cut.stop, cut.reward) == ("max_turns", -0.75)


def test_another_role_has_its_own_model_and_is_not_trained(chatml, serve):
  def customer(route, body):
    said = ["Hello.", "1 + 1?", "###DONE###"][len(body["messages"]) // 2 - 1]
    choice = {
      "index": 0,
      "message": {"role": "assistant", "content": said},
      "finish_reason": "stop",
    }
    return {"id": "a", "object": "chat.completion", "created": 0, "model": "m", "choices": [choice]}

  user = {
    "model": "m",
    "client": {"type": "eval", "base_url": f"{serve(customer)}/v1", "api_key_var": "NONE"},
  }
  env = Verifiers(taskset="sums", env_options={"id": "user-sim", "user": user})
  episode = roll(env, chatml, "Hi.", "2")[-1]
  assert (episode.error, episode.reward, parents(episode)) == ("", 1.5, [None, 0])
  assert [turn.text for turn in episode.turns] == ["Hi.", "2"]


def test_a_reward_that_raises_fails_its_episode(chatml):
  assert all("cannot grade" in e.error for e in roll(Verifiers(taskset="sums"), chatml, "raise"))


@pytest.mark.parametrize(
  ("settings", "message"),
  [
    ({"taskset": "absent"}, "cannot load absent"),
    ({"options": {"strat": 1}}, "strat"),
    ({"env_options": {"agent": {"runtime": {"type": "prime"}}}}, "which is a cloud's"),
    ({"options": {"task": {"judges": [{"id": "reference"}]}}}, r"judges\.0\.base_url"),
    ({"env_options": {"agent": {"harness": {"id": "bash"}}}}, "runs the policy's code"),
    ({"env_options": {"id": "user-sim"}}, "one role of assistant, user"),
  ],
)
def test_clouds_and_mistakes_are_refused_before_any_episode(settings, message):
  with pytest.raises(InputError, match=message):
    Verifiers(**{"taskset": "sums", **settings})


@pytest.mark.slow
def test_the_config_runs(smollm, tmp_path):
  config = agentrl_jax.load_config("verifiers")
  config.steps, config.eval.tasks, config.rollout.tasks, config.rollout.group_size = 1, 2, 1, 2
  config.rollout.max_turn_tokens, config.rollout.max_tokens = 8, 128
  config.env.verifiers.taskset = "sums"
  assert agentrl_jax.train(config, tmp_path / "run")["eval_failed_episodes"] == 0
  assert support.read_rows(tmp_path / "run/metrics.jsonl")[0]["reward/turns"] == -0.25
