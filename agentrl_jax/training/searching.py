"""This module evaluates a test-time search on held-out tasks, at each of its budgets."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from statistics import fmean
from typing import Any, NamedTuple

from agentrl_jax.analysis import attempts, metrics
from agentrl_jax.core.copies import CRITIC
from agentrl_jax.core.errors import InputError
from agentrl_jax.core.records import POLICY, Episode, StopReason, Task
from agentrl_jax.core.seeding import Address
from agentrl_jax.inference.engine import Engine
from agentrl_jax.learner.optimizer import States
from agentrl_jax.models import lora
from agentrl_jax.models.decoder import Params
from agentrl_jax.parts.monitoring import Evaluation, Search
from agentrl_jax.prm import search
from agentrl_jax.prm.heads import Critic
from agentrl_jax.prm.protocol import Models
from agentrl_jax.prm.trainer import models_of
from agentrl_jax.rollout.context import RolloutContext
from agentrl_jax.rollout.worker import FORKS_PER_SEQUENCE, RolloutWorker
from agentrl_jax.runs.progress import progress_bar
from agentrl_jax.training.assembly import Assembly
from agentrl_jax.training.context import RunContext

_VOTES = ("majority", "weighted")


class _Found(NamedTuple):
  """This is what a search chose on one task, and what that cost."""

  chosen: Episode | None  # It is None if no episode gave an answer to vote on.
  tokens: int
  env_steps: int
  scored: int


@dataclasses.dataclass(frozen=True)
class Searcher:
  """A searcher runs one search on the held-out tasks, a few tasks at a time."""

  settings: Search
  evaluation: Evaluation
  seed: int
  worker: RolloutWorker
  engine: Engine
  guide: search.Guide
  check_signals: Callable[[], None] = lambda: None

  def evaluate(self, *, show: bool) -> list[dict[str, Any]]:
    """This returns a row for each budget, with means over the tasks."""
    spec, budgets = self.worker.spec, sorted(set(self.settings.budgets))
    tasks = spec.env.tasks("eval")[: self.evaluation.tasks]
    size = -(-FORKS_PER_SEQUENCE * self.engine.capacity // (budgets[-1] * spec.budgets.max_turns))
    found: list[tuple[_Found, ...]] = []  # By task, then budget.
    with progress_bar("search", 0, len(tasks), show=show, unit="task") as bar:
      for start in range(0, len(tasks), size):
        chunk = enumerate(tasks[start : start + size], start)
        some: dict[Address, Task] = {(self.seed, "eval", index): task for index, task in chunk}
        if self.settings.grows_trees:
          found += zip(*(self._by_steps(some, budget) for budget in budgets), strict=True)
        else:
          found += self._by_episodes(some, budgets)
        bar.update(len(some))
    if self.settings.method in _VOTES and not any(each[-1].chosen for each in found):
      raise InputError("No episode ended in an answer, so there is no vote. Use best_of_n.")
    return [_row(*pair) for pair in zip(budgets, zip(*found, strict=True), strict=True)]

  def _on_progress(self, finished: int) -> None:
    self.check_signals()

  def _by_steps(self, tasks: Mapping[Address, Task], budget: int) -> list[_Found]:
    settings, sampling = self.settings, self.evaluation.sampling
    with RolloutContext(self.worker, self.engine, sampling, self._on_progress) as context:
      forest = search.Forest(context, self.guide, tasks)
      if settings.method == "beam":
        search.beam_search(forest, budget, settings.width)
      elif settings.method == "a_star":
        search.a_star(forest, budget, settings.width, settings.guide_weight)
      else:
        search.tree_search(forest, budget, settings.width, settings.exploration)
      return [_Found(tree.best(), tree.tokens, tree.steps, tree.scored) for tree in forest.trees]

  def _by_episodes(
    self, tasks: Mapping[Address, Task], budgets: Sequence[int]
  ) -> Iterator[tuple[_Found, ...]]:
    """A smaller budget takes the first of the same episodes."""
    method, most, sampling = self.settings.method, budgets[-1], self.evaluation.sampling
    groups = self.worker.roll_out(self.engine, tasks, most, sampling, self._on_progress)
    episodes, guided = metrics.episodes_of(groups), method != "majority"
    prm_scores = search.prm_scores(self.guide, episodes) if guided else [1.0] * len(episodes)
    same = self.worker.spec.env.same_answer

    def found(start: int, count: int) -> _Found:
      tries, scores = episodes[start : start + count], prm_scores[start : start + count]
      best = tries[scores.index(max(scores))]
      chosen = attempts.majority_vote(tries, scores, same) if method in _VOTES else best
      if all(episode.failed for episode in tries):
        chosen = best
      tokens, steps = sum(e.policy_tokens for e in tries), sum(len(e.turns) for e in tries)
      return _Found(chosen, tokens, steps, count * guided)

    for start in range(0, len(episodes), most):
      yield tuple(found(start, budget) for budget in budgets)


def after_training(
  built: Assembly,
  evaluation: Evaluation,
  seed: int,
  states: States,
  reference: Params | None,
  context: RunContext,
) -> list[dict[str, Any]]:
  """This runs the search that ends a run, guided by the run's PRM or its value head."""
  assert evaluation.search
  prm, rollouts = built.loop.prm_trainer.prm, built.rollouts
  engine = rollouts.load((models := models_of(states, reference)).policy, 0)
  if not prm or evaluation.search.guide == "value":
    prm, critic = Critic(built.scorer), CRITIC if built.loop.has_separate_critic else POLICY
    models = Models(lora.join(states[critic].params, states[POLICY].frozen), {}, {})
  guide = functools.partial(prm.prm_scores, models)
  inputs = seed, rollouts.worker, engine, guide, context.check_signals
  return Searcher(evaluation.search, evaluation, *inputs).evaluate(show=context.log.progress)


def as_text(rows: Mapping[str, Sequence[Mapping[str, Any]]]) -> str:
  """This returns a table of the rows, which are given by the name of their search."""
  lines = ["   search  budget  success (95% interval)  for a task: tokens  env steps   scored"]
  for method, row in ((method, row) for method, own in rows.items() for row in own):
    success = "{:.1%} ({:.1%} to {:.1%})".format(row["success"], *row["success_interval"])
    costs = "{tokens:18.1f}  {env_steps:9.1f}  {scored:7.1f}".format(**row)
    lines.append(f"{method:>9}  {row['budget']:6}  {success:>22}  {costs}")
  return "\n".join(lines)


def _row(budget: int, found: Sequence[_Found]) -> dict[str, Any]:
  """A task that met an outage is left out."""
  if reason := metrics.why_most_failed([each.chosen for each in found if each.chosen]):
    raise InputError(f"In the search, {reason}")
  judged = [x for x in found if not x.chosen or x.chosen.stop is not StopReason.UNAVAILABLE]
  wins = [float(bool(each.chosen and each.chosen.success)) for each in judged]
  return {
    "budget": budget,
    "tasks": len(judged),
    "success": fmean(wins),
    "success_interval": attempts.success_interval(wins, len(wins)),
    **{cost: fmean(getattr(each, cost) for each in judged) for cost in _Found._fields[1:]},
  }
