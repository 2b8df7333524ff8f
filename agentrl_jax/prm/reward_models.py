"""This module holds the reward models, which give a whole episode one score, on its last token."""

import dataclasses
from collections.abc import Callable, Sequence

import jax
import numpy as np

from agentrl_jax.algos import prm_losses
from agentrl_jax.core.errors import InputError
from agentrl_jax.core.records import (
  Episode,
  Feedback,
  Group,
  Message,
  Origin,
  Segment,
  Source,
  StopReason,
  Task,
  Turn,
  replaced,
)
from agentrl_jax.envs.judging import solution_text
from agentrl_jax.models.decoder import Params
from agentrl_jax.prm.protocol import Assessment, Learned, Models, ProcessReward, scorable, sigmoid
from agentrl_jax.prm.scorer import ModelScorer
from agentrl_jax.text.chat import CANNOT_SEE, ChatFormat


def _ending_in(episode: Episode, context: Segment | None, tokens: Sequence[int]) -> Episode:
  """This appends `tokens` to `context`, in an episode whose only action is the last of them."""
  lead = Segment(tuple(tokens[:-1]), Origin.OBSERVATION, context)
  turn = Turn(Segment(tuple(tokens[-1:]), Origin.DEMONSTRATION, lead), "", Feedback())
  return replaced(episode, turns=(turn,))


def _assessment(score: float, episode: Episode) -> Assessment:
  return Assessment([0.0] * (episode.policy_tokens - 1) + [score], float(sigmoid(np.array(score))))


@dataclasses.dataclass(frozen=True)
class RewardModel(Learned):
  """This model learns to prefer a group's better episodes, by the Bradley-Terry loss.

  Its head reads the token with which the chat template ends the conversation, as a sequence
  classifier of transformers does. It sees no result of the last action.
  """

  chat: ChatFormat

  loss = staticmethod(prm_losses.score_preference)

  def read(self, models: Models, episodes: Sequence[Episode]) -> np.ndarray:
    """This returns [E, L], which is 0 but for each episode's score in the first column."""
    outputs = np.zeros((len(episodes), self.reader.length_for(episodes)), np.float32)
    head = self.reader.head(models.prm, self._closed(episodes))
    # A preference says nothing about the bias, and a sequence classifier has none.
    outputs[:, 0] = head[:, 0, 1] - np.asarray(models.prm["value_bias"])[0]
    return outputs

  def assess(self, outputs: np.ndarray, episode: Episode) -> Assessment:
    return _assessment(float(outputs[0]), episode)

  def gradient(self, params: Params, episodes: Sequence[Episode], cotangents: np.ndarray) -> Params:
    at_ends = np.zeros((len(episodes), self.reader.max_policy_tokens, 2), np.float32)
    at_ends[:, 0, 1] = cotangents[:, 0]
    gradient = self.reader.head_gradient(params, self._closed(episodes), at_ends)
    return gradient | {"value_bias": 0 * gradient["value_bias"]}

  def _closed(self, episodes: Sequence[Episode]) -> list[Episode]:
    def closed(episode: Episode) -> Episode:
      action = episode.turns[-1].action
      reply = action.tokens[: -1 if action.tokens[-1] in self.chat.end_tokens else None]
      return _ending_in(episode, action.parent, [*reply, *self.chat.closing])

    return list(map(closed, episodes))


@dataclasses.dataclass(frozen=True)
class InverseReward(RewardModel):
  """DR-IRL's model learns to score a task's demonstration above its samples (Cheng et al. 2025)."""

  expert: Callable[[Task], Episode]

  loss = staticmethod(prm_losses.score_gap)

  def examples(self, groups: Sequence[Group]) -> Sequence[Group]:
    """This returns each task's demonstration with the reward 1, and its samples with 0."""
    return [
      Group(group.task, (_paid(self.expert(group.task), 1), *(_paid(e, 0) for e in samples)))
      for group in groups
      if (samples := scorable([group]))
    ]


def _paid(episode: Episode, reward: float) -> Episode:
  turns = tuple(
    replaced(turn, feedback=replaced(turn.feedback, reward={})) for turn in episode.turns
  )
  return replaced(episode, turns=turns, final_rewards={"outcome": reward}, shaping={})


