"""Times our GRPO steps on images, through the same loop as a run."""

import itertools
import random
import sys
import time

import jax

from agentrl_jax import Step, default_config
from agentrl_jax.analysis.metrics import episodes_of
from agentrl_jax.config.validation import choose_parts, resolve
from agentrl_jax.envs import Environment, Feedback, Message, Prompt, Task
from agentrl_jax.learner.optimizer import States, init_state
from agentrl_jax.training.assembly import assemble
from agentrl_jax.training.demonstrators import Demonstrator
from agentrl_jax.training.policy import choose_policy
from benchmarks import visual, workloads


class Pictures(Environment[None]):
  def reset(self, task: Task) -> tuple[None, Prompt]:
    return None, [Message("user", visual.QUESTION, images=[visual.image(task.seed)])]

  def step(self, state: None, action: str, rng: random.Random) -> tuple[None, Feedback]:
    return None, Feedback(reward=workloads.reward(action), done=True)


def main(steps: int, remat: str) -> None:
  config = default_config()
  config.model.update(source=visual.MODEL, image_size=visual.SIDE)
  config.env.name, config.optimizer.learning_rate = Pictures, workloads.LEARNING_RATE
  config.rollout.update(tasks=visual.PROMPTS, group_size=visual.GROUP_SIZE, max_turns=1)
  config.rollout.update(max_turn_tokens=visual.REPLY_TOKENS, max_tokens=128)
  config.learner.micro_batch_tokens = 384  # One group.
  config.learner.remat = remat
  parts = choose_parts(resolve(config))
  env, policy = parts.build_environment(), choose_policy(parts.model, parts.mesh, 0, None, ())
  policy.chat.end_tokens = frozenset()  # Every turn runs to its full length.
  demonstrator = Demonstrator(env, parts.cold_start, parts.env, parts.rollout, parts.seed)
  loop, timed = assemble(parts, env, policy, demonstrator).loop, list[workloads.Step]()
  learner = loop.learner
  states: States = {
    "policy": init_state(learner.decoder, learner.optimizer, policy.initial_params())
  }
  for current in itertools.islice(map(Step, itertools.count(1)), steps):
    started = time.perf_counter()
    states, outcome = loop.step(current, states, None)
    seconds, episodes = time.perf_counter() - started, episodes_of(outcome.rewarded)
    timed.append(
      workloads.Step(
        seconds,
        current.metrics["time/rollout"],
        prompt_tokens=sum(len(each.turns[0].action.path()[0].tokens) for each in episodes),
        sampled_tokens=sum(each.policy_tokens for each in episodes),
        tied_groups=workloads.tied_groups([each.reward for each in episodes], visual.GROUP_SIZE),
      )
    )
  workloads.report(timed, f"JAX {jax.__version__}")


if __name__ == "__main__":
  main(int(sys.argv[1]), sys.argv[2])
