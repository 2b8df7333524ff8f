"""This module says why a run is not learning, from its settings and its rows of metrics alone.

docs/diagnosis.md states each rule. A metric that a row lacks reads as NaN, which triggers none.
"""

import collections
import math
from collections.abc import Iterable, Mapping
from typing import Any

from agentrl_jax.analysis.history import (
  SOLVED,
  WINDOW,
  History,
  Row,
  has_risen,
  mean_of,
  of_players,
  steps_of,
)

_TREND = 20  # A trend compares two stretches of at most this many steps.
# These keys can keep tokens out of the loss. Each is given with the value that turns it off.
_MASKS = {
  **{"filter.truncated": False, "filter.void": False, "filter.rounds": 0},
  **{"filter.own_results": False, "filter.custom": "", "loss.min_advantage": 0},
  **{"filter.successes": False, "filter.extremes": False, "filter.guided": False},
  **{"critic.name": "none", "branching.every_turn": False},
}


def warnings_of(settings: Mapping[str, Any], rows: Iterable[Row]) -> list[str]:
  """This returns a run's warnings, given its config by dotted key and its metrics.jsonl."""
  diagnosis = Diagnosis(settings)
  for row in rows:
    diagnosis.add(row)
  diagnosis.end()
  return diagnosis.warnings


class Diagnosis:
  """A diagnosis reads a run's rows in order, and keeps the first warning of each kind."""

  def __init__(self, settings: Mapping[str, Any]) -> None:
    self._settings, self._count, self._has_moved = settings, 0, False
    self._config, self._most_prm_weight = settings, 0.0
    self._first: list[Row] = []
    self._last = collections.deque[Row](maxlen=2 * _TREND)
    self._found: dict[object, str] = {}

  @property
  def warnings(self) -> list[str]:
    """These are the warnings so far, in the order in which they arose."""
    return list(self._found.values())

  def add(self, row: Row) -> None:
    """This reads the next step's row."""
    phases = self._config.get("phases")
    stages = ["phase"] * bool(phases) + [name for name in row if name.endswith("curriculum/level")]
    if self._last and any(row[name] != self._last[-1].get(name, row[name]) for name in stages):
      self._first.clear()  # Levels and phases cannot be compared with each other.
      self._last.clear()
    if phases:
      self._settings = {**self._config, **phases[row["phase"]], "steps": self._config["steps"]}
    self._count += 1
    has_gradient = any(of_players(row, "grad_norm")) or row.get("imitation/updates")
    self._has_moved |= bool(has_gradient and any(of_players(row, "learning_rate")))
    self._most_prm_weight = max(self._most_prm_weight, row.get("prm/weight") or 0)
    self._last.append(row)
    if len(self._first) < _TREND:
      self._first.append(row)
    if len(self._last) >= WINDOW:
      self._check()

  def end(self) -> None:
    """This judges a run that has ended before it filled one window."""
    if 0 < self._count < WINDOW:
      self._check()

  def _check(self) -> None:
    rows = self._first, list(self._last)
    history = History(self._settings, *rows, self._has_moved, self._most_prm_weight)
    on = self._settings.get  # A run that learns only in text has no gradient to judge.
    is_frozen = on("memory.name", "none") != "none" and on("advantage.name") == "none"
    for rule in (_cut_off, _invalid, _no_notes) if is_frozen else _RULES:
      if rule not in self._found and (warning := rule(history)):
        self._found[rule] = warning


def _cut_off(run: History) -> str | None:
  if not run.is_cut_off or run.is_doing_well:
    return None
  share = run.mean("stop/max_turn_tokens", "stop/max_tokens")
  key = max(("max_turn_tokens", "max_tokens"), key=lambda key: run.mean(f"stop/{key}"))
  advice = run.named(f"rollout.{key}")
  if key == "max_tokens" and run.settings.get("rollout.max_sampled_tokens"):
    advice += f" or {run.named('rollout.max_sampled_tokens')}"
  otherwise = "If the policy never ends a turn by itself, raise cold_start.steps."
  if run.settings.get("model.source", "scratch") != "scratch":
    otherwise += " If it thinks for too long, set rollout.max_thinking_tokens."
  if run.at_first("stop/max_turn_tokens", "stop/max_tokens") < share / 2:
    otherwise = run.blame_updates
  masked = ", and filter.truncated masks those" * bool(run.settings.get("filter.truncated"))
  return (
    f"Turns are cut off: {run.when}, {share:.0%} of the episodes ran out of tokens{masked}. Raise "
    f"{advice}. {otherwise}"
  )