@dataclasses.dataclass(frozen=True)
class ToolAugmented(Learned):
  """Themis calls the task's tools before its head scores a solution (Li et al. 2024).

  The model plays the task itself, greedily, with the solution in its prompt. Those turns are
  its trace. It learns from the oracle's traces, by their cross-entropy and a pairwise loss.
  """

  expert: Callable[[Task, str], Episode]  # This gives the oracle's episode of a task, with a hint,
  play: Callable[[Params, Sequence[tuple[Task, str]]], list[Episode]]  # and this the model's.

  loss = staticmethod(prm_losses.trace_and_preference)

  def read(self, models: Models, episodes: Sequence[Episode]) -> np.ndarray:
    """This returns [E, L, 2]: the score in [:, 0, 0], and any log-probabilities in [..., 1]."""
    is_given = all(episode.source is Source.OFFLINE for episode in episodes)
    traces = list(episodes) if is_given else self._traces(models.prm, episodes)
    outputs = np.zeros((len(episodes), self.reader.length_for(traces), 2), np.float32)
    for row, head, trace in zip(outputs, self.reader.head(models.prm, traces), traces, strict=True):
      row[0, 0] = head[trace.policy_tokens - 1, 1]  # A trace without a turn scores 0.
    if is_given:
      outputs[..., 1] = self.reader.logprobs(models.prm, traces)
    return outputs

  def assess(self, outputs: np.ndarray, episode: Episode) -> Assessment:
    return _assessment(float(outputs[0, 0]), episode)

  def examples(self, groups: Sequence[Group]) -> Sequence[Group]:
    """This returns the oracle's trace for each of a group's distinct solutions, with its reward."""

    def traces(group: Group) -> Group:
      rewards = {_shown(episode): episode.unshaped_reward for episode in scorable([group])}
      paid = (_paid(self.expert(group.task, hint), reward) for hint, reward in rewards.items())
      return Group(group.task, tuple(replaced(each, source=Source.OFFLINE) for each in paid))

    return list(map(traces, groups))

  def gradient(self, params: Params, episodes: Sequence[Episode], cotangents: np.ndarray) -> Params:
    at_ends, ends = np.zeros_like(cotangents), [e.policy_tokens - 1 for e in episodes]
    at_ends[np.arange(len(episodes)), ends, 1] = cotangents[:, 0, 0]
    of_traces = self.reader.logprob_gradient(params, episodes, cotangents[..., 1])
    return jax.tree.map(
      jax.numpy.add, of_traces, self.reader.head_gradient(params, episodes, at_ends)
    )

  def _traces(self, params: Params, episodes: Sequence[Episode]) -> list[Episode]:
    keys = [(episode.task.id, _shown(episode)) for episode in episodes]
    distinct = {key: (episode.task, key[1]) for key, episode in zip(keys, episodes, strict=True)}
    played = dict(zip(distinct, self.play(params, list(distinct.values())), strict=True))
    return [played[key] for key in keys]


def _shown(episode: Episode) -> str:
  text = solution_text([turn.text for turn in episode.turns], episode.answer)
  return f"check: {' '.join(text.split())}"


@dataclasses.dataclass(frozen=True)
class Classifier(ProcessReward):
  """This reward model is a Hugging Face sequence classifier with one label, and stays frozen.

  It reads an episode as text, with its own tokenizer and chat template.
  """

  params: Params = dataclasses.field(repr=False)
  chat: ChatFormat

  reads = ()

  def read(self, models: Models, episodes: Sequence[Episode]) -> np.ndarray:
    """This returns each episode's score, [E]."""
    return classifier_scores(self.reader, self.params, self.chat, list(map(messages_of, episodes)))

  def assess(self, outputs: np.ndarray, episode: Episode) -> Assessment:
    return _assessment(float(outputs), episode)


def classifier_scores(
  scorer: ModelScorer, params: Params, chat: ChatFormat, conversations: Sequence[Sequence[Message]]
) -> np.ndarray:
  """This returns a sequence classifier's score of each conversation, [E]."""
  nothing = Episode(Task(""), (), (), StopReason.DONE)
  probes = [_ending_in(nothing, None, chat.conversation(each)) for each in conversations]
  return scorer.head(params, probes)[:, 0, 1]


def messages_of(episode: Episode) -> list[Message]:
  """This returns the conversation that ends with an episode's last action, as the policy saw it."""
  paths: list[list[Message]] = []  # Each turn has the messages up to its action.
  seen, is_open = list(episode.prompt), False
  for turn in episode.turns:
    earlier = seen.pop().content if is_open else ""
    paths.append([*seen, Message("assistant", earlier + turn.text)])
    if (feedback := turn.feedback).images:
      raise InputError(CANNOT_SEE)
    if is_open := feedback.inline and not feedback.context:
      seen = [*seen, Message("assistant", earlier + turn.text + feedback.observation)]
    elif feedback.context:
      before = [] if feedback.follows is None else paths[-1 - feedback.follows]
      seen = [*before, *feedback.context]
    else:
      seen = [*paths[-1], Message(feedback.role, feedback.observation)]
  return paths[-1]
