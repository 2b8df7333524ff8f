"""This module plays held-out tasks with a saved policy, for `agentrl eval` and `agentrl play`."""

from collections.abc import Mapping
from typing import Any

from agentrl_jax.core.records import Group, Task
from agentrl_jax.core.seeding import Address
from agentrl_jax.envs import Environment
from agentrl_jax.inference.engine import Engine
from agentrl_jax.inference.engine_config import EngineConfig, stop_compiler
from agentrl_jax.inference.paged import PagedEngine
from agentrl_jax.parts.rollout import Rollout
from agentrl_jax.parts.tree import Parts
from agentrl_jax.rollout.runner import EpisodeSpec
from agentrl_jax.rollout.worker import RolloutWorker
from agentrl_jax.runs.progress import progress_bar
from agentrl_jax.runs.saved import SavedPolicy


def worker_and_engine(
  rollout: Rollout, env: Environment[Any], policy: SavedPolicy, tasks: int, samples: int
) -> tuple[RolloutWorker, Engine]:
  """This returns a worker, and an engine that is sized for `samples` episodes of each task."""
  slots = min(rollout.slots or rollout.tasks * rollout.group_size, tasks * samples)
  stops = stop_compiler(policy.decoder, policy.chat.pieces)
  config = EngineConfig(policy.decoder, stops, rollout.max_tokens, slots, rollout.cache_tokens)
  engine = PagedEngine(config)
  engine.load(policy.params, version=0)
  spec = EpisodeSpec(env, policy.chat, rollout.budgets)
  return RolloutWorker(spec, rollout.workers, rollout.wait_for_tools), engine


def play_out(
  parts: Parts,
  env: Environment[Any],
  policy: SavedPolicy,
  tasks: Mapping[int, Task],
  samples: int = 1,
) -> list[Group]:
  """This returns a group of episodes for each task.

  `tasks` are keyed by their index in the held-out split, which gives them the seeds that they have
  in a run's own evaluations.
  """
  worker, engine = worker_and_engine(parts.rollout, env, policy, len(tasks), samples)
  addressed: dict[Address, Task] = {(parts.seed, "eval", i): task for i, task in tasks.items()}
  sampling = parts.eval.sampling
  total, show = len(tasks) * samples, parts.log.progress
  with progress_bar("evaluation", 0, total, show=show, unit="episode") as bar:
    return worker.roll_out(
      engine, addressed, samples, sampling, on_progress=lambda done: bar.update(done - bar.n)
    )
