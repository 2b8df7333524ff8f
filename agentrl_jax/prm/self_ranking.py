"""This stage lets the policy rank its own groups, on tasks that no checker can grade (URPO)."""

import dataclasses
from collections.abc import Collection, Sequence

from agentrl_jax.core.records import MEMBER, POLICY, Group, Segment, replaced
from agentrl_jax.core.step import Step
from agentrl_jax.envs.judging import judging_prompt, ranks_in, solution_text
from agentrl_jax.rewards.terms import outcome, with_scored
from agentrl_jax.rollout.episode import prompt_segment
from agentrl_jax.text.chat import ChatFormat
from agentrl_jax.text.thoughts import without_thoughts


@dataclasses.dataclass(frozen=True)
class SelfRanking:
  """The reward falls evenly with the rank from 1 to 0, in place of the environment's (URPO).

  The policy gets the prompt of `env.judging`, with the group's solutions in a random order, and one
  turn. If that is no verdict, or if the prompt is too long, the group is tied.
  """

  members: Collection[str]  # Only the tasks of these members of a mixture are ranked.
  chat: ChatFormat
  max_tokens: int
  instructions: bool

  def __call__(self, groups: Sequence[Group], step: Step) -> list[Group]:
    groups, asked = list(groups), dict[int, tuple[list[int], Segment]]()
    chosen = [n for n, group in enumerate(groups) if group.task.data.get(MEMBER) in self.members]
    for n in chosen:
      episodes = groups[n].scored
      order = step.rng("self-ranking", n).sample(range(len(episodes)), len(episodes))
      if (
        len(episodes) > 1
        and len((context := self._context(groups[n], order)).tokens) < self.max_tokens
      ):
        asked[n] = order, context
    turns = step.models[POLICY].sample([context for _, context in asked.values()], "self-ranking")
    verdicts = {n: ranks_in(x.text, len(asked[n][0])) for n, x in zip(asked, turns, strict=True)}
    for n in chosen:
      episodes = groups[n].scored
      rewards = [0.5] * len(episodes)
      for index, rank in zip(asked[n][0], verdicts[n] or (), strict=False) if n in asked else ():
        rewards[index] = 1 - rank / (len(episodes) - 1)
      shaped = (
        replaced(e, shaping={**e.shaping, "self_ranking": reward - outcome(e)})
        for e, reward in zip(episodes, rewards, strict=True)
      )
      groups[n] = with_scored(groups[n], shaped)
    if chosen:
      step.metrics["self_ranking/verdicts"] = sum(map(bool, verdicts.values())) / len(chosen)
    return groups

  def _context(self, group: Group, order: Sequence[int]) -> Segment:
    episodes = [group.scored[index] for index in order]
    texts = [solution_text([without_thoughts(t.text) for t in e.turns], e.answer) for e in episodes]
    prompt = judging_prompt(episodes[0].prompt, texts, instructions=self.instructions)
    return prompt_segment(self.chat, prompt)
