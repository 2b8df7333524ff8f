"""This module declares what is added to the environment's reward, and the replay of successes."""

import functools
from collections.abc import Iterator, Mapping
from typing import Any

from agentrl_jax.core.errors import InputError
from agentrl_jax.core.parts import Needs, Part, Slot, in_order, nested, when
from agentrl_jax.core.settings import FLAG, NUMBER, OPTIONS, POSITIVE, WORDS, Rule, dict_of, setting
from agentrl_jax.core.step import Stage
from agentrl_jax.envs.judging import MAX_CANDIDATES
from agentrl_jax.envs.mixture import members_of
from agentrl_jax.envs.multi_agent import roles_of
from agentrl_jax.parts.judge import JUDGE, Judge
from agentrl_jax.parts.resources import LoopResources
from agentrl_jax.parts.rollout import DEMONSTRATED, REPLAY_CAPACITY, REPLAYED
from agentrl_jax.rewards.terms import (
  Term,
  Terms,
  costs,
  graded,
  grounding,
  lists,
  looking,
  predictions,
  searching,
  self_play,
  shaping,
  verifiers,
)
from agentrl_jax.rewards.terms.tree import TreeAdvantage
from agentrl_jax.rollout.replay import ReplaySuccesses, with_demonstrations

TERMS: Mapping[str, type[Term]] = {  # They are applied in this order.
  "verifier_noise": verifiers.Noise,
  "backward_correction": verifiers.BackwardCorrection,
  "forward_correction": verifiers.ForwardCorrection,
  "overlong": shaping.Overlong,
  "tool_rounds": shaping.ToolRounds,
  "relative_length": shaping.RelativeLength,
  "tool_bonus": shaping.FadingToolBonus,
  "otc": costs.Otc,
  "ikea": costs.Ikea,
  "saas": costs.Saas,
  "hc_grpo": costs.RisingPrices,
  "trace": costs.Trace,
  "router_r1": costs.RouterR1,
  "toolrl": graded.ToolRl,
  "tool_star": graded.ToolStar,
  "ans_f1": graded.AnswerF1,
  "ssrl": shaping.SelfSearchFormat,
  "rubric": graded.RubricScore,
  "c_grpo": graded.RubricFactor,
  "deepeyes": looking.DeepEyes,
  "agile": looking.Agile,
  "vrag": looking.Vrag,
  "caprl": looking.CapRl,
  "gui_r1": grounding.GuiR1,
  "gui_g1": grounding.GuiG1,
  "dynamic_iou": grounding.DynamicIou,
  "chat_r1": searching.ChatR1,
  "reseek": searching.ReSeek,
  "ur2": searching.Ur2,
  "rank_reward": searching.RankReward,
  "erank": lists.ERank,
  "vpo": lists.Vpo,
  "masa": predictions.Masa,
  "spo": verifiers.WinRate,
  "mars2": TreeAdvantage,
  "forfeit": self_play.Forfeit,
  "format": shaping.BadFormat,
  "role_baseline": self_play.RoleBaseline,
}


def _if_weighted(name: str, kind: type[Part]) -> Any:
  """A built-in term is on if it has a weight, and none of the user's terms has its name."""

  def is_on(values: Mapping[str, Any]) -> bool:
    hidden = name in values["reward.terms"] or name in values["reward.group_terms"]
    return bool(values["reward.weights"].get(name)) and not hidden

  return when(is_on, f"reward.weights.{name}", kind)


class SelfRanking(Part):
  """This lets the policy rank its own groups, on some members of a mixture (URPO)."""

  members: list[str] = setting(
    [],
    WORDS,
    "The mixture's members on which the policy [ranks its own groups](reward_models.md#judges).",
    "reward.self_ranked",
    switch=True,
  )
  needs = Needs(group_size=2)

  def conflicts(self, parts: Any) -> Iterator[str]:
    # A member's own parts have no mixture.
    known = parts.env.mixture.members if parts.env.mixture else self.members
    for name in (name for name in self.members if name not in known):
      yield f"reward.self_ranked has {name!r}, but mixture.members are {', '.join(known)}."
    if parts.rollout.sampled_group_size > MAX_CANDIDATES:
      yield f"The policy ranks up to {MAX_CANDIDATES} episodes. Lower rollout.group_size."
    if any(term.replaces_reward for term in parts.reward.built_in):
      yield "reward.self_ranked replaces the reward, and so does a term in reward.weights."

  def build(self, resources: LoopResources) -> Stage:
    from agentrl_jax.prm import self_ranking

    members = members_of(resources.env)
    if not {*self.members} <= {*members} or roles_of(resources.env):
      raise InputError(
        f"reward.self_ranked={self.members} needs a mixture with those members, and without roles. "
        "The config urpo has one."
      )
    judges: list[Any] = [x for x in members.values() if getattr(x, "candidates", None)]
    if any(getattr(judge, "rethink", False) for judge in judges):
      raise InputError("The policy ranks its groups in one turn. Turn env.judging.rethink off.")
    in_words = all(getattr(judge, "instructions", True) for judge in judges)
    return self_ranking.SelfRanking(
      self.members, resources.chat, resources.rollout.max_tokens, in_words
    )


