"""This module computes the logged metrics of a batch of episodes."""

import collections
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from agentrl_jax.analysis import blocks
from agentrl_jax.analysis.step_scores import prm_metrics
from agentrl_jax.core.records import CallStatus, Episode, Group, Source, StopReason, Task
from agentrl_jax.core.step import Step

GREEDY = "greedy_success"  # An evaluation has this metric before RL and at the run's end.


class MetricName(NamedTuple):
  """These are the pieces of a name like set/hard/member/maths/success. Most names have only one."""

  eval_set: str
  member: str
  metric: str


def split_name(name: str) -> MetricName:
  """This splits off the evaluation set and the mixture's member that a metric is of."""
  found = re.fullmatch(r"(?:set/([^/]+)/)?(?:member/([^/]+)/)?(.*)", name, re.DOTALL)
  assert found
  return MetricName(*found.groups(""))


def subsets(row: Mapping[str, Any]) -> list[str]:
  """This lists the members and the sets that a row has metrics of, as in "member/maths"."""
  ends = (name for name in row if split_name(name).metric == "success" != name)
  return [name.removesuffix("/success") for name in ends]


def episodes_of(groups: Sequence[Group]) -> list[Episode]:
  """This returns the episodes of all the groups as one list, including failed ones."""
  return [episode for group in groups for episode in group.episodes]


def episode_metrics(episodes: Sequence[Episode]) -> dict[str, float]:
  """This returns means over the episodes that did not fail, and `stop/` fractions over all.

  `success` also counts failed episodes, except for tool outages, so that a policy cannot gain by
  crashing its environment.
  """
  counted = [episode for episode in episodes if episode.stop is not StopReason.UNAVAILABLE]
  scored = [episode for episode in episodes if not episode.failed]
  turns = [turn for episode in scored for turn in episode.turns]
  parts = [episode.reward_parts for episode in scored]
  stops = collections.Counter(episode.stop for episode in episodes)
  calls = collections.Counter(call.status for turn in turns for call in turn.feedback.calls)
  count = max(len(scored), 1)
  return {
    "episodes": len(counted),
    "failed_episodes": len(episodes) - len(scored),
    "success": _mean(episode.success for episode in counted),
    "reward": _mean(sum(part.values()) for part in parts),
    **{
      f"reward/{name}": _mean(part.get(name, 0) for part in parts)
      for name in sorted({name for part in parts for name in part})
    },
    **blocks.block_metrics(scored),
    "entropy": _mean(entropy for turn in turns for entropy in turn.action.entropies),
    "turns": len(turns) / count,
    "invalid_turns": _mean(not turn.feedback.valid for turn in turns),
    "policy_tokens": _mean(episode.policy_tokens for episode in scored),
    "policy_tokens/won": _mean(e.policy_tokens for e in scored if e.success),
    "policy_tokens/lost": _mean(e.policy_tokens for e in scored if not e.success),
    "tool_calls": calls.total() / count,
    **{f"tool_calls/{status}": calls[status] / count for status in CallStatus},
    **{f"stop/{reason}": stops[reason] / max(len(episodes), 1) for reason in StopReason},
  }


def of_groups(groups: Sequence[Group]) -> dict[str, float]:
  """This returns an evaluation's metrics: those of its episodes and of any PRM scores."""
  return episode_metrics(episodes_of(groups)) | prm_metrics(groups)


def names() -> list[str]:
  """This returns the name of every built-in metric that an evaluation can report."""
  episode = Episode(Task(""), (), (), StopReason.DONE, prm_score=0)
  return [*of_groups([Group(episode.task, (episode,))]), GREEDY, *blocks.NAMES]


