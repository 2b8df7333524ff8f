"""This module computes the metrics of each role and player, and those that environments report."""

import math
import numbers
import statistics
from collections.abc import Mapping, Sequence

from agentrl_jax.analysis import metrics
from agentrl_jax.core.records import Episode, Group
from agentrl_jax.core.roles import is_trained, role_of

_OF_A_SIDE = "success", "reward", "turns", "invalid_turns", "policy_tokens", "entropy"


def of_matches(groups: Sequence[Group]) -> dict[str, float]:
  """This returns the metrics below. Most environments without roles give none of them."""
  return role_metrics(groups) | info_metrics(groups)


def role_metrics(groups: Sequence[Group]) -> dict[str, float]:
  """This returns role/NAME/METRIC, and player/NAME/METRIC if several players are trained.

  A role that a trained player took is measured on that player's sides alone. `losses` is the share
  of matches that only an untrained player won.
  """
  matches = [match for group in groups for match in group.scored if match.sides]
  sides = [side for match in matches for side in match.sides]
  roles, players = dict[str, list[Episode]](), dict[str, list[Episode]]()
  for side in sides:
    roles.setdefault(role_of(side.agent), []).append(side)
    if is_trained(side.player):
      players.setdefault(side.player, []).append(side)
  roles = {name: [x for x in own if is_trained(x.player)] or own for name, own in roles.items()}
  row = _of("role", roles) | (_of("player", players) if len(players) > 1 else {})
  if untrained := [side for side in sides if not is_trained(side.player)]:
    row["untrained/invalid_turns"] = metrics.episode_metrics(untrained)["invalid_turns"]
    lost = (not x.success and any(side.success for side in x.sides) for x in matches)
    row["losses"] = statistics.fmean(lost)
  return row


def is_self_play(groups: Sequence[Group]) -> bool:
  """This says whether all players are trained, and one's win was another's loss in most matches."""
  matches = [match.sides for group in groups for match in group.scored]
  if not all(is_trained(side.player) for sides in matches for side in sides):
    return False
  return 2 * sum(len({side.success for side in sides}) > 1 for sides in matches) > len(matches)


def _of(kind: str, sides: Mapping[str, Sequence[Episode]]) -> dict[str, float]:
  rows = {name: metrics.episode_metrics(own) for name, own in sorted(sides.items())}
  return {f"{kind}/{name}/{x}": row[x] for name, row in rows.items() for x in _OF_A_SIDE}


def info_metrics(groups: Sequence[Group]) -> dict[str, float]:
  """This returns info/NAME, each number of `Feedback.info` as a mean over the turns with it."""
  found: dict[str, list[float]] = {}
  for episode in (side for group in groups for x in group.scored for side in x.sides or (x,)):
    for name, value in (item for turn in episode.turns for item in turn.feedback.info.items()):
      if isinstance(value, numbers.Real) and math.isfinite(value):
        found.setdefault(name, []).append(float(value))
  return {f"info/{name}": statistics.fmean(values) for name, values in sorted(found.items())}


def tokens(side: Episode) -> float:
  """This counts the tokens that were read or written, in the contexts of all of a match's roles."""
  return sum(len(x.turns[-1].action.all_tokens()) for x in (side, *side.sides) if x.turns)
