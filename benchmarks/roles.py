"""Times a GRPO step of SmolLM2-135M under LoRA with two roles, against one role on the same tokens.

Each arm runs in a process of its own, so that it has its own peak of memory.
"""

import argparse
import dataclasses
import json
import random
import subprocess
import sys
import time
from typing import Any

from agentrl_jax import Step, default_config
from agentrl_jax.envs import Environment, Feedback, MultiAgentEnvironment, Task, TurnLimits
from benchmarks import workloads

TASKS, GROUP_SIZE, TURNS, TURN_TOKENS, STEPS = 2, 4, 4, 16, 2
ROLES = "first", "second"
State = tuple[int, int]  # It has the task's seed and the number of turns so far.


def text_for(seed: int, turn: int) -> str:
  """Each role's first turn has a prompt of 32 words, and each later one an observation of 8."""
  words = random.Random(f"{seed} {turn}").choices(["red", "cat", "sun", "day", "one", "sea"], k=32)
  return " ".join(words[: 32 if turn < len(ROLES) else 8])


class FullTurns(Environment[State]):
  """A turn that is cut at the environment's own limit does not end its episode."""

  def turn_limits(self, state: State) -> TurnLimits:
    return TurnLimits(max_tokens=TURN_TOKENS)


class TwoRoles(FullTurns, MultiAgentEnvironment[State]):
  """The roles alternate, and each turn pays at random, so that no group is tied."""

  roles = ROLES

  def start(self, task: Task) -> State:
    return task.seed, 0

  def next_agent(self, state: State) -> str:
    return ROLES[state[1] % 2]

  def observation_for(self, state: State, agent: str) -> str:
    return text_for(*state)

  def step(self, state: State, action: str, rng: random.Random) -> tuple[State, Feedback]:
    return (state[0], state[1] + 1), Feedback(reward=rng.random(), done=state[1] + 1 == TURNS)


@dataclasses.dataclass(frozen=True)
class OneRole(FullTurns):
  """One role takes all of a match's turns, or with a `stride` of 2 those of one of its sides."""

  stride: int

  def reset(self, task: Task) -> tuple[State, str]:
    return (task.seed, 0), text_for(task.seed, 0)

  def step(self, state: State, action: str, rng: random.Random) -> tuple[State, Feedback]:
    state = state[0], state[1] + self.stride
    return state, Feedback(text_for(*state), rng.random(), done=state[1] == TURNS)


# The first arm is the baseline, since it has the same contexts and shares as many prompts.
ARMS: dict[str, dict[str, Any]] = {
  "one role, each side as an episode": {"env.name": OneRole(2), "rollout.tasks": 2 * TASKS},
  "one role, the same turns in one context": {"env.name": OneRole(1)},
  "two roles, one adapter": {"env.name": TwoRoles()},
  "two roles, two adapters": {"env.name": TwoRoles(), "roles.players": {"second": "own"}},
}


def measure(arm: str, model: str) -> dict[str, float]:
  """This returns the seconds of the quickest step, the peak of memory and the sampled tokens."""
  from agentrl_jax.config.validation import choose_parts, resolve
  from agentrl_jax.learner.optimizer import init_state
  from agentrl_jax.training.assembly import assemble
  from agentrl_jax.training.demonstrators import Demonstrator
  from agentrl_jax.training.policy import choose_policy
  from agentrl_jax.training.start import with_new_models

  config = default_config()
  config.model.source, config.lora.rank = model, 16
  config.rollout.update(tasks=TASKS, group_size=GROUP_SIZE, max_turns=TURNS, max_tokens=1024)
  config.rollout.update(max_turn_tokens=TURN_TOKENS)
  config.update_from_flattened_dict(ARMS[arm])
  parts = choose_parts(resolve(config))
  env, policy = parts.build_environment(), choose_policy(parts.model, parts.mesh, 0, None, ())
  policy.chat.end_tokens = frozenset()  # Every turn runs to its full length.
  demonstrator = Demonstrator(env, parts.cold_start, parts.env, parts.rollout, parts.seed)
  built = assemble(parts, env, policy, demonstrator)
  learner, seconds = built.loop.learner, []
  first = init_state(learner.decoder, learner.optimizer, policy.initial_params())
  states = with_new_models(built, {"policy": first})
  for number in range(1, STEPS + 2):  # The first step compiles.
    started = time.perf_counter()
    states, result = built.loop.step(Step(number), states, None)
    seconds.append(time.perf_counter() - started)
  tokens = sum(episode.policy_tokens for episode in result.batch.episodes)
  return {"seconds": min(seconds[1:]), "bytes": workloads.peak_bytes(), "tokens": tokens}


def main() -> None:
  parser = argparse.ArgumentParser(description=__doc__)
  parser.add_argument("--model", default=workloads.MODEL)
  parser.add_argument("--arm", choices=ARMS, help="Measure only this arm, and print it as JSON.")
  args = parser.parse_args()
  if args.arm:
    print(json.dumps(measure(args.arm, args.model)))
    return
  rows = []
  for arm in ARMS:
    command = [sys.executable, "-m", "benchmarks.roles", f"--model={args.model}", f"--arm={arm}"]
    rows.append(row := json.loads(subprocess.check_output(command).splitlines()[-1]))
    if row["tokens"] != TASKS * GROUP_SIZE * TURNS * TURN_TOKENS:
      raise SystemExit(f"{arm} sampled {row['tokens']} tokens, so the arms are not comparable.")
    print(
      f"{arm}: {row['seconds']:.2f} s ({row['seconds'] / rows[0]['seconds']:.2f}x), "
      f"{row['bytes'] / 2**30:.2f} GiB ({row['bytes'] / rows[0]['bytes']:.2f}x)",
      flush=True,
    )


if __name__ == "__main__":
  main()
