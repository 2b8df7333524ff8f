"""This module builds one episode as a tree of token segments, within its budgets."""

import copy
import dataclasses
from collections.abc import Callable, Sequence

from agentrl_jax.core.records import (
  Episode,
  Feedback,
  Message,
  Origin,
  Segment,
  StopReason,
  Task,
  Turn,
  replaced,
)
from agentrl_jax.envs.protocol import ContextFormat, with_ending, with_results, without_tool_images
from agentrl_jax.text import shorten
from agentrl_jax.text.calls import RESULT_SEPARATOR
from agentrl_jax.text.chat import ChatFormat
from agentrl_jax.text.image_formats import context_segment

Recall = Callable[[Task, Sequence[Message]], str]  # It writes a hint for a task with its prompt.


@dataclasses.dataclass(frozen=True)
class Budgets:
  """Budgets are the limits on one episode's turns and tokens."""

  max_turns: int
  max_tokens: int  # This limits a context, including its prompt and observations.
  max_turn_tokens: int
  max_observation_tokens: int
  max_sampled_tokens: int = 0  # This limits actions over all contexts. 0 means `max_tokens`.
  ends_when_void: bool = False  # A turn with no valid action or tool call ends the episode.
  max_thinking_tokens: int = 0  # A thought is closed at this many tokens of a turn. 0 is never.

  @property
  def sampled_limit(self) -> int:
    """This is the limit on an episode's sampled tokens, with its default filled in."""
    return self.max_sampled_tokens or self.max_tokens

  @property
  def max_policy_tokens(self) -> int:
    """This is the most tokens that the policy can sample under all the limits together."""
    return min(self.sampled_limit, self.max_turns * self.max_turn_tokens)

  def hold(self, other: "Budgets") -> bool:
    """This says whether the learner has room for every episode that the `other` budgets allow."""
    sizes = "max_turns", "max_tokens", "max_policy_tokens"
    return all(getattr(self, size) >= getattr(other, size) for size in sizes)


def prompt_segment(chat: ContextFormat, messages: Sequence[Message]) -> Segment:
  """This applies the chat template to messages, and returns the root segment of a context."""
  return context_segment(chat.prompt(messages), Origin.PROMPT)


def written_action(
  chat: ChatFormat,
  context: Segment,
  reply: str,
  stop_strings: Sequence[str],
  *,
  is_cut: bool = False,
) -> tuple[list[int], str]:
  """This returns a reply's tokens and text, as if the policy had sampled it in `context`."""
  written = chat.continuation(context.tokens, reply)
  tokens, text = chat.encode(written), chat.open_thought(context.tokens) + written
  has_ended = (is_cut and tokens) or text.rstrip().endswith(tuple(stop_strings))
  return tokens if has_ended else [*tokens, chat.end_token], text


def with_hint(prompt: tuple[Message, ...], hint: str) -> tuple[Message, ...]:
  """This appends a hint, if there is one, as a new line of the prompt's last message."""
  if not hint or not prompt:
    return prompt
  return (*prompt[:-1], dataclasses.replace(prompt[-1], content=f"{prompt[-1].content}\n{hint}"))


def as_hinted(chat: ContextFormat, episode: Episode) -> Episode:
  """This puts a guided episode's hint back into its contexts, where it was while it was sampled."""
  rewritten = (turn.feedback.context for turn in episode.turns if turn.feedback.rewrites_context)
  roots = dict.fromkeys(turn.action.path()[0] for turn in episode.turns)
  prompts = zip(roots, (episode.prompt, *filter(None, rewritten)), strict=False)
  moved = {root: prompt_segment(chat, with_hint(plain, episode.hint)) for root, plain in prompts}
  return replaced(episode, turns=_under_new_roots(episode.turns, moved))


def _under_new_roots(turns: Sequence[Turn], moved: dict[Segment, Segment]) -> tuple[Turn, ...]:
  """The turns lose their log-probabilities, which were computed in the old contexts."""
  for segment in (segment for turn in turns for segment in turn.action.path()):
    if segment.parent and segment not in moved:
      moved[segment] = dataclasses.replace(segment, parent=moved[segment.parent], logprobs=())
  return tuple(dataclasses.replace(turn, action=moved[turn.action]) for turn in turns)


def _system(prompt: Sequence[Message]) -> Message | None:
  return next((message for message in prompt[:1] if message.role == "system"), None)


