"""This module defines the records that environments, the sampler and the learner share."""

import dataclasses
import enum
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from agentrl_jax.core import aliases
from agentrl_jax.core.images import IMAGE_MARK, Image, Media, as_images, with_marks

__all__ = [
  "IMAGE_MARK",
  "CallStatus",
  "Criterion",
  "Episode",
  "Feedback",
  "Group",
  "Image",
  "Message",
  "Origin",
  "Segment",
  "Source",
  "StopReason",
  "Task",
  "ToolCall",
  "Turn",
]

POLICY = "policy"  # This names the run's main model, among its train states and its players.
MEMBER = "mixture_member"  # In a mixture, a task's data holds its member's name under this key.


@dataclasses.dataclass(frozen=True)
class Task:
  """A task is one problem for the policy to solve.

  The episodes of a group share a task, but each has its own random draws.
  """

  id: str  # It identifies the task, and stays the same throughout training.
  seed: int = 0  # A simulator builds its world from this.
  data: Mapping[str, Any] = dataclasses.field(default_factory=dict)  # The environment reads this.


def _convert_images(record: Any) -> None:
  """This copies the user's images at once, since a simulator may draw its next frame over them."""
  if type(record.images) is not tuple or record.images:
    images = as_images(record.images, f"{type(record).__name__}.images")
    object.__setattr__(record, "images", images)


@dataclasses.dataclass(frozen=True)
class Message:
  """A message is one entry of a chat, such as a part of a prompt."""

  role: str  # It is "system", "user", "assistant" or "tool".
  content: str
  # An assistant's calls each have a "name", a dict of "arguments" and perhaps an "id". The tool
  # messages that follow are their results, in order.
  tool_calls: tuple[Mapping[str, Any], ...] = dataclasses.field(default=(), hash=False)
  reasoning: str = ""  # An assistant thought this before its content.
  # A system message offers these tools, as JSON schemas that the chat template lists.
  tools: tuple[Mapping[str, Any], ...] = dataclasses.field(default=(), hash=False)
  # Pillow images and arrays here become `Image`s. They come before the content, or take the place
  # of each `IMAGE_MARK` in it.
  images: Sequence[Any] = ()

  def __post_init__(self) -> None:
    _convert_images(self)


class CallStatus(enum.StrEnum):
  """A call status says whether a tool call worked, and if not, why."""

  OK = "ok"  # The tool ran and returned a result.
  MALFORMED = "malformed"  # The call could not be parsed.
  UNKNOWN_TOOL = "unknown_tool"  # No tool has that name.
  BAD_ARGUMENTS = "bad_arguments"  # The arguments do not fit the tool's parameters.
  FAILED = "failed"  # The tool raised, or returned NaN.


@dataclasses.dataclass(frozen=True)
class ToolCall:
  """A tool call records what the policy asked of a tool, and what came back."""

  name: str
  arguments: Mapping[str, Any]
  status: CallStatus
  result: str  # The policy is shown this, which may be an error message.
  raised: bool = False  # The tool raised something other than ValueError, which is how it refuses.
  images: Sequence[Any] = ()  # The tool returned these, and `result` has a mark for each.

  def __post_init__(self) -> None:
    _convert_images(self)


