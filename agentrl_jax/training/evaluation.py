"""This module plays tasks with a saved or remote policy, for `agentrl eval` and `agentrl play`."""

from collections.abc import Mapping
from typing import Any

from agentrl_jax.core.records import Group, Task
from agentrl_jax.core.seeding import Address
from agentrl_jax.envs import Environment
from agentrl_jax.inference.engine import Engine
from agentrl_jax.inference.engine_config import EngineConfig, stop_compiler
from agentrl_jax.inference.paged import PagedEngine
from agentrl_jax.inference.remote.engine import RemoteEngine
from agentrl_jax.parts.rollout import Rollout
from agentrl_jax.parts.tree import Parts
from agentrl_jax.rollout.runner import EpisodeSpec
from agentrl_jax.rollout.worker import RolloutWorker
from agentrl_jax.runs.progress import progress_bar
from agentrl_jax.runs.saved import SavedPolicy


def worker_and_engine(
  rollout: Rollout,
  env: Environment[Any],
  policy: SavedPolicy | RemoteEngine,
  tasks: int,
  samples: int,
) -> tuple[RolloutWorker, Engine]:
  """This returns a worker, and an engine that is sized for `samples` episodes of each task."""
  spec = EpisodeSpec(env, policy.chat, rollout.budgets)
  worker = RolloutWorker(spec, rollout.workers, rollout.wait_for_tools)
  if isinstance(policy, RemoteEngine):
    return worker, policy
  slots = min(rollout.slots or rollout.tasks * rollout.group_size, tasks * samples)
  stops = stop_compiler(policy.decoder, policy.chat.pieces)
  config = EngineConfig(policy.decoder, stops, rollout.max_tokens, slots, rollout.cache_tokens)
  engine = PagedEngine(config)
  engine.load(policy.params, version=0)
  return worker, engine


def play_out(
  parts: Parts,
  env: Environment[Any],
  policy: SavedPolicy | RemoteEngine,
  tasks: Mapping[int, Task],
  samples: int = 1,
  split: str = "eval",
) -> list[Group]:
  """This returns a group of episodes for each task.

  `tasks` are keyed by their index in the split. Held-out ones then get the seeds that they have in
  a run's own evaluations.
  """
  worker, engine = worker_and_engine(parts.rollout, env, policy, len(tasks), samples)
  addressed: dict[Address, Task] = {(parts.seed, split, i): task for i, task in tasks.items()}
  sampling = parts.eval.sampling
  total, show = len(tasks) * samples, parts.log.progress
  with progress_bar("evaluation", 0, total, show=show, unit="episode") as bar:
    return worker.roll_out(
      engine, addressed, samples, sampling, on_progress=lambda done: bar.update(done - bar.n)
    )
