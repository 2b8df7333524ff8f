"""This module declares the ways to start a group's episodes elsewhere than at the prompt."""

import functools
from collections.abc import Iterator
from typing import Any

from agentrl_jax.core.errors import InputError
from agentrl_jax.core.parts import Needs, Part
from agentrl_jax.core.settings import (
  FLAG,
  FRACTION,
  NON_NEGATIVE,
  POSITIVE_FRACTION,
  TEXT,
  WORDS,
  integer,
  setting,
)
from agentrl_jax.envs.multi_agent import roles_of
from agentrl_jax.parts.resources import LoopResources
from agentrl_jax.parts.roles import script_named
from agentrl_jax.parts.rollout import PROBES
from agentrl_jax.rollout import guides, lookahead, probes

_RETHINK = [
  "Wait, I should check that before I answer.",
  "Let me think again about what the question asks.",
  "Perhaps another search would settle this.",
  "That may be wrong, so I will try another way.",
]


class Start(Part):
  """This is a strategy for one agent, which decides how the episodes of a group begin."""

  key = ""  # Messages name this config key.

  def conflicts(self, parts: Any) -> Iterator[str]:
    plan = parts.plan
    for choice, is_on in (
      ("rollout.partial_tasks or relic.updates", parts.rollout.partial or plan.slices),
      ("stored episodes", plan.offline or plan.histories),
      ("branching.every_turn", plan.stepwise),
      ("prm.rollouts", parts.prm and parts.prm.labelling),
    ):
      if is_on:
        yield f"{self.key} cannot be used with {choice}. Choose one."

  def build(self, resources: LoopResources) -> Any:
    env = resources.env
    if roles_of(env) or env.runs_agent(env.tasks("train")[0]):
      raise InputError(f"{self.key} is not for roles, or for an agent of your own. Turn it off.")
    return self.strategy(resources)

  def strategy(self, resources: LoopResources) -> Any:
    """This returns the `rollout.context.Strategy`."""
    raise NotImplementedError


class Lookahead(Start):
  """This grows a group as a tree of likely and distinct continuations (LATR)."""

  section, key = "lookahead", "lookahead.until"
  until: float = setting(
    0.0,
    NON_NEGATIVE,
    "The share of a group that is [a tree of tokens](parts.md#sampling) falls from 1 to 0 over "
    "this share of the run.",
    switch=True,
  )
  least: float = setting(0.25, FRACTION, "A branch needs a runner-up with more probability.")
  gap: float = setting(0.15, FRACTION, "The runner-up must be within this of the likeliest token.")
  window: int = setting(
    20, integer(1), "The tokens over which a child and its parent are compared."
  )
  distance: float = setting(0.4, FRACTION, "The edit distance for each that keeps the child.")
  needs = Needs(group_size=2, environment=("fork",))

  def strategy(self, resources: LoopResources) -> Any:
    return lookahead.Lookahead(**vars(self))


class Probing(Start):
  """This continues some wrong episodes after a hint, and corrects their ratios (REX-RAG)."""

  section, key = "probes", PROBES.key
  share: float = PROBES.field(switch=True)
  chance: float = setting(0.2, FRACTION, "The chance that a wrong episode gets a probe.")
  hints: list[str] = setting(_RETHINK, WORDS, "The texts that may take the place of its answer.")
  corrected: bool = setting(True, FLAG, "Ratios are taken against the policy and probes together.")
  needs = Needs(environment=("fork",))

  def conflicts(self, parts: Any) -> Iterator[str]:
    yield from super().conflicts(parts)
    if not self.hints or not all(hint.strip() for hint in self.hints):
      yield "probes.hints needs one text or more, and none of them may be empty."
    if parts.buffer or parts.plan.rounds:
      yield "probes.share cannot be used with replay.groups or filter.rounds. Choose one."
    if self.corrected and self.share > getattr(parts.loss.objective, "high", 1):
      yield (
        "With probes, the other episodes' ratios start at up to 1 + probes.share, which would be "
        "clipped. Keep probes.share at or below loss.clip_high."
      )
    if parts.rollout.top_k or parts.rollout.top_p < 1:
      yield "A hint may have no probability under rollout.top_k or rollout.top_p. Unset them."

  def strategy(self, resources: LoopResources) -> Any:
    hints = self._tokens(resources)
    if max(map(len, hints)) >= (limit := resources.rollout.max_turn_tokens):
      raise InputError(
        f"One of probes.hints has {max(map(len, hints))} tokens, which leaves no room in "
        f"rollout.max_turn_tokens={limit}. Shorten it, or raise that."
      )
    return probes.Probing(self.chance, hints)

  def own_hooks(self, resources: LoopResources) -> list[Any]:
    from agentrl_jax.learner.reweighting import correct_for_probes

    return [functools.partial(correct_for_probes, self._tokens(resources))] * self.corrected

  def _tokens(self, resources: LoopResources) -> list[list[int]]:
    return list(map(resources.chat.encode, self.hints))


class Guide(Start):
  """This lets a scripted guide play the start or the end of some groups (PPO++, AggreVaTeD)."""

  section, key = "guide", "guide.chance"
  chance: float = setting(
    0.0, FRACTION, "The share of groups in which [a guide](parts.md#sampling) plays.", switch=True
  )
  finishes: bool = setting(False, FLAG, "The guide takes the last turns, and not the first.")
  until: float = setting(1.0, POSITIVE_FRACTION, "The share of the run in which it plays.")
  player: str = setting(
    "oracle", TEXT, "It is a scripted player's name, or your module:function of a state and an rng."
  )

  @property
  def needs(self) -> Needs:
    """A group's episodes fork from one of the guide's states."""
    methods = ("fork",) * (not self.finishes) + ("oracle",) * (self.player == "oracle")
    return Needs(environment=methods)

  def conflicts(self, parts: Any) -> Iterator[str]:
    yield from super().conflicts(parts)
    if parts.rollout.max_turns < 2:
      yield "A guide takes whole turns, so guide.chance needs rollout.max_turns to be 2 or more."
    if self.finishes and getattr(parts.estimator, "lam", 1) < 1:
      yield "The critic never learns the turns that guide.finishes adds. Set advantage.lam=1."

  def strategy(self, resources: LoopResources) -> Any:
    if not (script := script_named(resources.env, self.player, "guide.player")):
      raise InputError("guide.player must be a script, such as oracle, and not a model.")
    return guides.Guided(script[self.player], not self.finishes, self.chance, self.until)
