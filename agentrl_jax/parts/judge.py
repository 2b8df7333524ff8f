"""This module declares the reward term in which a model compares the episodes of each group."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from agentrl_jax.core.faults import Fault, attempt
from agentrl_jax.core.parts import Needs, Part
from agentrl_jax.core.records import Group, replaced
from agentrl_jax.core.settings import TEXT, integer, setting
from agentrl_jax.core.step import Stage, Step
from agentrl_jax.rewards.terms import with_scored
from agentrl_jax.rewards.terms.judge import GroupJudge, Verdict
from agentrl_jax.tools import http

JUDGE = "judge"


class Judge(Part):
  """This term adds a model's score from 0 to 1, which is relative to the rest of the group."""

  section = "reward"
  judge_url: str = http.URL.field(
    meaning="A judge's OpenAI-compatible endpoint, up to `/v1`.", strict=True
  )
  judge_model: str = setting("", TEXT, "The judge's model at that endpoint.")
  judge_rubric: str = setting(
    "An attempt is better the more correctly and completely it does what the task asks. Length "
    "alone earns nothing.",
    TEXT,
    "What the [judge](parts.md#a-judge-of-groups) should look for.",
  )
  judge_temperature: float = http.TEMPERATURE.field()
  judge_characters: int = setting(100_000, integer(1000), "The most of a group that it is shown.")
  judge_seconds: float = http.TIMEOUT.field(default=120.0)
  judge_workers: int = setting(
    8, integer(1), "Groups that a host asks about at once.", resumable=True
  )
  needs = Needs(group_size=2)

  def conflicts(self, parts: Any) -> Iterator[str]:
    if not (self.judge_url and self.judge_model):
      yield "reward.weights.judge needs reward.judge_url, and a model there in reward.judge_model."

  def stage(self, weight: float) -> Stage:
    """This returns the stage that has each host judge its share of a step's groups."""
    from agentrl_jax.distributed import hosts

    place = self.judge_url, self.judge_model, self.judge_seconds, http.JUDGE_KEY
    endpoint = http.ChatEndpoint("reward.judge_url", *place, self.judge_temperature)
    judge = GroupJudge(endpoint, self.judge_rubric, self.judge_characters)

    def judged(groups: Sequence[Group], step: Step) -> list[Group]:
      def ask(index: int) -> Verdict | Fault | None:
        episodes = groups[index].scored
        return attempt(lambda: judge(episodes, step.rng(JUDGE, index))) if episodes else None

      with ThreadPoolExecutor(self.judge_workers, JUDGE) as pool:
        outcomes = hosts.joined(lambda: list(pool.map(ask, hosts.own(len(groups)))))
      verdicts = [outcome for outcome in outcomes if isinstance(outcome, Verdict)]
      step.metrics["judge/failed_groups"] = sum(isinstance(each, Fault) for each in outcomes)
      step.metrics["judge/shortened_groups"] = sum(each.shortened for each in verdicts)
      return [_rewarded(*pair, weight) for pair in zip(groups, outcomes, strict=True)]

    return judged


def _rewarded(group: Group, outcome: Verdict | Fault | None, weight: float) -> Group:
  if outcome is None:
    return group
  if isinstance(outcome, Fault):
    return with_scored(group, map(outcome.apply_to, group.scored))
  pairs = zip(group.scored, outcome.scores, strict=True)
  return with_scored(
    group, (replaced(e, shaping={**e.shaping, JUDGE: weight * x}) for e, x in pairs)
  )
