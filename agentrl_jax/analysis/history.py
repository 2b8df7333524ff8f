"""This module summarises a run's first and latest steps, for the rules that diagnose it."""

import dataclasses
import math
import re
import statistics
from collections.abc import Mapping, Sequence
from typing import Any

Row = Mapping[str, Any]

WINDOW = 8  # A warning describes this many steps in a row, or the whole of a shorter run.
SOLVED = 0.9  # A policy with this success rate has solved its task.
_TIED = 0.98  # With this share of the groups tied, too few are left to learn from.
# These estimators give every episode of a tied group the advantage 0.
_GROUP_RELATIVE = (
  *("grpo", "dr_grpo", "rloo", "reinforce_pp_baseline"),
  *("lite_ppo", "bn_gspo", "dgrpo", "stratified"),
)


@dataclasses.dataclass(frozen=True)
class History:
  """This holds what the rules read: the settings, and a run's first and latest rows."""

  settings: Mapping[str, Any]
  first: Sequence[Row]
  latest: Sequence[Row]
  has_moved: bool  # An update has changed the weights. Until then, any gain is noise.
  most_prm_weight: float  # No step gave the PRM a higher weight.

  @property
  def window(self) -> Sequence[Row]:
    """These are the rows that a warning describes."""
    return self.latest[-WINDOW:]

  @property
  def when(self) -> str:
    """This names the window's steps."""
    return f"in {steps_of(self.window)}"

  def mean(self, *names: str) -> float:
    """This returns the sum of some metrics, averaged over the window."""
    return sum(mean_of(self.window, name) for name in names)

  def at_first(self, *names: str) -> float:
    """This returns the sum of some metrics in the first step."""
    return sum(mean_of(self.first[:1], name) for name in names)

  def mostly(self, *names: str) -> bool:
    """This says whether these shares add up to over half, in the window and in its last half."""
    late = self.window[len(self.window) // 2 :]
    return min(self.mean(*names), sum(mean_of(late, name) for name in names)) > 0.5

  @property
  def gain(self) -> float:
    """This is the rise in success since the first step."""
    return self.mean("success") - self.at_first("success")

  @property
  def has_learned(self) -> bool:
    """This says whether the policy has got rid of half its failures, or has passed its levels."""
    if self.first[0].get("curriculum/level") and self.mean("success") >= SOLVED:
      return True
    return self.has_moved and self.gain >= max(0.05, (1 - self.at_first("success")) / 2)

  @property
  def is_contest(self) -> bool:
    """This says whether roles compete. Success then depends on the opponent, who may learn too."""
    return any(map(roles_differ, (*self.first, *self.latest)))

  @property
  def is_doing_well(self) -> bool:
    """This says whether the policy has learned, or succeeds all the same."""
    return self.has_learned or self.mean("success") >= SOLVED

  @property
  def is_cut_off(self) -> bool:
    """This says whether most episodes ran out of tokens."""
    return self.mostly("stop/max_turn_tokens", "stop/max_tokens")

  @property
  def has_teacher(self) -> bool:
    """This says whether the policy learns from anything besides its episodes' rewards."""
    on = self.settings.get
    has_prm = on("prm.name", "none") != "none" and on("prm.weight")
    has_prm = has_prm or on("critic.name", "none") != "none" or on("loss.objective") == "b_coder"
    return bool(has_prm or on("distill.weight") or on("imitation.name", "none") != "none")

  @property
  def warm_up(self) -> tuple[int, str]:
    """These are the first steps in which the policy waits for another model, and their key."""
    on, keys = self.settings.get, ["loss.value_warmup", "prm.warmup"]
    keys += ["critic.warmup"] * (on("critic.name") in ("archer", "digi_q"))
    keys += ["loss.b_coder.warmup"] * (on("loss.objective") == "b_coder")
    return max((on(key) or 0, key) for key in keys)

  @property
  def has_no_gradient(self) -> bool:
    """This says whether every norm is below Adam's epsilon. A step with no update logs none."""
    rows = (
      of_players(x, "grad_norm") or [0 if "trained/tokens" in x else None] for x in self.window
    )
    is_flat = all(norm is not None and norm < 1e-8 for norms in rows for norm in norms)
    return is_flat and not self.mean("imitation/updates") > 0

  @property
  def trains_no_token(self) -> bool:
    """This says whether neither the episodes nor any other loss gave an update."""
    return self.mean("trained/tokens") == 0 and self.has_no_gradient

  @property
  def is_tied(self) -> bool:
    """This says whether rewards are tied in a way that leaves this method nothing to learn."""
    tied = self.mean("tied_groups")
    if tied >= _TIED and self.has_no_gradient:
      return True
    if self.has_teacher or tied < _TIED:
      return False
    if self.settings.get("advantage.name") in _GROUP_RELATIVE:
      return tied >= _TIED
    # A critic or a batch baseline compares different tasks, so only one constant reward stops it.
    rewards = {row.get("reward") for row in self.window}
    is_constant = rewards == {0} or (len(rewards) == 1 < len(self.window) and None not in rewards)
    return is_constant and self.mean("success") in (0, 1)

  @property
  def blame_updates(self) -> str:
    """This is the advice for a policy that RL has made worse."""
    rate = self.named("optimizer.learning_rate")
    return f"It was better at first, so large updates may have broken the policy. Lower {rate}."

  def named(self, key: str) -> str:
    """This returns a config key with its value, for a message."""
    return f"{key} (now {self.settings[key]})" if key in self.settings else key


def of_players(row: Row, metric: str) -> list[Any]:
  """This returns a metric of the update for each trained player that made one."""
  return [x for name, x in row.items() if re.fullmatch(f"(player/[^/]+/)?{metric}", name)]


def roles_differ(row: Row) -> bool:
  """This says whether some role had another success rate than the rest, as none has in a team."""
  return len({x for name, x in row.items() if re.fullmatch("role/[^/]+/success", name)}) > 1


def has_risen(before: Sequence[Row], now: Sequence[Row], name: str) -> bool:
  """This says whether a metric's mean rose by a tenth, and by three standard errors."""
  old, new = _values(before, name), _values(now, name)
  if min(len(old), len(new)) < 2:
    return False
  low, high = statistics.fmean(old), statistics.fmean(new)
  error = math.sqrt(statistics.variance(old) / len(old) + statistics.variance(new) / len(new))
  return high - low > max(3 * error, 0.1 * abs(low), 0.02)


def _values(rows: Sequence[Row], name: str) -> list[float]:
  return [row[name] for row in rows if row.get(name) is not None]


def mean_of(rows: Sequence[Row], name: str, missing: float = math.nan) -> float:
  """This returns a metric's mean over the rows that have it, or else `missing`."""
  values = _values(rows, name)
  return statistics.fmean(values) if values else missing


def steps_of(rows: Sequence[Row]) -> str:
  """This names the steps of some rows."""
  first, last = rows[0]["step"], rows[-1]["step"]
  return f"step {first}" if first == last else f"steps {first} to {last}"
