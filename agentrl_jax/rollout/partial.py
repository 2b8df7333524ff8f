"""This module carries unfinished episodes from one step to the next, which is a partial rollout.

It follows Kimi k1.5, APRIL and AReaL. The environments stay open between steps. A checkpoint holds
only what the policy sampled, so a resumed run replays those actions to rebuild the environments.
"""

import base64
import contextlib
import dataclasses
import json
import logging
import math
import statistics
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from agentrl_jax.core.records import Group, Message, Origin, Segment, Source
from agentrl_jax.core.seeding import seed_at
from agentrl_jax.core.step import Step, to_json
from agentrl_jax.inference.engine import Sample
from agentrl_jax.rollout.context import RolloutContext
from agentrl_jax.rollout.episode import Budgets
from agentrl_jax.rollout.planning import RolloutPlan
from agentrl_jax.rollout.runner import EpisodeRunner, EpisodeSpec

_log = logging.getLogger(__name__)


@dataclasses.dataclass(eq=False, repr=False)
class RecordingRunner(EpisodeRunner):
  """This runner records its samples, and can rebuild its episode from such a record."""

  samples: list[Sample] = dataclasses.field(default_factory=list)
  to_replay: dict[str, Any] | None = None  # It stays set if the replay went another way.

  def step(self, sample: Sample) -> None:
    self.samples.append(sample)
    super().step(sample)

  def begin(self, root: Callable[[tuple[Message, ...]], Segment]) -> None:
    super().begin(root)
    if not (record := self.to_replay):
      return
    for context, sample in record["samples"]:
      if context != self._position():
        return
      self.step(_sample_from_json(sample, self.builder.context))
    if record["position"] == self._position():
      self.begun = record["begun"] and _sample_from_json(record["begun"], self.builder.context)
      self.to_replay = None

  def record(self) -> dict[str, Any] | None:
    """This returns the JSON from which `begin` replays the episode, or None if it has not begun."""
    if not self.episode and not hasattr(self, "builder"):
      return None
    samples = [(_digest(each.action.parent), _sample_to_json(each)) for each in self.samples]
    begun = self.begun and _sample_to_json(self.begun)
    return {"samples": samples, "begun": begun, "position": self._position()}

  def _position(self) -> int | str:
    """This is why the episode ended, or else a hash of the last thing that the policy saw."""
    return self.episode.stop if self.episode else _digest(self.builder.context)


@dataclasses.dataclass(eq=False)
class _GroupInFlight:
  """This group has been drawn, and no batch has taken it yet."""

  place: Sequence[int]  # This is where the curriculum has its task.
  batches_left: int  # It may be left out of this many more batches.
  runners: list[RecordingRunner]

  @property
  def is_whole(self) -> bool:
    """This is true once all of its episodes have ended."""
    return all(runner.episode for runner in self.runners)


class PartialBatch(NamedTuple):
  """This is one host's share of a batch."""

  groups: list[Group]
  places: list[Sequence[int]]  # This is where the curriculum has each group's task.
  records: list[str]  # These describe the groups that are left in flight,
  tokens: int  # which have sampled this many tokens.


