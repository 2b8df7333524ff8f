"""The visual environments conform, and their images hold what they should and no more."""

import collections
import random

import numpy as np
import pytest

from agentrl_jax import InputError
from agentrl_jax.core.images import Image, ImageFile
from agentrl_jax.core.records import Task
from agentrl_jax.envs import QuestionAnswering, check_environment, conformance
from agentrl_jax.envs.visual.canvas import COLOURS
from agentrl_jax.envs.visual.charts import Charts
from agentrl_jax.envs.visual.click import Click
from agentrl_jax.envs.visual.frames import Frames
from agentrl_jax.envs.visual.jigsaw import Jigsaw
from agentrl_jax.envs.visual.pixels import draw_grid
from agentrl_jax.envs.visual.shuffled import ShuffledImages
from agentrl_jax.envs.visual.zoom import CELLS, Zoom
from agentrl_jax.tools import Crop, Draw
from tests import support
from tests.vision.checkpoints import noise

TASKS = [Task(str(seed), seed) for seed in range(40)]
WORLDS = [
  ("zoom", "env.zoom.legible=0.5"),
  ("zoom", "env.shuffled_images=true"),
  ("pages", ""),
  ("click", "env.click.actions=true"),
  ("boxes", ""),
  ("captions", ""),
  ("jigsaw", "env.name=charts env.charts.tools=true"),
  ("jigsaw", ""),
  ("frames", ""),
  ("pixel_gridworld", "env.block.episodes=2 env.block.context=window rollout.max_turns=20"),
  ("sokoban", "env.pixels.cell=16"),
  ("minesweeper", "env.pixels.cell=4"),
]


@pytest.mark.parametrize("in_words", [False, True])
@pytest.mark.parametrize(("name", "overrides"), WORLDS)
def test_it_conforms(name, overrides, in_words):
  env, turns = support.environment(name, f"{overrides} env.instructions={in_words}")
  assert len(check_environment(env, turns)) >= 4


def shown(env, task):
  return env.reset(task)[1][-1].images[0].pixels


def where(pixels, colour):
  """These are the left, top, right and bottom pixels of a colour."""
  rows, columns = np.nonzero((pixels == COLOURS[colour]).all(-1))
  return columns.min(), rows.min(), columns.max(), rows.max()


def pattern_of(pixels):
  ink = pixels[..., 0] > pixels[..., 0].mean()
  if (ink == ink[:, :1]).all() or (ink == ink[:1]).all():
    return "rows" if (ink == ink[:, :1]).all() else "columns"
  return "diagonals" if (ink[1:, :-1] == ink[:-1, 1:]).all() else "checks"


def test_zooms_overview_has_the_colours_and_only_a_close_view_has_the_pattern():
  env = Zoom(instructions=False)
  for task in TASKS:
    cells = shown(env, task).reshape(4, 8, 4, 8, 3).swapaxes(1, 2).reshape(16, 64, 3)
    assert (cells == cells[:, :1]).all()
    wanted = 0.65 * np.array(COLOURS[env.question(task)]) + 44
    cell = CELLS[np.abs(cells[:, 0] - wanted).sum(-1).argmin()]
    [image] = support.played(env, task, f"<zoom> {cell} </zoom>")[1][0].images
    assert pattern_of(image.pixels) == env.gold(task)


def test_a_legible_pattern_shows_in_the_overview():
  env = Zoom(legible=1.0, instructions=False)
  for task in TASKS:
    row, column = divmod(CELLS.index(env._asked(task)[1]), 4)
    assert pattern_of(shown(env, task)[8 * row :, 8 * column :][:8, :8]) == env.gold(task)


