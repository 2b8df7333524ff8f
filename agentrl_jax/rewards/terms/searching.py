"""These reward terms pay for what a policy searches for, and for how it judges what it finds."""

from collections.abc import Iterator
from typing import Any

from agentrl_jax.core.parts import Needs
from agentrl_jax.core.records import CallStatus, Episode, Group, Source, ToolCall
from agentrl_jax.core.settings import FRACTION, NON_NEGATIVE, setting
from agentrl_jax.core.step import Step
from agentrl_jax.rewards.answers import word_f1
from agentrl_jax.rewards.terms import Term, is_well_formed, outcome, reported, turns_with_calls


def _query(call: ToolCall) -> str:
  return " ".join(map(str, call.arguments.values()))


class ChatR1(Term):
  """The reward is the answer's F1, plus 0.2 times the F1 of the best query (ChatR1).

  A query is compared with the oracle's last one, which stands for the gold rewrite.
  """

  intent: float = setting(0.2, NON_NEGATIVE, "The best query's weight.", "reward.query_weight")
  needs = Needs(environment=("gold", "oracle"))
  replaces_reward = True

  def __call__(self, group: Group, step: Step) -> list[float]:
    expert = self.resources.expert(group.task)
    rewrites, gold = list(map(_query, expert.calls[-1:])), expert.answer or ""

    def value(episode: Episode) -> float:
      queries = [_query(call) for call in episode.calls if call.status is CallStatus.OK]
      best = max((word_f1(query, rewrite) for query in queries for rewrite in rewrites), default=0)
      f1 = 1 if episode.success else word_f1(episode.answer or "", gold)
      return f1 + self.intent * best - outcome(episode)

    return list(map(value, group.episodes))


class ReSeek(Term):
  """This adds a reward for each verdict on a tool's result, if the episode answers (ReSeek).

  A right verdict earns 0.3, or 0.4 with a right answer, as any "yes" then does. Otherwise a wrong
  "yes" costs 0.6 and a wrong "no" 0.3. A result that was judged before earns nothing.
  """

  def conflicts(self, parts: Any) -> Iterator[str]:
    if not any(each.env.verdicts for each in (parts, *parts.members.values())):
      yield "reward.weights.reseek pays for verdicts on tools' results. Set env.verdicts=true."

  def value(self, episode: Episode) -> float:
    def reward(accepted: bool, useful: bool, repeated: bool) -> float:
      if episode.success and (accepted or not useful):
        return 0.4 * (not repeated)
      return 0.3 * (not repeated) if accepted == useful else -0.6 if accepted else -0.3

    verdicts = (turn.feedback.info for turn in episode.turns if "accepted" in turn.feedback.info)
    total = sum(reward(x["accepted"], x["useful"], x["repeated"]) for x in verdicts)
    return total * (episode.answer is not None)


class Ur2(Term):
  """The reward is 1 for the format, plus a bonus for searching and later for the answer (UR2).

  In the first stage, one search earns 5 and more earn 7. In the second, a right answer earns 2.
  """

  stage: float = setting(
    0.1,
    FRACTION,
    "The share of the run, from the first open group, that pays for searching.",
    "reward.search_stage",
  )
  replaces_reward = True

  def __call__(self, group: Group, step: Step) -> list[float]:
    if any(episode.source is not Source.CLOSED_BOOK for episode in group.episodes):
      step.memory.setdefault("_first_search", step.progress)  # Until then, tasks were measured.
    pays_searches = step.progress - step.memory.get("_first_search", step.progress) < self.stage

    def value(episode: Episode) -> float:
      searches = turns_with_calls(episode) * (episode.source is not Source.CLOSED_BOOK)
      bonus = (0, 5, 7)[min(searches, 2)] if pays_searches else 2 * episode.success
      return is_well_formed(episode) + bonus - outcome(episode)

    return list(map(value, group.episodes))


class RankReward(Term):
  """The reward is (19 - k) / 9 if the gold passage has a rank k up to 10 (ConvSearch-R1).

  Up to 100 it is (100 - k) / 90, and beyond that 0. A bad format earns -0.1.
  """

  needs = Needs(reports=("rank",), otherwise="use env.name=rewrite")
  replaces_reward = True

  def value(self, episode: Episode) -> float:
    ranks = reported(episode, "rank")
    if not ranks or not is_well_formed(episode):
      return -0.1 - outcome(episode)
    rank = ranks[-1]
    return ((19 - rank) / 9 if rank <= 10 else max(100 - rank, 0) / 90) - outcome(episode)
