from agentrl_jax.core.sampling import Sampling
from agentrl_jax.rollout.runner import EpisodeSpec
from agentrl_jax.rollout.worker import RolloutWorker
from tests import support
from tests.agent.support import BUDGETS, ask, saying, user
from tests.scripted import ScriptedEngine


def test_an_agent_is_a_member_of_a_mixture_like_any_other(chatml, tmp_path):
  def run(task, url, key):
    seen.append(task)
    return ask(url, key, [user(task["text"])])["content"] == "A"

  seen, config = [], support.smoke("env.search.hops=2")
  file = support.write_rows(tmp_path / "tasks.jsonl", [{"text": "ab"}])
  agent = {"env.name": "agent", "env.agent.run": run, "data.train": file, "data.eval": file}
  config.mixture.members = {"agent": agent, "plain": {"env.name": "lookup", "env.lookup.keys": 1}}
  config.cold_start.steps = 0
  env = (parts := support.parts_of(config)).build_environment()
  assert {"ab", "ba"} <= set(support.demonstrator_of(parts, env).text_with([], show=False))
  assert not seen

  tasks = {(index,): task for index, task in enumerate(env.tasks("eval")[:2])}
  worker = RolloutWorker(EpisodeSpec(env, chatml, BUDGETS))
  groups = worker.roll_out(ScriptedEngine(saying(chatml, "A")), tasks, 2, Sampling())
  assert [episode.success for group in groups for episode in group.episodes] == [True] * 4
  assert [task["text"] for task in seen] == ["ab"] * 2 and "mixture_task" not in seen[0]
