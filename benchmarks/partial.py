"""Times sampling with and without partial rollouts, on episodes with a long tail of turns."""

import random
import string
import time

from agentrl_jax import Step, default_config
from agentrl_jax.analysis.metrics import episodes_of
from agentrl_jax.config.validation import choose_parts, resolve
from agentrl_jax.core.step import next_step
from agentrl_jax.envs import Environment, Feedback, Task
from agentrl_jax.training.assembly import assemble
from agentrl_jax.training.demonstrators import Demonstrator
from agentrl_jax.training.policy import choose_policy

TASKS, STEPS = 8, 12


class LongTail(Environment[int]):
  """A task's number of turns is log-normal, with a median of 3 and a sigma of 1."""

  stop_strings = tuple(string.ascii_letters)  # A random policy soon writes one.

  def reset(self, task: Task) -> tuple[int, str]:
    return round(3 * random.Random(task.seed).lognormvariate(0, 1)), f"task {task.seed}"

  def step(self, state: int, action: str, rng: random.Random) -> tuple[int, Feedback]:
    return state - 1, Feedback("go on", done=state <= 1)


def measure(partial_tasks: int) -> str:
  config = default_config()
  config.env.name, config.cold_start.steps = LongTail(), 0
  config.rollout.update(tasks=TASKS, group_size=4, partial_tasks=partial_tasks)
  config.rollout.update(max_turns=32, max_turn_tokens=64, max_tokens=512)
  parts, text = choose_parts(resolve(config)), [f"task {n} go on" for n in range(100)]
  env, policy = parts.build_environment(), choose_policy(parts.model, parts.mesh, 0, None, text)
  demonstrator = Demonstrator(env, parts.cold_start, parts.env, parts.rollout, parts.seed)
  weights = {"policy": policy.initial_params()}
  with assemble(parts, env, policy, demonstrator).rollouts as rollouts:
    for _ in range(2):  # The first pass compiles.
      step, episodes, started = Step(0), [], time.perf_counter()
      for _ in range(STEPS):
        episodes += episodes_of(rollouts(step := next_step(step), weights))
      seconds = time.perf_counter() - started
  tokens, turns = sum(e.policy_tokens for e in episodes), sum(len(e.turns) for e in episodes)
  return f"{turns:,} turns, {tokens:,} tokens, {1e6 * seconds / tokens:.0f} µs of sampling a token"


if __name__ == "__main__":
  for count in (0, TASKS // 2, TASKS):
    print(f"rollout.partial_tasks={count}: {measure(count)}", flush=True)