@dataclasses.dataclass(frozen=True)
class Feedback:
  """Feedback is what an environment returns for one action: an observation, a reward and flags."""

  observation: str = ""  # The policy sees this next.
  reward: float | Mapping[str, float] = 0.0  # A mapping gives named parts, which are summed.
  done: bool = False  # The episode is over.
  success: bool = False  # This is the true outcome, whatever the reward. The last turn's counts.
  valid: bool = True  # It is false if the action could not be understood.
  calls: tuple[ToolCall, ...] = ()  # The action made these tool calls.
  inline: bool = False  # The observation continues the policy's message instead of opening one.
  role: str = "user"  # Unless it is inline, the observation has this role: "user" or "tool".
  truncated: bool = False  # With `done`, it says that a time limit ended an undecided episode.
  boundary: bool = False  # In a block of episodes that share one context, an episode ended here.
  context: tuple[Message, ...] | None = None  # If set, this replaces all that the policy has seen.
  answer: str | None = None  # The action gave this final answer. A majority vote counts it.
  # If set, `context` replaces nothing, but follows the action of so many turns ago. 0 is this one.
  # The observation then belongs to that turn, and the episode's turns form a tree.
  follows: int | None = None
  # With several roles, these rewards go to the roles or agents that they name.
  payoffs: Mapping[str, Any] = dataclasses.field(default_factory=dict, hash=False)
  winners: tuple[str, ...] | None = None  # If set, only these succeeded, whatever `success` is.
  # These JSON values are for metrics and a method's parts. The mean of each number is logged.
  info: Mapping[str, Any] = dataclasses.field(default_factory=dict, hash=False)
  images: Sequence[Any] = ()  # The observation shows these, as a `Message` shows its own.

  def __post_init__(self) -> None:
    _convert_images(self)

  @property
  def rewrites_context(self) -> bool:
    """This is true if the next turn starts from a new context."""
    return self.context is not None and self.follows is None

  @property
  def reward_parts(self) -> Mapping[str, float]:
    """This is the reward as named parts. A plain number gets the name "env"."""
    reward = self.reward
    return reward if type(reward) is dict or isinstance(reward, Mapping) else {"env": reward}


Shown = TypeVar("Shown", bound=Message | Feedback)


def marked_text(shown: Message | Feedback) -> str:
  """This returns a message's content or a feedback's observation, with a mark for each image."""
  text = shown.content if isinstance(shown, Message) else shown.observation
  return with_marks(text, len(shown.images)) if shown.images else text


def with_images(shown: Sequence[Shown], images: Sequence[Any], default: int) -> list[Shown]:
  """This deals images to their marks in order. If there is no mark, `shown[default]` gets all."""
  counts, supply = [marked_text(each).count(IMAGE_MARK) for each in shown], iter(images)
  counts[default] += len(images) * (not any(counts))
  if sum(counts) != len(images):
    raise ValueError(f"the text has {sum(counts)} IMAGE_MARK(s) for {len(images)} image(s)")
  dealt = zip(shown, (list(itertools.islice(supply, count)) for count in counts), strict=True)
  return [dataclasses.replace(each, images=own) if own else each for each, own in dealt]


class Origin(enum.StrEnum):
  """An origin says who wrote the tokens of a segment."""

  PROMPT = "prompt"  # They open the context.
  OBSERVATION = "observation"  # They come from the environment, or the template between turns.
  POLICY = "policy"  # The policy sampled them.
  DEMONSTRATION = "demonstration"  # They are an action that was given as text, and not sampled.


@dataclasses.dataclass(frozen=True, eq=False)
class Segment:
  """A segment holds token ids exactly as they were sampled or observed.

  Segments form a tree, in which a segment's ancestors are its whole context.
  """

  tokens: tuple[int, ...]
  origin: Origin
  parent: "Segment | None" = dataclasses.field(default=None, repr=False)  # A root has none.
  logprobs: tuple[float, ...] = ()  # Each token has one, under the distribution that sampled it.
  entropies: tuple[float, ...] = ()  # Each token has the entropy of that distribution.
  version: int = 0  # The weights that sampled it had been trained for this many RL steps.
  # If the weights changed while it was sampled, each token has a version. `version` is the oldest.
  versions: tuple[int, ...] = ()
  # A mixture of experts chose these, [n, sparse layers, k], for the n tokens before the last one
  # here. They reach back into the context, to where an earlier segment's record ends.
  routing: bytes = dataclasses.field(default=b"", repr=False)
  media: tuple[Media, ...] = ()  # These say which of the tokens stand for images.

  def path(self) -> list["Segment"]:
    """This returns the segments from the root to this one, inclusive."""
    path = [self]
    while path[-1].parent is not None:
      path.append(path[-1].parent)
    return path[::-1]

  def all_tokens(self) -> tuple[int, ...]:
    """This returns the tokens of the segment's context, followed by its own."""
    return tuple(token for segment in self.path() for token in segment.tokens)