@dataclasses.dataclass(eq=False, repr=False)
class EpisodeBuilder:
  """An episode builder appends turns, tokenizes observations and decides when the episode ends.

  Its `stop` is None until the episode has ended.
  """

  chat: ChatFormat
  budgets: Budgets
  task: Task
  prompt: tuple[Message, ...]
  context: Segment  # The next action continues this. At first it is `prompt` with the hint added.
  hint: str = ""  # Each context that the environment rewrites gets this too.
  own_format: ContextFormat | None = None  # It tokenizes messages in place of `chat`, uncut.

  def __post_init__(self) -> None:
    self._format = self.own_format or self.chat
    self.turns: list[Turn] = []
    self._unhinted = {self.context: self.prompt}
    self._length = len(self.context.tokens)
    self._unsampled = self.budgets.sampled_limit
    self.stop = None if self.room > 0 else StopReason.PROMPT_TOO_LONG

  @property
  def room(self) -> int:
    """This is how many tokens the context and the episode's budget leave for the next action."""
    return min(self.budgets.max_tokens - self._length, self._unsampled)

  def copy(self) -> "EpisodeBuilder":
    """This returns a builder that shares the turns so far, and goes on independently."""
    fork = copy.copy(self)
    fork.turns = list(self.turns)
    return fork

  def add_turn(self, turn: Turn, *, cut: bool = False) -> None:
    """This records a turn, and then either ends the episode or prepares the next context.

    `cut` says that the action ran out of tokens before it stopped.
    """
    action, feedback = turn.action, turn.feedback
    self._length += len(action.tokens)
    self._unsampled -= len(action.tokens)
    closed = action.tokens[-1] in self.chat.end_tokens
    if feedback.images and not self.chat.images:
      feedback = without_tool_images(feedback)
    if self.own_format:
      feedback = replaced(feedback, observation=self._shortened(feedback.observation))
    else:
      feedback = shorten.feedback(feedback, self._shortened)
    if feedback.follows:
      feedback = self._answer_earlier(feedback)
    if feedback.inline and closed:
      feedback = replaced(feedback, inline=False)
    self.turns.append(turn if feedback is turn.feedback else replaced(turn, feedback=feedback))
    if cut:  # The environment has still scored the partial action.
      self.stop = StopReason.MAX_TURN_TOKENS if self.room else StopReason.MAX_TOKENS
    elif feedback.done:
      self.stop = StopReason.MAX_TURNS if feedback.truncated else StopReason.DONE
    elif self.budgets.ends_when_void and turn.void:
      self.stop = StopReason.VOID_TURN
    elif len(self.turns) == self.budgets.max_turns:
      self.stop = StopReason.MAX_TURNS
    else:
      self._observe(self.turns[-1], closed=closed)
      self.stop = None if self.room > 0 else StopReason.MAX_TOKENS

  def _answer_earlier(self, feedback: Feedback) -> Feedback:
    """This moves the observation to the turn that it follows, unless that has been continued."""
    if (index := len(self.turns) - (feedback.follows or 0)) < 0:
      raise ValueError(f"Feedback.follows={feedback.follows} is before the episode's first turn")
    earlier = self.turns[index]
    if all(turn.feedback.follows != n for n, turn in enumerate(self.turns[index:])):
      calls = with_results(earlier.feedback.calls, feedback.context or ())
      answered = replaced(earlier.feedback, observation=feedback.observation, calls=calls)
      self.turns[index] = replaced(earlier, feedback=answered)
    return replaced(feedback, observation="")

  def add_ending(self, ending: Feedback) -> None:
    """This adds to the last turn what the environment made of an episode that a limit ended."""
    last = self.turns[-1]
    self.turns[-1] = replaced(last, feedback=with_ending(last.feedback, ending))

  def _observe(self, turn: Turn, *, closed: bool) -> None:
    """This makes the next context, from the turn's observation or its messages."""
    action, feedback = turn.action, turn.feedback
    chat, text, images = self.chat, feedback.observation, feedback.images
    if (messages := feedback.context) and feedback.follows is not None:
      self.context = self._after(self.turns[-1 - feedback.follows], messages)
      self._length = sum(len(segment.tokens) for segment in self.context.path()[:-1])
    elif messages:
      self.context, self._length = prompt_segment(self._format, with_hint(messages, self.hint)), 0
      self._unhinted[self.context] = messages
    elif feedback.inline:
      self.context = context_segment(chat.inline(text, images), Origin.OBSERVATION, action)
    else:
      role, system = feedback.role, _system(self.prompt)
      tokens = chat.follow_up(
        text, closed=closed, role=role, reply=turn.text, system=system, images=images
      )
      self.context = context_segment(tokens, Origin.OBSERVATION, action)
    self._length += len(self.context.tokens)

  def _after(self, turn: Turn, messages: Sequence[Message]) -> Segment:
    """This returns a context that continues a turn's sampled tokens with messages."""
    action = turn.action
    system = _system(self._unhinted[action.path()[0]])
    closed = action.tokens[-1] in self.chat.end_tokens
    tokens = self._format.follow_ups(messages, closed, turn.text, system)
    return context_segment(tokens, Origin.OBSERVATION, action)

  def _shortened(self, text: str) -> str:
    """Several tools' results share the limit if they exceed it, so that none is lost whole."""
    limit, tokenizer = self.budgets.max_observation_tokens, self.chat.tokenizer
    short = shorten.to_tokens(text, limit, tokenizer)
    if short == text or len(results := text.split(RESULT_SEPARATOR, 9)) == 1:
      return short
    share = max(limit // len(results), 16)
    return RESULT_SEPARATOR.join(shorten.to_tokens(each, share, tokenizer) for each in results)

  def turns_without_hint(self) -> tuple[Turn, ...]:
    """This returns the turns with the hint removed from their contexts."""
    moved = {root: prompt_segment(self._format, plain) for root, plain in self._unhinted.items()}
    return _under_new_roots(self.turns, moved)

  def build(self, stop: StopReason) -> Episode:
    """This returns the turns so far as an episode that ended for this reason."""
    return Episode(self.task, self.prompt, tuple(self.turns), stop)