class SelfVerification(Part):
  """This lets the policy answer again from the images that it found (TimeSearch-R)."""

  is_on: bool = setting(
    False,
    FLAG,
    "A right answer earns more if the policy [repeats it](images.md#methods) from the images.",
    "reward.self_verification",
    switch=True,
  )

  def conflicts(self, parts: Any) -> Iterator[str]:
    if parts.reward.self_ranking or any(term.replaces_reward for term in parts.reward.built_in):
      yield "reward.self_verification replaces the reward, and so does another part. Choose one."

  def build(self, resources: LoopResources) -> Stage:
    from agentrl_jax.prm import self_verification

    limit, agree = resources.rollout.max_tokens, resources.env.same_answer
    return self_verification.SelfVerification(resources.chat, limit, agree)


class DynamicWeights(Part):
  """This weights the parts of the reward by how slowly each is rising (DW-GRPO)."""

  section = "reward"
  dynamic_window: int = setting(
    0,
    Rule(int, "0, or an integer of 2 or more", lambda value: value == 0 or value >= 2),
    "Reward parts that rose least in so many steps get more weight. 0 is off.",
    switch=True,
  )
  dynamic_temperature: float = setting(1.0, POSITIVE, "A higher value keeps the weights nearer 1.")
  function = "rewards.terms.balancing:balanced"

  def conflicts(self, parts: Any) -> Iterator[str]:
    for name in (name for name, term in parts.reward.named.items() if term.replaces_reward):
      yield f"The term {name} replaces the reward, whose parts reward.dynamic_window weights."


class Reward(Part):
  """The reward is the environment's, plus the user's terms and the built-in ones, each weighted."""

  section = "reward"
  terms: Mapping[str, Part] = Slot(
    {}, OPTIONS, "Your functions of an `Episode` that add to its reward.", takes=("episode",)
  ).field()
  group_terms: Mapping[str, Part] = Slot(
    {},
    OPTIONS,
    "Your functions of a `Group` and a `Step`, with a value for each episode.",
    takes=("group", "step"),
  ).field()
  weights: Mapping[str, float] = setting(
    {},
    dict_of(NUMBER),
    "Weights by name. Your terms' default to 1, and [built-in ones'](parts.md#reward-terms) to 0.",
  )
  built_in: tuple[Term, ...] = in_order(*map(_if_weighted, TERMS, TERMS.values()))
  # It comes before the other terms, and sees all of a step's groups, to ask about them at once.
  judge: Judge | None = _if_weighted(JUDGE, Judge).field()
  self_ranking: SelfRanking | None = nested(SelfRanking)
  self_verification: SelfVerification | None = nested(SelfVerification)
  dynamic_weights: DynamicWeights | None = nested(DynamicWeights)

  @property
  def named(self) -> dict[str, Term]:
    """These are the built-in terms that are on, by name."""
    names = {kind: name for name, kind in TERMS.items()}
    return {names[type(term)]: term for term in self.built_in}

  def conflicts(self, parts: Any) -> Iterator[str]:
    for name in self.terms.keys() & self.group_terms.keys():
      yield f"reward.terms and reward.group_terms both have {name!r}. Rename one."
    known = [*self.terms, *self.group_terms, JUDGE, *TERMS]
    for name in (name for name in self.weights if name not in known):
      yield f"reward.weights: no term {name!r}. There are: {', '.join(map(str, known))}."
    if len(replacing := [name for name, term in self.named.items() if term.replaces_reward]) > 1:
      yield f"The terms {' and '.join(replacing)} each replace the reward. Weight only one of them."

  def episode_terms(self, resources: LoopResources) -> dict[str, Any]:
    """This returns the user's `terms`, which score an episode as it ends, also in evaluation."""
    return {name: resources.limited(term.build(resources)) for name, term in self.terms.items()}

  def build(self, resources: LoopResources) -> Stage | None:
    """This returns the stage that adds the other terms and weights them all, if one is needed."""
    terms = {}
    for name, part in {**self.named, **self.group_terms}.items():
      term, is_users = part.build(resources), getattr(part, "calls_user_code", True)
      terms[name] = resources.on_first_host(term) if is_users else term
    weighted = Terms(terms, self.weights)
    if self.judge:
      judged = self.judge.stage(self.weights[JUDGE])
      return lambda groups, step: weighted(judged(groups, step), step)
    return weighted if terms or self.weights else None


class Replay(Part):
  """This adds an earlier success to a group that has none."""

  per_task: int = REPLAYED.field(switch=True)
  capacity: int = REPLAY_CAPACITY.field()
  oracle: bool = setting(
    False, FLAG, "The oracle plays a task with no kept success.", "replay.oracle", strict=True
  )

  @property
  def needs(self) -> Needs:
    """The successes come from the oracle, or else from the task's earlier groups."""
    return Needs(environment=("oracle",)) if self.oracle else Needs(recurring_tasks=True)

  def conflicts(self, parts: Any) -> Iterator[str]:
    if self.per_task > self.capacity:
      yield "replay.per_task is more than replay.capacity. Lower it."

  def build(self, resources: LoopResources) -> Stage:
    return ReplaySuccesses(self.per_task, self.capacity, resources.expert if self.oracle else None)


class Demonstrations(Part):
  """This adds the oracle's episode to each group, with RED's ratio and weight."""

  on: bool = DEMONSTRATED.field(switch=True)
  needs = Needs(environment=("oracle",))

  def conflicts(self, parts: Any) -> Iterator[str]:
    if parts.rollout.top_k or parts.rollout.top_p < 1:
      yield "A demonstration may have no probability under rollout.top_k or top_p. Unset them."

  def build(self, resources: LoopResources) -> Stage:
    return functools.partial(with_demonstrations, resources.expert)

  def own_hooks(self, resources: LoopResources) -> list[Any]:
    from agentrl_jax.learner.reweighting import blend_demonstrations

    return [blend_demonstrations]
