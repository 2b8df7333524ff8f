"""This module has questions about a bar chart, and the task of writing its caption."""

import dataclasses
import functools
import random
import re
from collections.abc import Sequence
from typing import NamedTuple

from agentrl_jax.core.images import Image
from agentrl_jax.core.records import Feedback, Task, replaced
from agentrl_jax.core.seeding import rng_at
from agentrl_jax.core.settings import FLAG, Rule, integer, setting
from agentrl_jax.envs.protocol import Prompt, reply_of
from agentrl_jax.envs.tool_use import StatelessToolEnvironment, ToolState
from agentrl_jax.envs.visual.canvas import COLOURS, PLAIN_COLOURS, SIDE, blank, enlarged
from agentrl_jax.tools.toolbox import Tool

HEIGHTS = tuple(map(str, range(1, 9)))
_UNIT = SIDE // len(HEIGHTS)
_QUESTIONS = {
  "value": "How tall is the {} bar, if the image is 8 high? Answer with one number.",
  "largest": "Which colour is the tallest bar? Answer with one word.",
  "smallest": "Which colour is the shortest bar? Answer with one word.",
  "difference": "The image is 8 high. How much taller is the {} bar than the {}? Give one number.",
  "caption": "Give each bar's colour and its height, as in red 3, if the image is 8 high.",
}
_KINDS = Rule(
  list,
  f"a list of some of {', '.join(_QUESTIONS)}",
  lambda kinds: bool(kinds) and all(kind in _QUESTIONS for kind in kinds),
)


class Chart(NamedTuple):
  """A chart is its bars' heights by colour, from the left, with one question about them."""

  bars: dict[str, int]
  image: Image
  kind: str
  named: tuple[str, ...]  # The question names these colours.
  answer: str

  def read(self, colour: str) -> int:
    """Gives the height of the bar of one colour."""
    if (colour := colour.strip().lower()) not in self.bars:
      raise ValueError("no such bar")
    return self.bars[colour]

  def line(self, height: int) -> Image:
    """Shows the chart with a black line across it, at a height from 1 to 8."""
    if str(height) not in HEIGHTS:
      raise ValueError("no such height")
    pixels, unit = self.image.pixels.copy(), self.image.height // len(HEIGHTS)
    pixels[len(pixels) - height * unit :][: unit // _UNIT] = 0
    return Image.of(pixels)


@functools.lru_cache(256)
def _chart(seed: int, kinds: tuple[str, ...], scale: int) -> Chart:
  rng, pixels = random.Random(seed), blank(COLOURS["white"])
  bars = dict(zip(rng.sample(PLAIN_COLOURS, 4), rng.sample(range(1, 9), 4), strict=True))
  for n, (colour, height) in enumerate(bars.items()):
    pixels[SIDE - height * _UNIT :, 8 * n + 1 : 8 * n + 7] = COLOURS[colour]
  kind, by_height = rng.choice(kinds), sorted(bars, key=bars.__getitem__)
  low, high = sorted(rng.sample(by_height, 2), key=bars.__getitem__)
  one = rng.choice(by_height)
  named, answer = {
    "value": ((one,), bars[one]),
    "largest": ((), by_height[-1]),
    "smallest": ((), by_height[0]),
    "difference": ((high, low), bars[high] - bars[low]),
    "caption": ((), " ".join(f"{colour} {height}" for colour, height in bars.items())),
  }[kind]
  return Chart(bars, Image.of(enlarged(pixels, scale)), kind, named, str(answer))


@dataclasses.dataclass(frozen=True)
class Charts(StatelessToolEnvironment):
  """The policy sees four coloured bars of different heights from 1 to 8, and answers a question.

  A caption succeeds if it gives every bar's height, and its `info` has questions for a reader.
  """

  questions: Sequence[str] = setting(
    ["value", "largest", "difference"], _KINDS, f"The kinds of question: {', '.join(_QUESTIONS)}."
  )
  has_tools: bool = setting(
    False, FLAG, "`read` gives a bar's height, and `line` draws a line.", "env.charts.tools"
  )
  scale: int = setting(1, integer(1, 64), "The image has 32 times this many pixels along a side.")
  syntax: str = "tags"
  instructions: bool = True

  @property
  def turns_needed(self) -> int:  # type: ignore[override]
    return 1 + self.has_tools * (1 + ("difference" in self.questions))

  def _chart(self, task: Task) -> Chart:
    return _chart(task.seed, tuple(self.questions), self.scale)

  def question(self, task: Task) -> str:
    chart = self._chart(task)
    terse = " ".join([chart.kind, *chart.named])
    return _QUESTIONS[chart.kind].format(*chart.named) if self.instructions else terse

  def reset(self, task: Task) -> tuple[ToolState, Prompt]:
    state, prompt = super().reset(task)
    # Without tools there is nothing to explain, and a reply needs no tags.
    return state, prompt if self.has_tools else prompt[-1:]

  def question_images(self, task: Task) -> Sequence[Image]:
    return [self._chart(task).image]

  def tools(self, task: Task) -> Sequence[Tool]:
    return [self._chart(task).read, self._chart(task).line] if self.has_tools else []

  def gold(self, task: Task) -> str:
    return self._chart(task).answer

  def is_correct(self, task: Task, answer: str) -> bool:
    if (chart := self._chart(task)).kind == "caption":
      return _facts(answer) == _facts(chart.answer)
    return answer.strip().lower().rstrip(".") == chart.answer

  def respond(self, state: ToolState, text: str, rng: random.Random) -> tuple[ToolState, Feedback]:
    marked = text if self.has_tools else self.write_answer(reply_of(text))
    state, feedback = super().respond(state, marked, rng)
    if (chart := self._chart(state.task)).kind != "caption" or not feedback.done:
      return state, feedback
    draw, questions = rng_at("charts", state.task.seed), []
    for colour, height in chart.bars.items():
      wrong = draw.sample([each for each in HEIGHTS if each != str(height)], 3)
      questions.append({"question": f"the height of {colour}", "choices": [str(height), *wrong]})
    covered = len(_facts(feedback.answer or "") & _facts(chart.answer)) / len(chart.bars)
    return state, replaced(feedback, info={"questions": questions, "facts": covered})

  def oracle(self, state: ToolState) -> str:
    chart = self._chart(state.task)
    if self.has_tools and len(state.calls) < len(chart.named):
      return self.write_call("read", colour=chart.named[len(state.calls)])
    return self.write_answer(chart.answer)

  def random_action(self, state: ToolState, rng: random.Random) -> str:
    if self.has_tools and not state.calls and rng.random() < 0.5:
      read = self.write_call("read", colour=rng.choice(PLAIN_COLOURS))
      return rng.choice([read, self.write_call("line", height=rng.randint(1, 8))])
    if (kind := self._chart(state.task).kind) == "caption":
      colours = rng.sample(PLAIN_COLOURS, rng.randint(1, 4))
      return self.write_answer(" ".join(f"{x} {rng.choice(HEIGHTS)}" for x in colours))
    return self.write_answer(rng.choice(PLAIN_COLOURS if kind.endswith("est") else HEIGHTS))

  def optimal_value(self, state: ToolState) -> float:
    return 1.0


def _facts(caption: str) -> set[tuple[str, str]]:
  return set(re.findall(r"([a-z]+)\W+(\d+)", caption.lower()))