@dataclasses.dataclass(eq=False)
class PartialRollouts:
  """This samples one host's share of each batch, with more groups in flight than a batch takes.

  A batch takes the groups that may wait no longer, and then the oldest whole ones. Every
  group is therefore trained on once, however long it is. The owner must call `close`.
  """

  plan: RolloutPlan
  spec: EpisodeSpec
  own: Callable[[int], range]  # It gives the indices of this host's share of so many items.

  def __post_init__(self) -> None:
    self._groups: list[_GroupInFlight] = []  # The oldest is first.
    self._saved: list[str] | None = None  # These are the records of `_groups`, between batches.

  def close(self) -> None:
    """This closes the environments of the unfinished episodes."""
    groups, self._groups, self._saved = self._groups, [], None
    _close(runner for group in groups for runner in group.runners)

  def sample(
    self, context: RolloutContext, saved: Sequence[str], step: Step, *attempt: int
  ) -> PartialBatch:
    """This returns this host's share of a batch, and what it has left.

    `saved` holds all hosts' records from the batch before, and is empty before the first.
    """
    self._resume(context, saved)
    plan, count = self.plan, len(self.own(self.plan.tasks))
    if not saved:
      # These count as left over from earlier batches, so that no more are due at once than fit.
      batches = math.ceil(plan.partial_tasks / plan.tasks)
      more = dataclasses.replace(plan, tasks=plan.partial_tasks)
      extra = self._draw(more, step, plan.partial_steps, 0)
      for index, group in enumerate(extra):
        group.batches_left -= 1 + index % batches
      self._groups = sorted(extra, key=lambda group: group.batches_left)
    self._groups += self._draw(plan, step, plan.partial_steps, *attempt)

    groups = self._groups
    due = [group for group in groups[:count] if group.batches_left <= 0]

    def enough() -> bool:
      return all(g.is_whole for g in due) and sum(g.is_whole for g in groups) >= count

    context.run([r for group in groups for r in group.runners if not r.episode], enough=enough)
    taken = [group for group in groups if group.is_whole][:count]
    records = self._carry([group for group in groups if group not in taken])
    left = (s for group in self._groups for r in group.runners for s in (*r.samples, r.begun) if s)
    batch = [Group(g.runners[0].task, tuple(r.so_far() for r in g.runners)) for g in taken]
    tokens = sum(len(sample.action.tokens) for sample in left)
    return PartialBatch(batch, [group.place for group in taken], records, tokens)

  def _resume(self, context: RolloutContext, saved: Sequence[str]) -> None:
    """This rebuilds the groups in flight from their records, unless they are still open."""
    if (own := [saved[index] for index in self.own(len(saved))]) != self._saved:
      self._restore(context, own)
    self._saved = None

  def _carry(self, groups: list[_GroupInFlight]) -> list[str]:
    """This keeps groups in flight for the next batch, and returns their records."""
    for group in groups:
      group.batches_left -= 1
    self._groups, self._saved = groups, list(map(_group_to_json, groups))
    return self._saved

  def _runner(self, *arguments: Any, **options: Any) -> RecordingRunner:
    return RecordingRunner(*arguments, **options)

  def _draw(
    self, plan: RolloutPlan, step: Step, batches: int, *attempt: int
  ) -> list[_GroupInFlight]:
    requests, groups = plan.requests(step, *attempt), []
    places = plan.curriculum.places(step, plan.tasks, *attempt)
    for index in self.own(plan.tasks):
      task, address = requests[index].task, requests[index].address
      runners = [
        self._runner(self._within(each.budgets), task, (*address, i), each.source, each.hint)
        for i, each in enumerate(requests[index].episodes)
      ]
      groups.append(_GroupInFlight(places[index], batches, runners))
    return groups

  def _restore(self, context: RolloutContext, saved: Sequence[str]) -> None:
    """This rebuilds the groups. An episode whose replay goes another way starts again."""
    self.close()
    for place, batches_left, episodes in map(json.loads, saved):
      task = self.plan.curriculum.task_at(place)
      runners = [
        self._runner(
          self._within(Budgets(**budgets)), task, tuple(address), Source(source), hint, to_replay=x
        )
        for budgets, address, source, hint, x in episodes
      ]
      self._groups.append(_GroupInFlight(place, batches_left, runners))
    replayed = [runner for group in self._groups for runner in group.runners if runner.to_replay]
    context.run(replayed, turns=0)
    _close(diverged := [runner for runner in replayed if runner.to_replay])
    for group in self._groups:
      group.runners = [
        dataclasses.replace(runner, samples=[], to_replay=None) if runner.to_replay else runner
        for runner in group.runners
      ]
    if diverged:
      _log.warning(
        f"Resuming replayed {len(replayed)} episodes of partial rollouts, and the environment "
        f"answered {len(diverged)} of them differently, such as one of task {diverged[0].task.id}. "
        "Those start again, so this run will differ from an unbroken one."
      )

  def _within(self, budgets: Budgets) -> EpisodeSpec:
    return dataclasses.replace(self.spec, budgets=budgets)


def mean_staleness(groups: Sequence[Group], step: Step) -> float:
  """This returns the steps by which the sampler's weights were behind, as a mean over tokens."""
  actions = [turn.action for group in groups for each in group.episodes for turn in each.turns]
  versions = [v for each in actions for v in each.versions or [each.version] * len(each.tokens)]
  return step.number - 1 - statistics.fmean(versions) if versions else 0.0


def _close(runners: Iterable[EpisodeRunner]) -> None:
  with contextlib.ExitStack() as stack:
    for runner in runners:
      stack.push(runner)


def _digest(context: Segment | None) -> int:
  if not context:
    return 0
  return seed_at(*context.tokens, *(media.tile.image.sha256 for media in context.media))


def _group_to_json(group: _GroupInFlight) -> str:
  """A record is text, which each step's copy of the memory need not parse."""
  episodes = [
    (dataclasses.asdict(r.spec.budgets), r.address, r.source, r.hint, r.record())
    for r in group.runners
  ]
  return to_json((group.place, group.batches_left, episodes))


def _sample_to_json(sample: Sample) -> list[Any]:
  action, inserted = sample.action, (sample.inserted.start, sample.inserted.stop)
  each_token = action.tokens, action.logprobs, action.entropies, action.versions
  routing = [base64.b64encode(action.routing).decode()] if action.routing else []
  return [each_token, action.version, sample.stopped, inserted, *routing]


def _sample_from_json(saved: list[Any], context: Segment) -> Sample:
  each_token, version, stopped, inserted, *routing = saved
  tokens, logprobs, entropies, versions = map(tuple, each_token)
  scores, chosen = (logprobs, entropies), base64.b64decode("".join(routing))
  action = Segment(tokens, Origin.POLICY, context, *scores, version, versions, chosen)
  return Sample(action, stopped, range(*inserted))