def _invalid(run: History) -> str | None:
  if not run.mostly("invalid_turns") or run.is_cut_off or run.is_doing_well:
    return None
  share = run.mean("invalid_turns")
  advice = (
    f"The policy probably does not know the format. Raise {run.named('cold_start.steps')}, or for "
    "a pretrained model check env.syntax and the prompt."
  )
  return (
    f"Turns are mostly invalid: {run.when}, the environment did not understand {share:.0%} of "
    f"them. {run.blame_updates if run.at_first('invalid_turns') < share / 2 else advice}"
  )


def _no_notes(run: History) -> str | None:
  is_unusable = all(row.get("memory/unusable_replies") for row in run.window)
  if not (run.mean("memory/notes") == 0 or (is_unusable and run.mean("memory/new_notes") == 0)):
    return None
  cause = "A lesson needs a group whose rewards differ, so raise rollout.temperature."
  if run.settings.get("memory.writer") == "successes":
    cause = "The writer notes only successes, and there was none."
  elif run.mean("memory/unusable_replies") > 0:
    cause = (
      "The writer's replies had no whole line of the form `situation => advice`. Choose a more "
      "capable model, or raise memory.writer_tokens."
    )
  return f"No note was written {run.when}, so the agent learned nothing in text. {cause}"


def _no_token(run: History) -> str | None:
  if not run.trains_no_token or run.has_learned or run.window[0]["step"] <= run.warm_up[0]:
    return None
  masks = [key for key, off in _MASKS.items() if run.settings.get(key, off) != off]
  shown_by = {
    "filter.truncated": run.is_cut_off,
    "filter.void": run.mean("stop/void_turn") > 0.5,
    "filter.rounds": run.mean("tied_groups") > 0.5,
    "filter.extremes": run.mean("tied_groups") > 0.5,
    "filter.successes": run.mean("success") == 0,
  }
  keys = " or ".join([key for key in masks if shown_by.get(key)] or masks)
  advice = (
    f"Every episode was dropped or masked, probably by {keys}. Mend what it drops, or turn it off."
    if keys
    else "Every episode failed or was masked. Check any advantage.name or loss.cov of your own."
  )
  if run.settings.get("guidance.hard_below"):
    advice = (
      "A task's first group only measures it. If that takes much of the run, raise steps, or use "
      "fewer tasks with curriculum.pool or data.train."
    )
  return f"No token was trained {run.when}, so the weights did not change. {advice}"


def _imitates(run: History) -> bool:
  """Such a run's rewards are those of stored episodes, and say nothing about the policy."""
  on = run.settings.get
  return on("histories.learner", "none") != "none" or bool(on("offline.data"))


def _tied(run: History) -> str | None:
  if not run.is_tied or run.has_learned or _imitates(run):
    return None
  success = run.mean("success")
  if run.is_contest and not run.at_first("tied_groups") > 0.9:  # Perfect play ties its groups too.
    return None
  if success <= 1 - SOLVED:
    cause = (
      "The policy keeps failing, so the tasks are probably too hard. Raise "
      f"{run.named('cold_start.steps')}, or start on easier tasks with curriculum.levels. "
      "`agentrl play` shows whether a right answer is paid."
    )
    if run.is_cut_off or run.mostly("invalid_turns"):
      cause = "The policy is failing because its turns are cut off or invalid, so mend that first."
    elif run.has_moved and run.gain < -0.15:
      cause = f"The policy keeps failing. {run.blame_updates}"
  elif success >= SOLVED:
    cause = (
      "The policy was already succeeding when RL began, so the tasks are too easy or the checker "
      "pays any answer. Choose harder tasks with data.train or the keys under env."
    )
  else:
    cause = (
      "A task's episodes are too alike, or the reward does not depend on what the policy does. "
      f"Raise {run.named('rollout.temperature')} or {run.named('rollout.group_size')}."
    )
    if run.settings.get("reward.hindsight", "all") != "all":
      cause += " Under reward.hindsight, the rater sees no reward and no success."
  share = run.mean("tied_groups")
  what = f"{share:.0%} of the groups were tied" if share >= 0 else "all episodes had one reward"
  return (
    f"Rewards are tied: {run.when}, {what}, so there is no gradient toward a better policy. "
    f"Success was {success:.0%}. {cause}"
  )


