"""These reward terms pay for how a policy looks at images, and for how it describes them."""

import re
from collections.abc import Callable, Sequence
from typing import Any, Self

from agentrl_jax.core.parts import Needs, Part, Slot
from agentrl_jax.core.records import Episode, Group
from agentrl_jax.core.settings import FLAG, PART, setting
from agentrl_jax.core.step import Step
from agentrl_jax.rewards.ranks import ndcg
from agentrl_jax.rewards.terms import Term, is_well_formed, outcome

Reader = Callable[[str, str, Sequence[str]], str | None]
_QUESTIONS = 8  # A caption is scored by so many questions.


def images_returned(episode: Episode) -> int:
  """This counts the images that an episode's tool calls gave."""
  return sum(len(call.images) for call in episode.calls)


def _last_info(episode: Episode, key: str) -> Any:
  return episode.turns[-1].feedback.info.get(key) if episode.turns else None


class DeepEyes(Term):
  """The reward is 0.8 if right, 1.2 more if a tool also gave an image, and -0.2 if malformed."""

  conditional: bool = setting(
    True, FLAG, "Only a right answer earns the bonus for an image.", "reward.conditional_bonus"
  )
  replaces_reward = True

  def value(self, episode: Episode) -> float:
    has_bonus = images_returned(episode) > 0 and (episode.success or not self.conditional)
    reward = 0.8 * episode.success - 0.2 * (not is_well_formed(episode)) + 1.2 * has_bonus
    return reward - outcome(episode)


class Agile(Term):
  """The reward is 0.8 if right and 0.2 for the format, less a cost (AGILE).

  The cost is 0.05 for each image that a tool gave if the answer is right, and otherwise 0.25.
  """

  replaces_reward = True

  def value(self, episode: Episode) -> float:
    cost = 0.05 * images_returned(episode) if episode.success else 0.25
    return 0.8 * episode.success + 0.2 * is_well_formed(episode) - cost - outcome(episode)


class Vrag(Term):
  """The reward is 0.7 if right + 0.2 NDCG + 0.1, or 0 without a search and an answer (VRAG-RL).

  The last turn's `info` lists the pages that were "retrieved", in order, and the "relevant" ones.
  A page counts only at its first rank.
  """

  needs = Needs(reports=("retrieved", "relevant"), otherwise="use the config pages")
  replaces_reward = True

  def value(self, episode: Episode) -> float:
    if not (retrieved := _last_info(episode, "retrieved")) or episode.answer is None:
      return -outcome(episode)
    relevant = set(_last_info(episode, "relevant"))
    ranking = ndcg([page in relevant for page in dict.fromkeys(retrieved)], len(relevant))
    return 0.7 * episode.success + 0.2 * ranking + 0.1 * is_well_formed(episode) - outcome(episode)


def read_by_keyword(caption: str, question: str, choices: Sequence[str]) -> str | None:
  """This scripted reader takes the word that follows the question's last word in the caption.

  It cannot tell if that word is no choice, or if the caption has several different ones.
  """
  keyword = re.escape(question.lower().rstrip("?").split()[-1])
  stated = set(re.findall(rf"\b{keyword}\W+(\w+)", caption.lower()))
  return next((choice for choice in choices if {choice.lower()} == stated), None)


class _KeywordReader(Part):
  """This part offers the scripted reader."""

  def build(self, resources: Any) -> Reader:
    return read_by_keyword


class CapRl(Term):
  """The reward is twice the accuracy of a reader who has the caption and not the image (CapRL).

  The last turn's `info` has "questions", each a "question" with its "choices", the right one first.
  A group shares 8 draws with shuffled choices, less those that it can answer without a caption.
  """

  reader: Any = Slot(
    "keyword",
    PART,
    "Your function of a caption, a question and its choices, which returns one of them or None.",
    "reward.reader",
    parts={"keyword": _KeywordReader},
    takes=("caption", "question", "choices"),
  ).field()
  needs = Needs(reports=("questions",), from_any_member=True, otherwise="use the config captions")
  replaces_reward = calls_user_code = True

  def build(self, resources: Any) -> Self:
    return type(self)(resources=resources, reader=self.reader.build(resources))

  def __call__(self, group: Group, step: Step) -> list[float]:
    rng, asked = step.rng("caprl", group.task.id), []
    known: list[Any] = next(
      filter(None, (_last_info(each, "questions") for each in group.episodes)), []
    )
    for each in rng.choices(known, k=_QUESTIONS) if known else ():
      choices = rng.sample(each["choices"], len(each["choices"]))
      if self.reader("", each["question"], choices) != each["choices"][0]:
        asked.append((each["question"], choices, each["choices"][0]))

    def accuracy(caption: str) -> float:
      return sum(self.reader(caption, *shown) == right for *shown, right in asked) / len(asked)

    return [2 * accuracy(e.answer or "") - outcome(e) if asked else 0 for e in group.episodes]
