"""This module holds the PRMs that read the task's right answer.

They append the answer to a copy of the context, called a probe, so the policy never sees it.
"""

import dataclasses
import itertools
from collections.abc import Callable, Sequence

import numpy as np

from agentrl_jax.algos import prm_losses
from agentrl_jax.core import aliases
from agentrl_jax.core.records import Episode, Feedback, Group, Origin, Segment, Task, Turn
from agentrl_jax.core.trees import successors
from agentrl_jax.models.decoder import Params
from agentrl_jax.prm import Assessment, Learned, Models, ProcessReward, on_turn_ends
from agentrl_jax.prm.protocol import sigmoid
from agentrl_jax.rewards import exact_match, math_equal
from agentrl_jax.text.chat import ChatFormat

_LEAD_IN = "<answer>"


def _probe(episode: Episode, context: Segment | None, tokens: Sequence[int], last: int) -> Episode:
  """This appends `tokens` to `context`, in an episode whose only action is the `last` of them."""
  lead = Segment(tuple(tokens[:-last]), Origin.OBSERVATION, context)
  turn = Turn(Segment(tuple(tokens[-last:]), Origin.DEMONSTRATION, lead), "", Feedback())
  return dataclasses.replace(episode, turns=(turn,))


def answer_probe(chat: ChatFormat, episode: Episode, context: Segment, answer: str) -> Episode:
  """This returns an episode whose only action is an answer, after `context` and "<answer>"."""
  tokens = chat.tokenizer.encode(f"{_LEAD_IN} {answer}")
  same = [a == b for a, b in zip(tokens[:-1], chat.tokenizer.encode(_LEAD_IN), strict=False)]
  ending = chat.encode(chat.continuation(context.tokens, ""))  # This closes any open thought.
  return _probe(episode, context, ending + tokens, len(tokens) - [*same, False].index(False))


@dataclasses.dataclass(frozen=True)
class InformationGain(ProcessReward):
  """IGPO rewards a turn by how much it and its observation raise the policy's belief in the answer.

  The belief is the geometric mean of the probabilities of the right answer's tokens. The last turn
  of a branch gains nothing.
  """

  chat: ChatFormat
  gold: Callable[[Task], str]

  def read(self, models: Models, episodes: Sequence[Episode]) -> np.ndarray:
    """This returns the belief before each of the T turns, [E, T]."""
    probes = [
      answer_probe(self.chat, episode, turn.action.path()[-2], gold)
      for episode in episodes
      for gold in [self.gold(episode.task)]
      for turn in episode.turns
    ]
    lengths = [probe.policy_tokens for probe in probes]
    unread = iter(np.exp(self.reader.logprobs(models.policy, probes).sum(-1) / lengths))
    beliefs = np.zeros((len(episodes), max(len(episode.turns) for episode in episodes)))
    for row, episode in zip(beliefs, episodes, strict=True):
      row[: len(episode.turns)] = list(itertools.islice(unread, len(episode.turns)))
    return beliefs

  def assess(self, outputs: np.ndarray, episode: Episode) -> Assessment:
    beliefs, later = outputs[: len(episode.turns)], successors(episode)
    gains = [beliefs[later.get(n, n)] - belief for n, belief in enumerate(beliefs)]
    return Assessment(on_turn_ends(episode, gains), beliefs[-1])


@dataclasses.dataclass(frozen=True)
class Verifier(Learned):
  """Cooper's verifier reads an episode and then the right answer, and says whether they agree.

  It learns to prefer a group's first successful episode to a copy that gives another task's answer.
  """

  chat: ChatFormat
  gold: Callable[[Task], str]

  loss = staticmethod(prm_losses.verdict_preference)

  def read(self, models: Models, episodes: Sequence[Episode]) -> np.ndarray:
    """This returns [E, L, 2], which is 0 but for the verdict after each episode's last token."""
    verdicts = self.reader.head(models.prm, self._probes(episodes))[:, 0, 1]
    outputs = np.zeros((len(episodes), self.reader.length_for(episodes), 2), np.float32)
    outputs[np.arange(len(episodes)), [e.policy_tokens - 1 for e in episodes], 1] = verdicts
    return outputs

  def assess(self, outputs: np.ndarray, episode: Episode) -> Assessment:
    chance = float(sigmoid(outputs.sum()))
    return Assessment([0.0] * (episode.policy_tokens - 1) + [chance], chance)

  def examples(self, groups: Sequence[Group]) -> Sequence[Group]:
    golds, pairs = [self.gold(group.task) for group in groups], []
    for index, (group, gold) in enumerate(zip(groups, golds, strict=True)):
      winner = next((e for e in group.episodes if e.success and _answer_in(e)), None)
      others = (*golds[index + 1 :], *golds[:index])
      wrong = next((x for x in others if not (exact_match(x, gold) or math_equal(x, gold))), None)
      if winner and wrong is not None:
        pair = self._answering(winner, _answer_in(winner), 1), self._answering(winner, wrong, 0)
        pairs.append(Group(group.task, pair))
    return pairs

  @aliases.old_keywords
  def gradient(self, params: Params, episodes: Sequence[Episode], cotangents: np.ndarray) -> Params:
    at_probes = np.zeros((len(episodes), self.reader.max_policy_tokens, 2), np.float32)
    at_probes[:, 0] = cotangents[np.arange(len(episodes)), [e.policy_tokens - 1 for e in episodes]]
    return self.reader.head_gradient(params, self._probes(episodes), at_probes)

  def _probes(self, episodes: Sequence[Episode]) -> list[Episode]:
    def probe(episode: Episode) -> Episode:
      action = episode.turns[-1].action
      closed = action.tokens[-1] in self.chat.end_tokens
      return _probe(episode, action, self.chat.follow_up(self.gold(episode.task), closed=closed), 1)

    return list(map(probe, episodes))

  def _answering(self, episode: Episode, answer: str, reward: float) -> Episode:
    """This returns the last turn as an episode of its own, with another answer and reward.

    Both sides of a pair are encoded anew, so that their tokenization does not tell them apart.
    """
    last = episode.turns[-1]
    before, _, after = last.text.rpartition(_answer_in(episode))
    text, context = before + answer + after, last.action.path()[-2].tokens
    tokens = self.chat.encode(self.chat.continuation(context, text))
    tokens += [token for token in last.action.tokens[-1:] if token in self.chat.end_tokens]
    action = Segment(tuple(tokens), Origin.DEMONSTRATION, last.action.parent)
    turn = Turn(action, text, Feedback(reward=reward))
    return Episode(episode.task, episode.prompt, (turn,), episode.stop)


def _answer_in(episode: Episode) -> str:
  """This returns the final answer if the last action has it word for word, and otherwise ""."""
  answer = episode.answer
  return answer if answer and answer in episode.turns[-1].text else ""