def _no_gradient(run: History) -> str | None:
  warm_up, key = run.warm_up
  if warm_up >= run.settings.get("steps", math.inf):
    if key == "prm.warmup":  # Such a run only trains a reward model.
      return None
    return (
      "The policy gets no gradient: the critic's warm-up lasts the whole run. Lower "
      f"{run.named(key)}, or raise steps."
    )
  if all(None in of_players(row, "grad_norm") for row in run.window):
    return (
      f"The gradient was not finite {run.when}, so updates were skipped. Lower "
      f"{run.named('optimizer.learning_rate')}, and check any loss.objective of your own."
    )
  is_explained = run.is_tied or run.trains_no_token or run.window[0]["step"] <= warm_up
  if not run.has_no_gradient or is_explained or run.has_learned:
    return None
  return (
    f"There was no gradient {run.when}, so the policy learned nothing. Either every advantage is 0 "
    "or the loss does not depend on the policy. Check advantage.name and loss.objective, and that "
    "rollout.top_k and rollout.top_p leave more than one token."
  )


def _no_learning_rate(run: History) -> str | None:
  rate, peak = run.mean("learning_rate"), run.settings.get("optimizer.learning_rate", 1)
  # A rate below 1e-9 cannot move a float32 weight, but a schedule may pass through one.
  is_still = rate == 0 or (rate < 1e-9 and peak < 1e-9)
  only_the_prm_learns = run.mean("prm/grad_norm") > 0 and run.settings.get("prm.learning_rate")
  has_solved = run.has_learned and run.mean("success") >= SOLVED
  if not is_still or has_solved or only_the_prm_learns:
    return None
  advice = "Raise optimizer.learning_rate."
  if peak >= 1e-9:
    advice = "The schedule gives that rate. Check optimizer.schedule and optimizer.decay_steps."
  return f"The learning rate was {rate:.2g} {run.when}, so no gradient moved the weights. {advice}"


def _collapsed(run: History) -> str | None:
  entropy, start = run.mean("entropy"), run.at_first("entropy")
  # With 0.05 nats in a whole episode, about 99 of 100 episodes of a task are the same.
  is_certain = entropy * run.mean("policy_tokens") < 0.05
  has_fallen = entropy < start / 10 and run.gain < 0.05
  is_taught = run.settings.get("distill.weight") and not run.has_no_gradient
  if not (is_certain or has_fallen) or is_taught or run.is_doing_well:
    return None
  if run.is_contest and entropy < start / 2:  # Success cannot show that it fell by learning.
    return None
  advice = f"Lower {run.named('optimizer.learning_rate')}, or raise loss.entropy_coef."
  if entropy >= start / 2:
    advice = (
      f"It was low from the start. Raise {run.named('rollout.temperature')}, widen any "
      "rollout.top_k or rollout.top_p, or lower cold_start.steps."
    )
  return (
    f"Entropy has collapsed: {run.when} it was {entropy:.2g} nats a token, against {start:.2g} at "
    f"first, while success was {run.mean('success'):.0%}. The policy no longer explores. {advice}"
  )


