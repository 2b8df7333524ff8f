"""Each visual method's reward, by hand. A test reads the whole reward, which is the paper's."""

import dataclasses
import json
import math
from types import SimpleNamespace

import pytest

from agentrl_jax import Step
from agentrl_jax.core.records import CallStatus, Feedback, Message, StopReason, ToolCall, Turn
from agentrl_jax.envs.visual.click import Click
from agentrl_jax.methods import METHODS
from agentrl_jax.prm.self_verification import SelfVerification
from agentrl_jax.rewards import Region, grounding_info
from agentrl_jax.rewards.grounding import Grounding
from agentrl_jax.rewards.terms import grounding, looking
from tests import support
from tests.rewards.test_terms import check
from tests.support import group, tool_episode
from tests.vision.test_records import CHAT, A, B, C

FAILED = ToolCall("crop", {}, CallStatus.FAILED, "Error")
TARGET = Region("click", (0.2, 0.2, 0.6, 0.4))


def look(image=A):
  return ToolCall("crop", {}, CallStatus.OK, "", images=[image])


def with_info(info, *calls, **fields):
  *turns, last = (episode := tool_episode(*calls, **fields)).turns
  feedback = dataclasses.replace(last.feedback, info=json.loads(json.dumps(info)))
  return dataclasses.replace(episode, turns=(*turns, dataclasses.replace(last, feedback=feedback)))


def guessed(*guesses, targets=(TARGET,), weight=1.0, won=False):
  return with_info(grounding_info(targets, guesses, weight), won=won)


def test_deepeyes_pays_for_an_image_only_with_a_right_answer():
  episodes = [
    tool_episode(look(), won=True),
    tool_episode(FAILED, won=True),
    tool_episode(look()),
    tool_episode(look(), stop=StopReason.MAX_TURNS),
  ]
  check(looking.DeepEyes(), episodes, [2.0, 0.8, 0, -0.2])
  check(looking.DeepEyes(conditional=False), episodes, [2.0, 0.8, 1.2, 1.0])


def test_agile_charges_a_right_answer_for_each_image():
  episodes = [tool_episode(*[look()] * n, won=won) for n, won in [(0, 1), (3, 1), (3, 0)]]
  check(
    looking.Agile(), [*episodes, tool_episode(stop=StopReason.MAX_TURNS)], [1, 0.85, -0.05, -0.25]
  )


def test_vrag_pays_for_the_ranks_of_relevant_pages():
  def found(*pages, won=True):
    return with_info({"retrieved": pages, "relevant": ["a", "b"]}, won=won)

  second_and_third = (1 / math.log2(3) + 1 / 2) / (1 + 1 / math.log2(3))  # That is 0.6934.
  episodes = [found("b", "a"), found("x", "x", "a", "a", "b"), found("x", won=False), found()]
  check(looking.Vrag(), episodes, [1, 0.8 + 0.2 * second_and_third, 0.1, 0])


def test_caprl_pays_twice_the_accuracy_of_a_reader_of_the_caption():
  questions = [{"question": f"height of {x}", "choices": [n, "9"]} for x, n in ["a1", "b2"]]
  captions = ["a 1 b 2", "", "a 1 a 9 b 2 b 9", "a 1 b 9", "a 9, B: 2"]
  episodes = [with_info({"questions": questions}, answer=x) for x in captions]
  values = looking.CapRl(reader=looking.read_by_keyword)(group(*episodes), Step())
  assert values[:3] == [2, 0, 0] and values[3] + values[4] == 2 and 0 < values[3] < 2

  def knows_a(caption, question, choices):
    return "1" if question.endswith("a") else looking.read_by_keyword(caption, question, choices)

  check(looking.CapRl(reader=knows_a), episodes, [2, 0, 0, 0, 2])
  orders = set()
  looking.CapRl(reader=lambda *asked: orders.add(asked[2].index("9")))(group(*episodes), Step())
  assert orders == {0, 1}