def of_step(
  scored: Sequence[Group], trained: Sequence[Group], mask: np.ndarray | None, step: Step
) -> dict[str, float]:
  """This returns one training step's row of metrics.

  `scored` holds the groups before any filter, and `trained` those after. Success, reward and the
  like cover the policy's own episodes in `scored`. `mask` [episodes, tokens] marks the tokens that
  were trained on.
  """
  episodes = episodes_of(scored)
  row = episode_metrics([e for e in episodes if e.source is Source.OWN]) | prm_metrics(trained)
  for source in sorted({episode.source for episode in episodes} - {Source.OWN}):
    own = [episode for episode in episodes if episode.source is source]
    row |= {f"{source}/episodes": len(own), f"{source}/success": _mean(e.success for e in own)}
    row[f"{source}/reward"] = _mean(episode.reward for episode in own if not episode.failed)
  row |= {"tied_groups": tied_groups(scored), **spent(scored), **step.metrics}
  if mask is not None:
    row |= {"trained/episodes": int(mask.any(-1).sum()), "trained/tokens": int(mask.sum())}
  fresh = (turn.action for e in episodes if e.source is not Source.REPLAY for turn in e.turns)
  row["staleness"] = max((step.number - 1 - x.version for x in fresh if x.entropies), default=0)
  row["tokens_per_second"] = row["spent/tokens"] / (row["time/rollout"] + row["time/update"])
  return row


def spent(groups: Sequence[Group]) -> dict[str, float]:
  """This returns the total episodes, forks, tokens and tool calls that the groups cost.

  Failed episodes count, and turns that forks share count once. The rollouts that made PRM labels
  have separate totals.
  """
  episodes = [e for e in episodes_of(groups) if e.source not in (Source.REPLAY, Source.OFFLINE)]
  turns = [turn for episode in episodes for turn in episode.turns[episode.inherited :]]
  labelling = collections.Counter[str]()
  for group in groups:
    labelling.update(group.labelling)
  return {
    "spent/episodes": len(episodes),
    "spent/forks": sum(episode.inherited > 0 for episode in episodes),
    "spent/tokens": sum(len(turn.action.tokens) for turn in turns),
    "spent/tool_calls": sum(len(turn.feedback.calls) for turn in turns),
    **{f"spent/labelling_{cost}": total for cost, total in labelling.items()},
  }


def tied_groups(groups: Sequence[Group]) -> float:
  """This returns the fraction of groups whose rewards are all equal, so GRPO gets no signal.

  Only groups with more than one scored episode count.
  """
  rewards = ([episode.reward for episode in group.scored] for group in groups)
  return _mean(len(set(group)) == 1 for group in rewards if len(group) > 1)


def why_most_failed(episodes: Sequence[Episode]) -> str | None:
  """This returns a message with the commonest cause if over half the episodes failed, or None."""
  failed = [episode for episode in episodes if episode.failed]
  if 2 * len(failed) <= len(episodes):
    return None
  with_hint = ", with its hint or notes," * any(episode.hint for episode in failed)
  too_long = f"the prompt{with_hint} leaves no room to reply; raise rollout.max_tokens"
  [(reason, _)] = collections.Counter(e.error or too_long for e in failed).most_common(1)
  return f"{len(failed)} of {len(episodes)} episodes failed, most often because: {reason}"


def why_a_tool_is_broken(episodes: Sequence[Episode]) -> str | None:
  """This returns a message if most episodes called a tool that raised and never worked, or None."""
  calls = [call for episode in episodes for call in episode.calls]
  working = {call.name for call in calls if call.status is CallStatus.OK}
  for name, result in {call.name: call.result for call in calls if call.raised}.items():
    callers = sum(any(c.raised and c.name == name for c in episode.calls) for episode in episodes)
    if name not in working and 2 * callers > len(episodes):
      return (
        f"every call to {name} raised, as in {result!r}. If the policy is to blame, raise "
        "ValueError, and for an outage agentrl_jax.tools.ToolUnavailableError"
      )
  return None


def _mean(values: Iterable[float]) -> float:
  values = list(values)
  return sum(values) / len(values) if values else float("nan")