def test_a_click_is_graded_by_the_pixels_that_it_is_on():
  env, rng = Click(), random.Random(0)
  outcomes = collections.Counter()
  for task in TASKS:
    left, top, right, bottom = (n // 2 for n in where(shown(env, task), env.reset(task)[0].word))
    x, y = min(rng.randint(left, right + 1), 15), max(rng.randint(top - 1, bottom), 0)
    [feedback] = support.played(env, task, f"({x}, {y})")[1]
    assert feedback.success == (x <= right and y >= top)
    outcomes[feedback.success] += 1
    [exact] = support.played(Click("box"), task, f"{left} {top} {right} {bottom}")[1]
    assert exact.info["iou"] == exact.info["area_ratio"] == 1
  assert min(outcomes[True], outcomes[False]) > 5
  assert not any(support.played(env, TASKS[0], x)[1][0].valid for x in ("", "3", "3 16", "1 2 3 4"))


def test_a_charts_answers_can_be_read_from_its_pixels():
  env = Charts(questions=["value", "largest", "smallest", "difference"], instructions=False)
  for task in TASKS:
    pixels, (kind, *named) = shown(env, task), env.question(task).split()
    bars = {
      x: (32 - where(pixels, x)[1]) // 4
      for x in COLOURS
      if (pixels[-1] == COLOURS[x]).all(-1).any()
    }
    del bars["white"]
    by_height, heights = sorted(bars, key=bars.get), [bars[x] for x in named] + [0, 0]
    answer = {"largest": by_height[-1], "smallest": by_height[0]}.get(kind, heights[0] - heights[1])
    assert support.played(env, task, f" {answer}.".title())[1][0].success


def test_a_solved_jigsaw_is_a_gradient():
  env = Jigsaw(instructions=False)
  for task in TASKS:
    (state, [prompt]), rng = env.reset(task), random.Random(0)
    image = prompt.images[0]
    while "swap" in (action := env.oracle(state)):
      state, feedback = env.step(state, action, rng)
      image = feedback.images[0]
    steps = (
      np.diff(image.pixels.astype(int), axis=1)[:, 15, 0],
      np.diff(image.pixels.astype(int), axis=0)[15, :, 1],
    )
    assert all(np.median(each) == 6 for each in steps) and env.step(state, action, rng)[1].success


def test_the_asked_frame_decides_and_the_others_do_not():
  env, tasks = Frames(instructions=False), [Task("", seed) for seed in range(400)]
  for task in TASKS:
    [feedback] = support.played(env, task, f"<seek> {env.question(task)[-1]} </seek>")[1]
    assert (feedback.images[0].pixels == COLOURS[env.gold(task)]).all(-1).sum() == 64
  as_at_first = [(shown(env, x) == COLOURS[env.gold(x)]).all(-1).any() for x in tasks]
  assert 0.42 < np.mean(as_at_first) < 0.58


def test_a_grid_game_is_shown_only_as_pixels():
  env, _ = support.environment("pixel_gridworld")
  state, [prompt] = env.reset(env.tasks("eval")[0])
  after, feedback = env.step(state, env.oracle(state), random.Random(0))
  assert prompt.content == feedback.observation == ""
  for own, [image] in ((state, prompt.images), (after, feedback.images)):
    assert where(image.pixels, "red")[:2] == tuple(8 * n for n in own.position[::-1])
    assert (
      where(image.pixels, "green")[:2] == tuple(8 * n for n in own.level.goal[::-1])
      or feedback.done
    )
  assert len({draw_grid(symbol, 8) for symbol in "_#PGOX*S?012345678"}) == 18


@pytest.mark.parametrize(
  ("name", "problem"), [("dark_room", "hidden goal"), ("bandit", "render_text")]
)
def test_pixels_are_refused_where_they_would_leak_or_cannot_be_drawn(name, problem):
  with pytest.raises(InputError, match=problem):
    support.environment(name, "env.pixels.cell=8")


def test_with_shuffled_images_a_reader_of_pixels_falls_to_chance():
  def success(env):
    def once(task):
      state, prompt = env.reset(task)
      call = env.step(state, env.oracle(state), random.Random(0))[1]
      assert call.calls[0].images == call.images
      return pattern_of(call.images[0].pixels) == env.gold(task), prompt[0].content

    outcomes, texts = zip(*map(once, env.tasks("eval")[:200]), strict=True)
    return np.mean(outcomes), texts

  plain = Zoom(instructions=False)
  (seeing, texts), (blind, same) = success(plain), success(ShuffledImages(plain, True))
  assert seeing == 1 and 0.15 < blind < 0.35 and texts == same
  assert (
    conformance.score(ShuffledImages(plain, True), lambda x, _: plain.oracle(x.own), 2, 8).success
    == 1
  )


def test_the_crop_and_draw_tools_work_on_the_questions_image():
  pixels = noise(0, 20, 40)
  data = {
    "question": "?",
    "answers": ["a"],
    "images": (ImageFile.checked(Image.of(pixels).to_png()),),
  }
  env = QuestionAnswering({"train": [task := Task("", 0, data)]}, [Crop(), Draw(0)])

  def call(name, **arguments):
    return support.played(env, task, env.write_call(name, **arguments))[1][0]

  assert call("crop", left=250, top=-5, right=2000, bottom=500).images == (
    Image.of(pixels[:10, 10:]),
  )
  assert "box is empty" in call("crop", left=9, top=0, right=9, bottom=500).observation
  assert "has 1 image" in call("crop", left=0, top=0, right=9, bottom=9, image=2).observation
  pixels[3] = 255, 0, 0
  assert call("draw", x1=0, y1=3, x2=99, y2=3).images == (Image.of(pixels),)
  assert "run from 0 to 1000" in (rules := env.reset(task)[1][0].content) and "are pixels" in rules


def test_gymnasium_shows_its_frames(monkeypatch):
  gymnasium = pytest.importorskip("gymnasium", reason="needs the gymnasium extra")
  monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")
  keys = "env.name=gymnasium env.gymnasium.pixels=true env.gymnasium.id="
  env, _ = support.environment("click", f"{keys}CartPole-v1")
  (plain := gymnasium.make("CartPole-v1", render_mode="rgb_array")).reset(seed=5)
  plain.step(1)
  [feedback] = support.played(env, Task("", 5), "1")[1]
  assert (feedback.observation, feedback.images) == ("", (Image.of(plain.render()),))
  env, _ = support.environment("click", f"{keys}MiniGrid-Empty-16x16-v0")
  assert shown(env, Task("", 0)).shape == (7 * 32, 7 * 32, 3)  # The agent sees 7 by 7 cells.