@dataclasses.dataclass(frozen=True)
class Turn:
  """A turn is one action of the policy, with the environment's feedback on it."""

  action: Segment  # Only these tokens are trained on.
  text: str  # This is the action as text, with any thought that the chat template opened.
  feedback: Feedback  # Its observation is as the policy saw it, after any shortening.
  progressed: bool | None = None  # The turn succeeded or raised `progress`. Only metrics use it.
  process_rewards: tuple[float, ...] = ()  # A PRM gave these, one for each of the action's tokens.
  masked: tuple[bool, ...] = ()  # The loss leaves out these tokens. It is empty if none.

  @property
  def void(self) -> bool:
    """This is true if the turn has neither a well-formed tool call nor a valid action."""
    broken = [call.status is CallStatus.MALFORMED for call in self.feedback.calls]
    return all(broken) if broken else not self.feedback.valid

  @property
  def invalid(self) -> bool:
    """This is true if the environment did not understand the action, or the turn is void."""
    return not self.feedback.valid or self.void

  @property
  def score(self) -> float:
    """This is the PRM's reward for the turn, which is the sum over its tokens."""
    return sum(self.process_rewards)


class StopReason(enum.StrEnum):
  """A stop reason says why an episode ended."""

  DONE = "done"  # The environment ended it.
  MAX_TURNS = "max_turns"  # It reached the limit on turns.
  MAX_TOKENS = "max_tokens"  # It reached the limit on an episode's tokens.
  MAX_TURN_TOKENS = "max_turn_tokens"  # An action reached the limit on a turn's tokens.
  VOID_TURN = "void_turn"  # A turn was void. This applies only in training, under `filter.void`.
  PROMPT_TOO_LONG = "prompt_too_long"  # The prompt left no room for an action.
  ERROR = "error"  # The environment or a reward raised, or a reward was not a number.
  TIMEOUT = "timeout"  # The environment or a reward did not return within `rollout.call_seconds`.
  UNAVAILABLE = "unavailable"  # A tool's backend was down.


_FAILURES = StopReason.PROMPT_TOO_LONG, StopReason.ERROR, StopReason.TIMEOUT, StopReason.UNAVAILABLE


class Source(enum.StrEnum):
  """A source says how an episode was produced."""

  OWN = "own"  # The policy sampled it from the unchanged task.
  GUIDED = "guided"  # The policy saw a hint, which its segments no longer hold.
  CLOSED_BOOK = "closed_book"  # The policy had only one turn, and so saw no tool's result.
  REPLAY = "replay"  # It was sampled in an earlier step.
  OFFLINE = "offline"  # It is a demonstration, or was read from a file or another run.
  RESAMPLED = "resampled"  # Its actions were sampled in another episode's states, and never run.
  SEARCHED = "searched"  # A verifier chose its earlier actions, among several in each turn.
  RUNNER_UP = "runner_up"  # It branched from another episode, at the second likeliest token.
  PROBE = "probe"  # It went on after a hint that took the place of another episode's answer.
  ASSISTED = "assisted"  # A guide took its first turns or any after a limit, and those are masked.


