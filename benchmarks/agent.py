"""Times a GRPO step of the workload `multi_turn`, as an Environment and as an agent."""

import argparse
import dataclasses
import functools
import json
import random
import statistics
import time
from collections.abc import Sequence
from typing import Any

import jax
from openai import OpenAI

from agentrl_jax import Step, default_config
from agentrl_jax.analysis.metrics import episodes_of
from agentrl_jax.config.validation import choose_parts, resolve
from agentrl_jax.envs import Environment, Feedback, Task, TurnLimits
from agentrl_jax.envs.agent import Agent
from agentrl_jax.learner.optimizer import States, init_state
from agentrl_jax.parts.tree import Parts
from agentrl_jax.training.assembly import assemble
from agentrl_jax.training.demonstrators import Demonstrator
from agentrl_jax.training.policy import choose_policy
from benchmarks import workloads
from benchmarks.workloads import Workload

_State = tuple[str, ...]  # These are the policy's replies so far.


@dataclasses.dataclass
class Direct(Environment[_State]):
  workload: Workload

  def tasks(self, split: str) -> list[Task]:
    return [Task(prompt) for prompt in self.workload.prompts]

  def reset(self, task: Task) -> tuple[_State, str]:
    return (), task.id

  def turn_limits(self, state: _State) -> TurnLimits:
    return TurnLimits(max_tokens=self.workload.turn_tokens)

  def step(self, state: _State, action: str, rng: random.Random) -> tuple[_State, Feedback]:
    if len(said := (*state, action)) < self.workload.turns:
      return said, Feedback(self.workload.observation)
    return said, Feedback(reward=workloads.reward("".join(said)), done=True)


def converse(workload: Workload, task: Any, base_url: str, api_key: str) -> float:
  """This is the same task as an agent. The cost of its client counts against the endpoint."""
  messages: list[Any] = [{"role": "user", "content": task.id}]
  with OpenAI(base_url=base_url, api_key=api_key) as client:
    for _ in range(workload.turns):
      response = client.chat.completions.create(
        model="policy", messages=messages, max_tokens=workload.turn_tokens
      )
      messages += [response.choices[0].message, {"role": "user", "content": workload.observation}]
  return workloads.reward("".join(reply.content for reply in messages[1::2]))


def _parts(workload: Workload, model: str, env: Environment[Any]) -> Parts:
  config = default_config()
  config.model.source, config.env.name = model, env
  config.rollout.update(tasks=len(workload.prompts), group_size=workload.group_size)
  config.rollout.update(max_turns=workload.turns, max_turn_tokens=workload.turn_tokens)
  config.rollout.max_tokens, config.learner.micro_batch_tokens = 1024, 2048
  config.optimizer.learning_rate = workloads.LEARNING_RATE
  return choose_parts(resolve(config))


def measure(workload: Workload, model: str, steps: int) -> dict[str, Any]:
  """The two take turns to update one policy, after a step each to warm up. Times are medians."""
  direct = Direct(workload)
  splits = dict.fromkeys(("train", "eval"), direct.tasks("train"))
  agent = Agent(splits, functools.partial(converse, workload))
  envs: dict[str, Environment[Any]] = {"environment": direct, "agent": agent}
  chosen, loops = {name: _parts(workload, model, env) for name, env in envs.items()}, {}
  policy = choose_policy(chosen["agent"].model, chosen["agent"].mesh, 0, None, ())
  policy.chat.end_tokens = frozenset()  # Every turn runs to its full length.
  for name, parts in chosen.items():
    env = parts.build_environment()
    demonstrator = Demonstrator(env, parts.cold_start, parts.env, parts.rollout, parts.seed)
    loops[name] = assemble(parts, env, policy, demonstrator).loop
  learner = loops["agent"].learner
  states: States = {
    "policy": init_state(learner.decoder, learner.optimizer, policy.initial_params())
  }
  timed: dict[str, list[dict[str, float]]] = {name: [] for name in loops}
  lengths = set()
  for number in range(steps + 1):
    for name in sorted(loops, reverse=number % 2 == 0):
      if not number:  # The KV cache grows in the first rollout, so the second compiles too.
        loops[name].source(Step(), {"policy": states["policy"].full_params})
      started, used = time.perf_counter(), time.process_time()
      states, outcome = loops[name].step(step := Step(number + 1), states, None)
      jax.block_until_ready(states)
      times = {"seconds": time.perf_counter() - started, "cpu_seconds": time.process_time() - used}
      timed[name].append(times | {"sampling_seconds": step.metrics["time/rollout"]})
      episodes = episodes_of(outcome.rewarded)
      if any(episode.stop != "done" for episode in episodes):
        raise SystemExit(f"An episode did not finish: {[(e.stop, e.error) for e in episodes]}")
      lengths.add(tuple(sorted(len(e.turns[-1].action.all_tokens()) for e in episodes)))
  if len(lengths) > 1:
    raise SystemExit(f"The two did not do the same work. Their episodes had {lengths} tokens.")
  medians = {
    name: {key: round(statistics.median(row[key] for row in rows[1:]), 3) for key in rows[0]}
    for name, rows in timed.items()
  }
  overhead = medians["agent"]["seconds"] / medians["environment"]["seconds"] - 1
  return {**medians, "overhead": round(overhead, 3)}


def main(argv: Sequence[str] | None = None) -> None:
  parser = argparse.ArgumentParser(description=__doc__)
  parser.add_argument("--steps", type=int, default=3, help="timed steps of each (default: 3)")
  parser.add_argument("--model", default=workloads.MODEL, help="a Hugging Face model or folder")
  args = parser.parse_args(argv)
  if args.steps < 1:
    parser.error("--steps must be 1 or more")
  print(json.dumps(measure(workloads.WORKLOADS["multi_turn"], args.model, args.steps)))


if __name__ == "__main__":
  main()
