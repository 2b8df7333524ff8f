"""Builds one episode as a chain of token segments, within its budgets."""

import dataclasses
from collections.abc import Sequence

from agentrl_jax.records import Episode, Feedback, Message, Origin, Segment, StopReason, Task, Turn
from agentrl_jax.text import shorten
from agentrl_jax.text.chat import ChatFormat


@dataclasses.dataclass(frozen=True)
class Budgets:
  max_turns: int
  max_tokens: int  # Of a whole episode, with its prompt and observations.
  max_turn_tokens: int
  max_observation_tokens: int

  @property
  def max_policy_tokens(self) -> int:
    return min(self.max_tokens, self.max_turns * self.max_turn_tokens)


def prompt_segment(chat: ChatFormat, messages: Sequence[Message]) -> Segment:
  return Segment(tuple(chat.prompt(messages)), Origin.PROMPT)


class EpisodeBuilder:
  def __init__(
    self, chat: ChatFormat, budgets: Budgets, task: Task, prompt: tuple[Message, ...], root: Segment
  ) -> None:
    self._chat, self._budgets, self._task, self._prompt = chat, budgets, task, prompt
    self.turns: list[Turn] = []
    self.context = root  # What the next action continues.
    self.room = budgets.max_tokens - len(root.tokens)
    self.stop = None if self.room > 0 else StopReason.PROMPT_TOO_LONG

  def add_turn(self, action: Segment, text: str, feedback: Feedback, *, cut: bool = False) -> None:
    """Records a turn, then either ends the episode or appends the observation."""
    self.room -= len(action.tokens)
    observation = shorten.to_tokens(
      feedback.observation, self._budgets.max_observation_tokens, self._chat.tokenizer
    )
    closed = action.tokens[-1] in self._chat.end_tokens
    inline = feedback.inline and not closed
    feedback = dataclasses.replace(feedback, observation=observation, inline=inline)
    self.turns.append(Turn(action, text, feedback))
    if cut:  # The environment has still scored what there was.
      self.stop = StopReason.MAX_TURN_TOKENS if self.room else StopReason.MAX_TOKENS
    elif feedback.done:
      self.stop = StopReason.DONE
    elif len(self.turns) == self._budgets.max_turns:
      self.stop = StopReason.MAX_TURNS
    else:
      chat = self._chat
      tokens = (
        chat.tokenizer.encode(observation) if inline else chat.follow_up(observation, closed=closed)
      )
      self.context = Segment(tuple(tokens), Origin.OBSERVATION, action)
      self.room -= len(tokens)
      self.stop = None if self.room > 0 else StopReason.MAX_TOKENS

  def build(self, stop: StopReason) -> Episode:
    return Episode(self._task, self._prompt, tuple(self.turns), stop)