def _apart(run: History) -> str | None:
  gap, is_stale = run.mean("logprob_gap"), run.mean("staleness") > 0
  is_corrected = is_stale and run.settings.get("loss.importance") != "none"
  is_meant = run.settings.get("rollout.from_reference")
  if not gap > (0.3 if is_corrected else 0.1) or run.has_learned or is_meant:
    return None
  age = (
    "rollout.partial_steps" if run.settings.get("rollout.partial_tasks") else "rollout.staleness"
  )
  age = "relic.updates" if run.settings.get("relic.updates", 1) > 1 else age
  advice = (
    f"The sampler's weights are too old. Lower {run.named(age)} or "
    f"{run.named('optimizer.learning_rate')}."
    if is_stale
    else "They use the same weights, so rounding is the likely cause. Set model.dtype=float32 or "
    "model.attention=xla, or correct for it with loss.importance=truncate."
  )
  return (
    f"The sampler and the learner are apart: {run.when}, their log-probabilities of a token "
    f"differed by {gap:.2g} on average. {advice}"
  )


def _reward_without_success(run: History) -> str | None:
  size = len(run.latest) // 2
  if run.settings.get("env.name") == "open_ended":  # It has no success to compare with.
    return None
  if _imitates(run) or run.settings.get("relic.updates", 1) > 1:  # Most slices end undecided.
    return None
  if "reward/reward_model" in run.latest[-1]:  # A model that learns changes its scale.
    return None
  if run.is_contest:  # Draws and larger stakes raise the reward without a win.
    return None
  if size < 3 or mean_of(now := run.latest[-size:], "success") >= SOLVED:
    return None
  # Success must not have risen since the start, or else it must have fallen lately.
  for before, allowed in ((run.first[:size], 0.02), (run.latest[-2 * size : -size], -0.05)):
    old, new = mean_of(before, "success"), mean_of(now, "success")
    if new - old < allowed and has_risen(before, now, "reward"):
      parts = {
        name.removeprefix("reward/"): mean_of(now, name) - mean_of(before, name, missing=0)
        for name in now[-1]
        if name.startswith("reward/")
      }
      part = f"the part {max(parts, key=parts.__getitem__)!r}" if parts else "the reward"
      rewards = mean_of(before, "reward"), mean_of(now, "reward")
      return (
        f"Reward is rising while success is not: from {steps_of(before)} to {steps_of(now)}, "
        f"reward went from {rewards[0]:.3g} to {rewards[1]:.3g} and success from "
        f"{old:.0%} to {new:.0%}. The policy may be exploiting {part}. Lower its weight in "
        "reward.weights or in the environment, and check that the environment reports success."
      )
  return None


def _overoptimised(run: History) -> str | None:
  """Only a frozen model's scores can be compared over time."""
  on, rows = run.settings.get, [row for row in run.latest if row["step"] > run.warm_up[0]]
  is_frozen = on("prm.freeze") or on("prm.name") == "classifier" or on("prm.learning_rate") == 0
  if not is_frozen or len(rows) < 2 * WINDOW or on("env.name") == "open_ended" or run.is_contest:
    return None
  before, now = rows[: len(rows) // 2], rows[len(rows) // 2 :]
  if not has_risen(before, now, "prm/reward") or not has_risen(now, before, "success"):
    return None
  return (
    f"The reward model is being over-optimised: in {steps_of(now)}, its reward had risen from "
    f"{mean_of(before, 'prm/reward'):.3g} to {mean_of(now, 'prm/reward'):.3g}, while success had "
    f"fallen from {mean_of(before, 'success'):.0%} to {mean_of(now, 'success'):.0%}. "
    "Use RUN@best, set loss.kl_coef, or train the reward model on more episodes."
  )


def _gate_closed(run: History) -> str | None:
  weight, last = run.settings.get("prm.weight", 0), run.latest[-1]
  has_ended = WINDOW <= last["step"] == run.settings.get("steps")
  if not has_ended or "prm/weight" not in last or run.most_prm_weight >= weight / 20:
    return None
  return (
    f"The PRM's gate stayed closed: its weight never rose above {run.most_prm_weight:.2g}, against "
    f"prm.weight={weight:g}, since it did not predict the outcomes. This run says little about the "
    "PRM. Tune its settings, or set prm.gate=off to use it regardless."
  )


# A cause comes before its effects.
_RULES = (
  *(_cut_off, _invalid, _no_notes, _no_token, _no_learning_rate, _apart),
  *(_collapsed, _tied, _no_gradient, _reward_without_success, _overoptimised, _gate_closed),
)
