"""Plays held-out tasks with a saved policy."""

from collections.abc import Mapping
from typing import Any

from ml_collections import ConfigDict

from agentrl_jax.envs import Environment
from agentrl_jax.records import Group, Task
from agentrl_jax.rollout.driver import Driver
from agentrl_jax.rollout.play import Rules
from agentrl_jax.rollout.sampler import Sampler, prompt_rows_for
from agentrl_jax.seeding import Address
from agentrl_jax.training import assembly
from agentrl_jax.training.output.progress import progress_bar
from agentrl_jax.training.trained.saved import SavedPolicy


def driver_for(
  config: ConfigDict, env: Environment[Any], policy: SavedPolicy, tasks: int, samples: int
) -> Driver:
  rollout = config.rollout
  slots = min(rollout.slots or rollout.tasks * rollout.group_size, tasks * samples)
  automaton = assembly.automaton_for(policy.decoder, policy.chat, env.stop_strings)
  sharing = prompt_rows_for(tasks, samples, slots), min(samples, slots)
  sampler = Sampler(policy.decoder, automaton, rollout.max_tokens, slots, *sharing)
  rules = Rules(env, policy.chat, assembly.budgets_for(rollout))
  return Driver(rules, sampler, rollout.workers, rollout.wait_for_tools)


def play_out(
  config: ConfigDict,
  env: Environment[Any],
  policy: SavedPolicy,
  tasks: Mapping[int, Task],
  samples: int = 1,
) -> list[Group]:
  """`tasks` are by their place in the split, which gives them the luck that a run's own have."""
  total, driver = len(tasks) * samples, driver_for(config, env, policy, len(tasks), samples)
  addressed: dict[Address, Task] = {(config.seed, "eval", i): task for i, task in tasks.items()}
  sampling = assembly.eval_sampling(config)
  weights, show = driver.sampler.weights(policy.params), config.log.progress
  with progress_bar("evaluation", 0, total, show=show, unit="episode") as bar:
    return driver.roll_out(
      weights, addressed, samples, sampling, attend=lambda done: bar.update(done - bar.n)
    )