def test_gui_r1_needs_the_type_and_then_the_place_or_the_text():
  points = [("click", (0.3, 0.3)), ("click", (0.2, 0.3)), ("type", (0.3, 0.3))]
  check(grounding.GuiR1(), [*(guessed(Region(*x)) for x in points), guessed()], [1, 0.2, 0.2, 0])
  texts = (Region("type", (), x) for x in ("red cat", "red dog", "red big dog"))
  typed = [guessed(x, targets=[Region("type", (), "red cat")]) for x in texts]
  check(grounding.GuiR1(), typed, [1, 1, 0.2])  # The F1s are 1, 0.5 and 0.4.


def test_gta1_is_grpo_on_a_hit_whose_edges_count():
  assert METHODS["gta1"].settings == METHODS["grpo"].settings
  hits = [TARGET.holds(Region("", xy)) for xy in [(0.2, 0.4), (0.4, 0.3), (0.61, 0.3), ()]]
  assert hits == [True, True, False, False]
  screen, _ = Click().reset(task := Click().tasks("train")[0])
  corner = "{} {}".format(*screen.target[2:])
  assert support.played(Click(), task, corner)[1][0].reward == 1


def test_gui_g1_adds_a_hit_the_iou_and_the_fit_of_the_edges():
  wide = Region("click", (0.2, 0.2, 1.0, 0.6))  # Its centre is the target's corner.
  reward = 1 + 0.25 * 0.08 / 0.32 + 0.125 * 4 / (1 + 1 + 1 / 0.6 + 1 / 0.8)
  corner = guessed(Region("click", (1, 1, 1, 1)), targets=[Region("click", (0, 0, 0.5, 0.5))])
  episodes = [guessed(TARGET, won=True), guessed(wide), guessed(wide, weight=1.5), corner]
  check(grounding.GuiG1(), episodes, [1.375, reward, 1.5 * reward, 0])
  check(grounding.GuiG1(hit=0, iou=1, edges=0), episodes[:2], [1, 0.25])


def test_dynamic_ious_threshold_rises_at_a_tenth_and_a_quarter():
  boxes = (Region("click", (0.2, 0.2, 0.2 + 0.4 * x, 0.4)) for x in (0.8, 0.9, 0.97, 1))
  episodes = [*map(guessed, boxes), tool_episode(won=True)]  # The last is of another source.
  for number, paid in [(10, [0, 0.9, 0.97]), (11, [0, 0, 0.97]), (26, [0, 0, 0])]:
    check(grounding.DynamicIou(), episodes, [*paid, 1, 1], Step(number, total=100))


def test_boxes_are_matched_greedily_and_by_label():
  cat, dog = Region("cat", (0, 0, 0.5, 1)), Region("dog", (0.5, 0, 1, 1))
  guesses = [Region("cat", (0, 0, 0.4, 1)), cat, Region("cat", dog.coordinates)]
  assert Grounding([cat, dog], guesses).matched_iou() == pytest.approx(1 / 3)
  assert Grounding([cat, dog], [dog, guesses[0]]).matched_iou() == pytest.approx(0.9)


def test_self_verification_pays_if_the_found_images_alone_give_the_answer():
  def sample(contexts, name):
    shown.extend([x.tile.image for x in context.media] for context in contexts)
    return [Turn(None, f"<answer> {'x' if B in x else 'y'} </answer>", Feedback()) for x in shown]

  shown, prompt = [], (Message("user", "here", images=[A]),)
  episodes = [
    tool_episode(look(B), look(A), look(B), won=True),
    tool_episode(look(C), won=True),
    tool_episode(look(B)),
    tool_episode(look(B), stop=StopReason.MAX_TURNS),
  ]
  step = Step(models={"policy": SimpleNamespace(sample=sample)})
  stage = SelfVerification(CHAT, 99, lambda task, first, second: first == second)
  [shaped] = stage([group(*(dataclasses.replace(e, prompt=prompt) for e in episodes))], step)
  assert [each.reward for each in shaped.episodes] == [2, 1.5, 1, 0]
  assert shown == [[A, B], [A, C]] and step.metrics == {"self_verification/agreement": 0.5}
