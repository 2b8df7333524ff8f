"""Times our steps: python -m benchmarks.run_agentrl WORKLOAD STEPS"""

import random
import sys
import time

import jax

from agentrl_jax import default_config
from agentrl_jax.config.validation import resolve
from agentrl_jax.envs import Environment, Feedback, Task
from agentrl_jax.learner.optimizer import init_state
from agentrl_jax.training.metrics import episodes_of, tied_groups
from agentrl_jax.training.parts import choose_parts
from agentrl_jax.training.policy import choose_policy
from agentrl_jax.training.run import assemble
from benchmarks.workloads import WORKLOADS, Step, Workload, report, reward


class Prompts(Environment[None]):
  def __init__(self, workload: Workload) -> None:
    self._prompts = workload.prompts

  def tasks(self, split: str) -> list[Task]:
    return [Task(prompt) for prompt in self._prompts]

  def reset(self, task: Task) -> tuple[None, str]:
    return None, task.id

  def step(self, state: None, action: str, rng: random.Random) -> tuple[None, Feedback]:
    return None, Feedback(reward=reward(action), done=True)


def main(workload: Workload, steps: int) -> None:
  config = default_config()
  config.model.source = workload.model
  config.env.name = Prompts(workload)
  config.rollout.tasks = len(workload.prompts)
  config.rollout.group_size = workload.group_size
  config.rollout.max_turns = 1
  config.rollout.max_tokens = 128 + workload.new_tokens
  config.rollout.max_turn_tokens = workload.new_tokens
  config.learner.micro_batch_tokens = 1216  # The whole batch, once its prompts are shared.
  config.optimizer.learning_rate = workload.learning_rate
  config = resolve(config)
  policy = choose_policy(config, None, ())
  policy.chat.end_tokens = frozenset()  # Every episode runs to its full length.
  loop = assemble(config, choose_parts(config), policy, lambda: None)
  state = init_state(policy.decoder, loop.learner.optimizer, policy.initial_params())

  timed = []
  for step in range(1, steps + 1):
    started = time.perf_counter()
    state, groups, statistics = loop.step(step, state, None)
    jax.block_until_ready(state)
    seconds, episodes = time.perf_counter() - started, episodes_of(groups)
    timed.append(
      Step(
        seconds,
        prompt_tokens=sum(len(e.turns[0].action.path()[0].tokens) for e in episodes),
        sampled_tokens=sum(episode.policy_tokens for episode in episodes),
        tied_groups=tied_groups(groups),
        sampling_seconds=statistics["time/rollout"],
      )
    )
  report(timed, f"JAX {jax.__version__}")


if __name__ == "__main__":
  main(WORKLOADS[sys.argv[1]], int(sys.argv[2]))
