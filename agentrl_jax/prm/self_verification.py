"""This stage lets the policy answer again from the images that it found (TimeSearch-R)."""

import dataclasses
from collections.abc import Callable, Sequence

from agentrl_jax.core.images import IMAGE_MARK
from agentrl_jax.core.records import POLICY, Episode, Group, Message, Task, replaced
from agentrl_jax.core.step import Step
from agentrl_jax.rewards import extract_answer
from agentrl_jax.rewards.terms import is_well_formed, outcome, with_scored
from agentrl_jax.rollout.episode import prompt_segment
from agentrl_jax.text.chat import ChatFormat


def with_found_images(episode: Episode) -> tuple[Message, ...]:
  """This returns an episode's prompt, whose last message also shows what its tools returned."""
  *earlier, last = episode.prompt
  returned = dict.fromkeys(image for call in episode.calls for image in call.images)
  found = [image for image in returned if image not in last.images]
  marks = IMAGE_MARK * len(found) * (IMAGE_MARK in last.content)  # The others keep their places.
  shown = dataclasses.replace(last, content=last.content + marks, images=[*last.images, *found])
  return (*earlier, shown)


@dataclasses.dataclass(frozen=True)
class SelfVerification:
  """The reward is 1 for the format, 0.5 if right, and 0.5 more if the policy is right again.

  The second answer takes one turn, from the question and the images, without the earlier reasoning.
  """

  chat: ChatFormat
  max_tokens: int
  agree: Callable[[Task, str, str], bool]  # It says whether two answers are the same.

  def __call__(self, groups: Sequence[Group], step: Step) -> list[Group]:
    right = [e for group in groups for e in group.scored if e.success and e.answer is not None]
    contexts = ((e, prompt_segment(self.chat, with_found_images(e))) for e in right)
    asked = [(e, context) for e, context in contexts if len(context.tokens) < self.max_tokens]
    turns = step.models[POLICY].sample([context for _, context in asked], "self-verification")
    again = {
      id(episode)
      for (episode, _), turn in zip(asked, turns, strict=True)
      if self.agree(episode.task, extract_answer(turn.text) or "", episode.answer or "")
    }
    if right:
      step.metrics["self_verification/agreement"] = len(again) / len(right)

    def shaped(e: Episode) -> Episode:
      reward = is_well_formed(e) + 0.5 * e.success + 0.5 * (id(e) in again)
      return replaced(e, shaping={**e.shaping, "self_verification": reward - outcome(e)})

    return [with_scored(group, map(shaped, group.scored)) for group in groups]
