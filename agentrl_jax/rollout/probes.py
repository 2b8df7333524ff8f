"""This module continues some wrong episodes after a hint in place of their answer (REX-RAG)."""

import dataclasses
import functools
import math
import re
from collections.abc import Sequence

from agentrl_jax.core.records import POLICY, Episode, Group, Source, StopReason
from agentrl_jax.core.seeding import rng_at
from agentrl_jax.core.step import Step
from agentrl_jax.inference.engine import Sample
from agentrl_jax.rollout.context import RolloutContext
from agentrl_jax.rollout.requests import GroupRequest
from agentrl_jax.rollout.resampling import as_ended
from agentrl_jax.rollout.runner import EpisodeRunner
from agentrl_jax.text.spans import in_matches

_ANSWER = re.compile(rb"<answer>")


@dataclasses.dataclass(frozen=True)
class Probing:
  """This strategy adds a probe to the group for some of the episodes that ended wrongly.

  A probe has the episode's turns and its last action up to any `<answer>`, and then a hint, whose
  tokens have no sampler's log-probability. The policy goes on from there.
  """

  chance: float
  hints: Sequence[Sequence[int]]  # These are the tokens of each hint.

  def __call__(
    self, context: RolloutContext, requests: Sequence[GroupRequest]
  ) -> list[list[EpisodeRunner]]:
    groups = [[context.open(each, i) for i in range(len(each.episodes))] for each in requests]
    forks: dict[EpisodeRunner, EpisodeRunner] = {}  # Each is from before its episode's last turn.

    def keep_fork(runner: EpisodeRunner) -> None:
      if rng_at(*runner.address, "probe").random() < self.chance:
        if earlier := forks.get(runner):
          earlier.end_as(earlier.so_far())
        forks[runner] = context.fork(runner, (*runner.address, "probe"))

    context.run([runner for group in groups for runner in group], keep_fork)
    for group in groups:
      wrong = [x for x in group if x in forks and _is_wrong(x.so_far()) and not forks[x].episode]
      group += [forks[x] for x in wrong if self._begin(context, forks[x], x.so_far())]
    context.run([runner for group in groups for runner in group if not runner.episode])
    return groups

  def _begin(self, context: RolloutContext, probe: EpisodeRunner, wrong: Episode) -> bool:
    """This starts the probe's next action, and says whether the policy has room to go on."""
    action, chat = wrong.turns[-1].action, probe.spec.chat
    marks = in_matches(chat.pieces, action.tokens, _ANSWER)
    kept = Sample(action, False).first(marks.index(True) if any(marks) else 0).action
    hint = tuple(rng_at(*probe.address, "hint").choice(self.hints))
    hinted = dataclasses.replace(
      kept,
      tokens=kept.tokens + hint,
      logprobs=kept.logprobs + (math.nan,) * len(hint),
      entropies=kept.entropies + (0.0,) * len(hint),
    )
    probe.source, probe.begun = Source.PROBE, Sample(hinted, False)
    stop = probe.turn_stop(context.worker.stop_for(chat))
    return not as_ended(context, probe.begun, stop, probe.turn_budget)


def _is_wrong(episode: Episode) -> bool:
  """An episode whose last thought was closed for it is left out, as it has no room to go on."""
  is_whole = episode.stop is StopReason.DONE and not any(episode.turns[-1].masked)
  return is_whole and not episode.success


def likeliest(share: float, groups: Sequence[Group], step: Step) -> list[Group]:
  """This filter keeps the probes with the likeliest hints, `share` for each other episode."""
  episodes = [episode for group in groups for episode in group.scored]
  probes = [episode for episode in episodes if episode.source is Source.PROBE]
  rows = step.models[POLICY].logprobs(probes) if probes else ()
  ranked = sorted(zip(map(_mean_on_hint, probes, rows), range(len(probes)), strict=True))
  count = int(share * (len(episodes) - len(probes)) + 1e-9)
  kept = {id(probes[index]) for _, index in ranked[::-1][:count]}
  step.metrics["probe/kept"] = len(kept)
  stays = functools.partial(filter, lambda e: e.source is not Source.PROBE or id(e) in kept)
  return [dataclasses.replace(group, episodes=tuple(stays(group.episodes))) for group in groups]


def _mean_on_hint(probe: Episode, logprobs: Sequence[float]) -> float:
  sampled = [logprob for turn in probe.turns for logprob in turn.action.logprobs]
  own = [x for x, known in zip(logprobs, sampled, strict=False) if math.isnan(known)]
  return float(sum(own) / len(own))
