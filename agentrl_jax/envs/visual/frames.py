"""This module has a question about a short video, of which the policy sees only a few frames."""

import dataclasses
import functools
import random
import string
from collections.abc import Sequence
from typing import NamedTuple

from agentrl_jax.core.images import Image
from agentrl_jax.core.records import Feedback, Task, replaced
from agentrl_jax.core.settings import FRACTION, setting
from agentrl_jax.envs.tool_use import StatelessToolEnvironment, ToolState
from agentrl_jax.envs.visual.canvas import COLOURS, PLAIN_COLOURS, SIDE, blank
from agentrl_jax.tools.toolbox import Tool

TIMES = tuple(string.ascii_lowercase[:16])  # A letter is one token.
_SIZE = 8


class Video(NamedTuple):
  """In a video, a square moves to the right and changes its colour once."""

  colours: tuple[str, ...]  # These are the square's, before and after.
  change: int  # This is the first frame with the second colour.
  top: int
  asked: int
  draw: float  # The asked frame is in the prompt if this is below `Frames.given`.

  def seek(self, frame: str) -> Image:
    """Shows one frame, from a to p."""
    if (name := frame.strip().lower()) not in TIMES:
      raise ValueError("no such frame")
    time, pixels = TIMES.index(name), blank()
    left = time * (SIDE - _SIZE) // (len(TIMES) - 1)
    pixels[self.top : self.top + _SIZE, left : left + _SIZE] = COLOURS[self.colour_at(time)]
    return Image.of(pixels)

  def colour_at(self, time: int) -> str:
    """This returns the square's colour in a frame."""
    return self.colours[time >= self.change]


@functools.lru_cache(1024)
def _video(seed: int) -> Video:
  rng, last = random.Random(seed), len(TIMES) - 1
  asked, colours = rng.randint(1, last - 1), tuple(rng.sample(PLAIN_COLOURS, 2))
  # The change is as likely before the asked frame as after it, so a guess is right half the time.
  change = rng.choice([rng.randint(1, asked), rng.randint(asked + 1, last)])
  return Video(colours, change, rng.randint(0, SIDE - _SIZE), asked, rng.random())


@dataclasses.dataclass(frozen=True)
class Frames(StatelessToolEnvironment):
  """The policy sees the first and last of 16 frames, and is asked for a colour in another one.

  The tool `seek` shows any frame. Without it, chance is 1/2.
  """

  given: float = setting(0.0, FRACTION, "The share of prompts that show the asked frame too.")
  syntax: str = "tags"
  instructions: bool = True
  turns_needed = 2

  def question(self, task: Task) -> str:
    time = TIMES[_video(task.seed).asked]
    words = (
      f"A video has the frames a to p, and these are a and p. What colour is the square in {time}?"
    )
    return words if self.instructions else f"colour {time}"

  def question_images(self, task: Task) -> Sequence[Image]:
    video = _video(task.seed)
    return list(map(video.seek, ["a", "p", *TIMES[video.asked] * (video.draw < self.given)]))

  def tools(self, task: Task) -> Sequence[Tool]:
    return [_video(task.seed).seek]

  def gold(self, task: Task) -> str:
    return (video := _video(task.seed)).colour_at(video.asked)

  def is_correct(self, task: Task, answer: str) -> bool:
    return answer.strip().lower() == self.gold(task)

  def _has_seen(self, state: ToolState) -> bool:
    video = _video(state.task.seed)
    deciding = video.seek(TIMES[video.asked])
    return video.draw < self.given or any(deciding in call.images for call in state.calls)

  def respond(self, state: ToolState, text: str, rng: random.Random) -> tuple[ToolState, Feedback]:
    (state, feedback), seen = super().respond(state, text, rng), self._has_seen(state)
    info = {"saw_frame": seen, "lucky_guess": feedback.success and not seen}
    return state, replaced(feedback, info=info if feedback.done else {})

  def oracle(self, state: ToolState) -> str:
    if self._has_seen(state):
      return self.write_answer(self.gold(state.task))
    return self.write_call("seek", frame=TIMES[_video(state.task.seed).asked])

  def random_action(self, state: ToolState, rng: random.Random) -> str:
    if not state.calls and rng.random() < 0.5:
      return self.write_call("seek", frame=rng.choice(TIMES))
    return self.write_answer(rng.choice(_video(state.task.seed).colours))

  def optimal_value(self, state: ToolState) -> float:
    return 1.0
