"""Plays held-out tasks with a run's checkpoint."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from agentrl_jax.envs import Environment
from agentrl_jax.models.distribution import Sampling
from agentrl_jax.records import Episode, Task
from agentrl_jax.rollout.driver import Driver
from agentrl_jax.rollout.play import Rules
from agentrl_jax.rollout.sampler import Sampler
from agentrl_jax.seeding import Address
from agentrl_jax.training import assembly, saved


def watch(
  config: ConfigDict, env: Environment[Any], tasks: Sequence[Task], workdir: Path, step: int | None
) -> list[Episode]:
  """`config` gives the budgets and `eval`'s sampling. The model is the run's own."""
  _, decoder, params, chat = saved.load_policy(workdir, saved.step_of(workdir, step))
  automaton = assembly.automaton_for(decoder, chat, env.stop_strings)
  sampler = Sampler(decoder, automaton, config.rollout.max_tokens, min(len(tasks), 16))
  driver = Driver(Rules(env, chat, assembly.budgets_for(config.rollout)), sampler)
  addressed: dict[Address, Task] = {(config.seed, "play", task.id): task for task in tasks}
  sampling = Sampling(config.eval.temperature, config.eval.top_k, config.eval.top_p)
  groups = driver.roll_out(sampler.weights(params), addressed, 1, sampling)
  return [group.episodes[0] for group in groups]
