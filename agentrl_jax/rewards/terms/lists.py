"""These reward terms score an episode that gives several candidates, or scores several passages."""

import bisect
from collections.abc import Sequence

import numpy as np

from agentrl_jax.core.parts import Needs
from agentrl_jax.core.records import Episode, Group, Turn
from agentrl_jax.core.settings import integer, setting
from agentrl_jax.core.step import Step
from agentrl_jax.rewards.ranks import relevance_score
from agentrl_jax.rewards.terms import Term, outcome, reported


class Vpo(Term):
  """The reward is that of the episode's best candidate, averaged over random weightings (VPO).

  Each candidate has a vector of rewards. The weights are uniform on the simplex, and a group shares
  them. An episode without a candidate earns 0.
  """

  draws: int = setting(100, integer(1), "Weightings of a reward vector.", "reward.weightings")
  needs = Needs(reports=("candidates",), otherwise="use env.name=recommend")
  replaces_reward = True

  def __call__(self, group: Group, step: Step) -> list[float]:
    seed = step.rng("vpo", group.task.id).getrandbits(64)

    def value(episode: Episode) -> float:
      if not (vectors := [x for each in reported(episode, "candidates") for x in each]):
        return -outcome(episode)
      weights = np.random.default_rng(seed).dirichlet(np.ones(len(vectors[0])), self.draws)
      return float((weights @ np.array(vectors, float).T).max(-1).mean()) - outcome(episode)

    return list(map(value, group.episodes))


class ERank(Term):
  """Each turn scores a passage, and is paid by that score's rank among all the group's (ERank).

  A relevant passage earns 1 / rank. An irrelevant one that is not below every relevant one earns
  -1 / (the best relevant rank), and any other 1 - (score - the reference model's)^2 / 100. A turn
  without a score earns -1. Tied scores share the worst of their ranks.
  """

  needs = Needs(
    group_size=2,
    models=("reference",),
    reports=("relevant", "score"),
    otherwise="use env.name=rerank",
  )
  replaces_reward = True

  def __call__(self, group: Group, step: Step) -> list[list[float]]:  # type: ignore[override]
    longest = max((episode.turns for episode in group.episodes), key=len)
    contexts = [turn.action.parent for turn in longest]
    replies = step.models["reference"].sample(contexts, "erank", group.task.id)
    return rank_rewards(group.episodes, [relevance_score(reply.text) for reply in replies])


def rank_rewards(
  episodes: Sequence[Episode], references: Sequence[int | None]
) -> list[list[float]]:
  """This returns ERank's reward less the environment's for each turn, given reference scores."""
  scored = [t.feedback.info for e in episodes for t in e.turns if "score" in t.feedback.info]
  falling = sorted(-info["score"] for info in scored)
  relevant = [info["score"] for info in scored if info["relevant"]]

  def rank(score: float) -> int:
    return bisect.bisect_right(falling, -score)

  def reward(turn: Turn, reference: int | None) -> float:
    if (score := turn.feedback.info.get("score")) is None:
      return -1
    if turn.feedback.info["relevant"]:
      return 1 / rank(score)
    if relevant and score >= min(relevant):
      return -1 / rank(max(relevant))
    return 1 - (score - (score if reference is None else reference)) ** 2 / 100

  def paid(turn: Turn) -> float:
    return sum(turn.feedback.reward_parts.values())

  return [
    [reward(t, x) - paid(t) for t, x in zip(e.turns, references, strict=False)] for e in episodes
  ]
