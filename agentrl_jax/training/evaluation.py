"""This module plays tasks with saved or remote models, for `agentrl eval` and `agentrl play`."""

import contextlib
import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from agentrl_jax.core.records import POLICY, Episode, Group, Task
from agentrl_jax.core.seeding import Address
from agentrl_jax.envs import Environment
from agentrl_jax.envs.multi_agent import roles_of
from agentrl_jax.inference.engine import Engine
from agentrl_jax.inference.engine_config import EngineConfig, stop_compiler
from agentrl_jax.inference.paged import PagedEngine
from agentrl_jax.inference.remote.engine import RemoteEngine
from agentrl_jax.inference.remote.format import RemoteFormat
from agentrl_jax.parts.rollout import Rollout
from agentrl_jax.parts.tree import Parts
from agentrl_jax.rollout.episode import prompt_segment
from agentrl_jax.rollout.lineup import Lineup
from agentrl_jax.rollout.match_runner import MatchRunner
from agentrl_jax.rollout.runner import EpisodeSpec
from agentrl_jax.rollout.worker import RolloutOptions, RolloutWorker
from agentrl_jax.runs.progress import progress_bar
from agentrl_jax.training.exact_metrics import exact_metrics
from agentrl_jax.training.roster import Model, Roster


def worker_and_engine(
  rollout: Rollout, env: Environment[Any], policy: Model, tasks: int, samples: int
) -> tuple[RolloutWorker, Engine]:
  """This returns a worker, and an engine that is sized for `samples` episodes of each task."""
  spec = EpisodeSpec(env, policy.chat, rollout.budgets)
  worker = RolloutWorker(spec, rollout.workers, rollout.wait_for_tools)
  return worker, _engine(rollout, policy, tasks * samples)


def play_out(
  parts: Parts,
  env: Environment[Any],
  roster: Roster,
  tasks: Mapping[int, Task],
  samples: int = 1,
  split: str = "eval",
) -> list[Group]:
  """This returns a group of episodes for each task. Any roles have the players of evaluation.

  `tasks` are keyed by their index in the split. Held-out ones then get the seeds and the seats that
  they have in a run's own evaluations.
  """
  rollout, lineup = parts.rollout, parts.roles.lineup(env, trains=False)
  models, total = roster.models(lineup.models), len(tasks) * samples
  spec = EpisodeSpec(env, models[POLICY].chat, rollout.budgets, lineup=_with_chats(lineup, models))
  if parts.memory:
    spec = dataclasses.replace(spec, recall=parts.memory.reader()(roster.memory))
  engines = {name: _engine(rollout, model, total) for name, model in models.items()}
  policy = engines.pop(POLICY)
  addressed: dict[Address, Task] = {(parts.seed, split, i): task for i, task in tasks.items()}
  inputs = policy, addressed, samples, parts.eval.sampling
  with progress_bar("evaluation", 0, total, show=parts.log.progress, unit="episode") as bar:
    worker = RolloutWorker(spec, rollout.workers, rollout.wait_for_tools)
    return worker.roll_out(*inputs, lambda done: bar.update(done - bar.n), engines)


def exact_scores(
  parts: Parts, env: Environment[Any], roster: Roster, snapshots: Sequence[str]
) -> dict[str, float]:
  """This returns what games compute from the players' probabilities, which no server gives."""
  policy: Any = roster.models([POLICY])[POLICY]
  if isinstance(policy, RemoteEngine) or not roles_of(env):
    return {}
  scorer = parts.learner.scorer(policy.decoder, parts.rollout)

  def logprobs(player: str, episodes: Sequence[Episode]) -> np.ndarray:
    model: Any = roster.models([player])[player]
    return scorer.logprobs(model.params, episodes)

  lineup = parts.roles.lineup(env, trains=False)
  spec = EpisodeSpec(env, policy.chat, parts.rollout.budgets, lineup=lineup)
  return exact_metrics(spec, logprobs, snapshots)


def match_spec(
  parts: Parts, env: Environment[Any], lineup: Lineup, models: Mapping[str, Model]
) -> EpisodeSpec:
  """This returns the spec of matches that have no one policy. Their sides keep only text."""
  return EpisodeSpec(env, RemoteFormat(), parts.rollout.budgets, lineup=_with_chats(lineup, models))


def finish(
  parts: Parts, runners: Sequence[MatchRunner], models: Mapping[str, Model], workers: int
) -> None:
  """This plays matches of one `match_spec` to their ends, with so many threads for their calls."""
  spec, rollout = runners[0].spec, parts.rollout
  engines = {name: _engine(rollout, model, len(runners)) for name, model in models.items()}
  with contextlib.ExitStack() as stack:
    for runner in runners:
      stack.enter_context(runner)
      if not engines:  # A runner plays all scripted turns by itself.
        runner.begin(functools.partial(prompt_segment, spec.chat))
    if engines:
      options = RolloutOptions(parts.eval.sampling, lambda done: None, others=engines)
      smallest = min(engines.values(), key=lambda engine: engine.capacity)
      worker = RolloutWorker(spec, workers, rollout.wait_for_tools or not workers)
      worker.advance(smallest, runners, options)


def _with_chats(lineup: Lineup, models: Mapping[str, Model]) -> Lineup:
  return dataclasses.replace(lineup, chats={name: model.chat for name, model in models.items()})


def _engine(rollout: Rollout, model: Model, episodes: int) -> Engine:
  if isinstance(model, RemoteEngine):
    model.free_cache()
    return model
  slots = min(rollout.slots or rollout.tasks * rollout.group_size, episodes)
  stops = stop_compiler(model.decoder, model.chat.pieces)
  config = EngineConfig(model.decoder, stops, rollout.max_tokens, slots, rollout.cache_tokens)
  engine = PagedEngine(config)
  engine.load(model.params, version=0)
  return engine