@aliases.old_fields
@dataclasses.dataclass(frozen=True)
class Episode:
  """An episode is one trajectory of the policy on a task, with its rewards and why it ended.

  In an environment with roles it is either a match, whose turns and rewards are those of all its
  trained players, or one agent's side of a match. RL trains on the sides.
  """

  task: Task
  prompt: tuple[Message, ...]
  turns: tuple[Turn, ...]
  stop: StopReason
  # The functions in `reward.terms` gave these rewards to the finished episode.
  final_rewards: Mapping[str, float] = dataclasses.field(default_factory=dict)
  error: str = ""  # If the episode failed, this says how.
  # The reward terms that see the whole group added these.
  shaping: Mapping[str, float] = dataclasses.field(default_factory=dict)
  frames: tuple[str, ...] = ()  # These come from `render_text`, at the start and after each turn.
  labels: tuple[float, ...] = ()  # These are chances of success at those points, or NaN if unknown.
  prm_score: float | None = None  # A PRM gave the whole episode this score.
  source: Source = Source.OWN
  hint: str = ""  # This text was added to the prompt of a guided episode.
  inherited: int = 0  # A forked episode shares this many of its first turns with another.
  agent: str = ""  # A side belongs to this agent, whose name is ROLE or ROLE/INSTANCE.
  player: str = POLICY  # This model or script played the side.
  sides: tuple["Episode", ...] = ()  # A match has all its sides here, and a side the others.
  won: bool | None = None  # In a match this gives the outcome, since a side may have had no turn.

  @property
  def failed(self) -> bool:
    """This is true if the episode has no trustworthy reward, so that training leaves it out."""
    return self.stop in _FAILURES

  @property
  def success(self) -> bool:
    """This is true if the last turn reported success and the episode did not fail."""
    if self.won is not None:
      return self.won and not self.failed
    return not self.failed and bool(self.turns) and bool(self.turns[-1].feedback.success)

  @property
  def reward_parts(self) -> dict[str, float]:
    """These are the totals, by name, of the turns' rewards, `final_rewards` and `shaping`."""
    totals = dict(self.final_rewards)
    for parts in [turn.feedback.reward_parts for turn in self.turns] + [self.shaping]:
      for name, value in parts.items():
        totals[name] = totals.get(name, 0.0) + value
    return totals

  @property
  def reward(self) -> float:
    """This is the undiscounted return, which is the sum of `reward_parts`."""
    return sum(self.reward_parts.values())

  @property
  def unshaped_reward(self) -> float:
    """This is the return without `shaping`. A PRM learns from it."""
    return dataclasses.replace(self, shaping={}).reward if self.shaping else self.reward

  @property
  def has_void_turn(self) -> bool:
    """This is true if some turn had neither a well-formed tool call nor a valid action."""
    return any(turn.void for turn in self.turns)

  @property
  def ran_out_of_tokens(self) -> bool:
    """This is true if the token limit of the episode or of a turn ended it."""
    return self.stop in (StopReason.MAX_TOKENS, StopReason.MAX_TURN_TOKENS)

  @property
  def answer(self) -> str | None:
    """This is the final answer that the last turn gave, or None if it gave none."""
    return self.turns[-1].feedback.answer if self.turns else None

  @property
  def calls(self) -> list[ToolCall]:
    """These are the tool calls of all turns in order, including those that failed."""
    return [call for turn in self.turns for call in turn.feedback.calls]

  @property
  def images(self) -> list[Image]:
    """These are the distinct images of the prompt and the feedback, in the order of first use."""
    shown: list[Message | Feedback] = list(self.prompt)
    for turn in self.turns:
      shown += [turn.feedback, *(turn.feedback.context or ())]
    return list(dict.fromkeys(image for each in shown for image in each.images))

  @property
  def policy_tokens(self) -> int:
    """This is the number of tokens in the actions, without the prompt and the observations."""
    return sum([len(turn.action.tokens) for turn in self.turns])

  @property
  def tool_calls(self) -> int:
    """This is the number of tool calls, including those that failed."""
    return len(self.calls)


@dataclasses.dataclass(frozen=True)
class Group:
  """A group holds the episodes that were sampled together for one task."""

  task: Task
  episodes: tuple[Episode, ...]
  # This counts what was spent on Monte Carlo labels for the episodes.
  labelling: Mapping[str, int] = dataclasses.field(default_factory=dict)

  @property
  def scored(self) -> list[Episode]:
    """These are the episodes that did not fail, and so have a reward to train on."""
    return [episode for episode in self.episodes if not episode.failed]


@dataclasses.dataclass(frozen=True)
class Criterion:
  """A criterion is one item of a task's rubric, which an episode meets or does not."""

  text: str  # A hint shows this to the policy.
  met: Callable[[Episode], bool]  # This says whether an episode meets the criterion.
  points: float = 1.0  # They are negative if the criterion describes a fault.


Rubric = Callable[[Task], Sequence[Criterion]]
Record = TypeVar("Record", ToolCall, Feedback, Turn, Episode)


def replaced(record: Record, **changes: Any) -> Record:
  """This is a faster `dataclasses.replace` for the records that each turn copies."""
  if type(record) in (Feedback, ToolCall, Turn, Episode):  # A subclass may need its constructor.
    fields = record.__dict__ | changes
    if len(fields) == len(record.__dataclass_fields__):
      object.__setattr__(copy := object.__new__(type(record)), "__dict__", fields)
      return copy
  return dataclasses.replace(record, **changes)
