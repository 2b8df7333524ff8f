"""Images read as they look, take their places in a chat, and survive being stored."""

import dataclasses
import io
import struct
import zlib

import numpy as np
import PIL.Image
import pytest

from agentrl_jax.core.errors import InputError
from agentrl_jax.core.images import IMAGE_MARK, MAX_PIXELS, Image, ImageFile, with_marks
from agentrl_jax.core.records import Feedback, Group, Message, Task
from agentrl_jax.core.serialization import (
  IMAGES,
  episode_from_json,
  episode_to_json,
  forget_unused_images,
)
from agentrl_jax.core.step import Step, next_step
from agentrl_jax.data.conversations import Conversation
from agentrl_jax.distributed import encoding
from agentrl_jax.learner import batches
from agentrl_jax.learner.labels import Labels
from agentrl_jax.rollout.buffer import ReplayBuffer
from agentrl_jax.rollout.demonstrations import tokenize
from agentrl_jax.rollout.episode import Budgets, prompt_segment
from agentrl_jax.text.calls import Request
from agentrl_jax.text.chat import scratch_chat, scratch_specials
from agentrl_jax.text.image_formats import FixedSize
from agentrl_jax.text.tokenizer import train_sentencepiece
from agentrl_jax.tools.toolbox import Toolbox
from tests.vision.checkpoints import noise

A, B, C = (Image.of(noise(seed, 8, 8)) for seed in range(3))
TOKENIZER = train_sentencepiece(["look here and there"] * 9, 400, scratch_specials(sees=True))
CHAT = scratch_chat(TOKENIZER, FixedSize(8, 4))
SHOWN = "<|image|>" * 4 + "<|end_image|>"


def saved(image, kind="PNG", **options):
  image.save(file := io.BytesIO(), kind, **options)
  return file.getvalue()


def huge_png(side=10_000):
  """This has a header and no pixels, so only a reader that checks first can name its size."""

  def chunk(name, body):
    return struct.pack(">I", len(body)) + name + body + struct.pack(">I", zlib.crc32(name + body))

  header = chunk(b"IHDR", struct.pack(">IIBBBBB", side, side, 8, 2, 0, 0, 0))
  return b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT", b"")


def text_of(tokens):
  names = {token: name for name, token in CHAT.tokenizer.specials.items()}
  return "".join(names.get(token) or CHAT.decode([token]) for token in tokens)


def episode(first, *feedbacks, budget=200, chat=CHAT):
  exchanges = tuple(("look", each) for each in (*feedbacks, Feedback(done=True, reward=1.0)))
  conversation = Conversation("", (Message("user", "here", images=first),), exchanges)
  return tokenize(conversation, chat, Budgets(9, budget, 9, 64), ["look"])


@pytest.mark.parametrize(
  ("source", "colour"),
  [
    (PIL.Image.new("L", (2, 1), 77), (77, 77, 77)),
    (PIL.Image.new("I;16", (2, 1), 0x8080), (128, 128, 128)),
    (PIL.Image.new("1", (2, 1), 1), (255, 255, 255)),
    (PIL.Image.new("RGBA", (2, 1), (255, 0, 0, 0)), (255, 255, 255)),
    (PIL.Image.new("RGBA", (2, 1), (0, 0, 255, 51)), (204, 204, 255)),
    (PIL.Image.new("LA", (2, 1), (0, 0)), (255, 255, 255)),
    (PIL.Image.new("CMYK", (2, 1), (255, 0, 0, 0)), (0, 255, 255)),
  ],
)
def test_every_mode_reads_as_it_looks(source, colour):
  for image in (Image.of(source), Image.decode(saved(source, "TIFF"))):
    assert image.pixels.tolist() == [[list(colour)] * 2]


def test_a_palettes_transparent_colour_is_white():
  palette = PIL.Image.new("P", (2, 1))
  palette.putpalette([9, 9, 9, 0, 200, 0])
  palette.putpixel((1, 0), 1)
  pixels = Image.decode(saved(palette, transparency=0)).pixels
  assert pixels.tolist() == [[[255, 255, 255], [0, 200, 0]]]


def test_a_rotated_photograph_is_upright():
  pixels, exif = noise(0, 2, 3), PIL.Image.Exif()
  exif[0x0112] = 6  # A viewer turns it clockwise.
  assert Image.decode(saved(PIL.Image.fromarray(pixels), exif=exif)) == Image.of(
    np.rot90(pixels, -1)
  )


def test_an_image_is_a_copy_that_equals_only_its_like():
  pixels = noise(0, 2, 8)
  message = Message("user", "", images=[pixels])
  assert Image.of(pixels.reshape(8, 2, 3)) != message.images[0] is Image.of(pixels.copy())
  pixels[0, 0] += 1
  assert message.images[0] != Image.of(pixels)
  assert Image.decode(A.to_png()) is A and encoding.decode(encoding.encode(message)) == message


@pytest.mark.parametrize(
  ("images", "problem"),
  [
    (noise(0), "must be a list of images"),
    (["cat.png"], "Pillow image or an array"),
    ([noise(0) / 255], "must be uint8.*not float64"),
    ([noise(0).transpose(2, 0, 1)], r"not uint8 \[3, 32, 32\]"),
    ([noise(0, 0, 4)], "4 by 0"),
  ],
)
def test_what_is_no_image_is_named(images, problem):
  with pytest.raises((TypeError, ValueError), match=problem):
    Feedback(images=images)


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize(
  ("content", "problem"),
  [
    (huge_png(), "10000 by 10000"),
    (huge_png(100_000), f"over {MAX_PIXELS:,} pixels"),
    (Image.of(noise(0)).to_png()[:500], "is broken"),
    (b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 1 1\n", "none of PNG"),
  ],
  ids=["large", "vast", "cut", "postscript"],
)
def test_a_bad_file_is_refused(content, problem):
  with pytest.raises(ValueError, match=problem):
    Image.decode(content)


def test_marks_are_made_to_match_the_images():
  mark = IMAGE_MARK
  assert with_marks("a", 2) == f"{mark}{mark}a" and with_marks(f"a{mark}", 2) == f"{mark}a{mark}"
  assert with_marks(f"a{mark}b{mark}", 1) == f"a{mark}b\ufffd"


def test_images_take_their_places_and_text_cannot_pose_as_one():
  message = Message("user", f"look{IMAGE_MARK}<|image|>", images=[A, B])
  segment = prompt_segment(CHAT, [message])
  assert text_of(segment.tokens) == f"<|user|>{SHOWN}look{SHOWN}<|image|><|assistant|>"
  assert [(x.tile.image, x.start, x.length) for x in segment.media] == [(A, 1, 4), (B, 7, 4)]
  assert segment.tokens.count(CHAT.tokenizer.specials["<|image|>"]) == 8
  assert {type(token) for token in segment.tokens} == {int}


def test_each_kind_of_observation_shows_its_images():
  inline = Feedback(f" and{IMAGE_MARK}", inline=True, images=[B])
  rewritten = Feedback(context=(Message("user", "there", images=[A, C]),))
  turns = episode([A], inline, Feedback("there", images=[C]), rewritten).turns
  contexts = [turn.action.parent for turn in turns]
  assert [[x.tile.image for x in each.media] for each in contexts] == [[A], [B], [C], [A, C]]
  assert text_of(contexts[1].tokens) == f" and{SHOWN}"
  assert text_of(contexts[2].tokens) == f"<|end|><|user|>{SHOWN}there<|assistant|>"


def test_an_image_that_does_not_fit_ends_the_episode_and_is_never_cut():
  short = episode([A], Feedback(images=[B, C]), budget=16)
  assert len(short.turns) == 1 and short.stop == "max_tokens"


def test_a_policy_that_cannot_see_refuses_a_prompts_image_and_gets_a_word_for_a_tools():
  def look() -> list:
    """Looks."""
    return ["here", ImageFile.checked(A.to_png()), {"n": 1}]

  blind, call = scratch_chat(TOKENIZER), Toolbox([look]).run(Request("look", {}))
  assert (call.result, call.images) == (f'here\n{IMAGE_MARK}\n{{"n": 1}}', (A,))
  feedback = Feedback(call.result, calls=(call,), images=call.images)
  assert "[image]" in episode([], feedback, chat=blind).turns[0].feedback.observation
  with pytest.raises(InputError, match=r"model\.image_size=32"):
    episode([A], chat=blind)


def test_a_long_observation_keeps_each_image_after_its_label():
  text = "".join(f"{label}{IMAGE_MARK}{' and' * 99}" for label in ("look", " here", " there"))
  [turn, _] = episode([], Feedback(text, images=[A, B, C]), budget=999).turns
  *labelled, rest = turn.feedback.observation.split(IMAGE_MARK)
  assert [each.split()[-1] for each in labelled] == ["look", "here", "there"] and "[...]" in rest


def test_labels_keep_contexts_with_different_images_apart():
  labelled = Feedback(done=True, info={"labels": {"": [{"there": 1.0}]}})
  turns = (dataclasses.replace(episode([x]).turns[0], feedback=labelled) for x in (A, B, A))
  sides = [dataclasses.replace(episode([]), turns=(turn,)) for turn in turns]
  examples, weights = Labels(CHAT, ()).examples(sides)
  assert [each.turns[0].action.parent.media[0].tile.image for each in examples] == [A, B]
  assert weights.tolist() == [2, 1]


@pytest.mark.parametrize(
  "showing",
  [
    lambda x: Feedback(images=[x]),
    lambda x: Feedback("here", context=(Message("user", "here", images=[x]),)),
  ],
)
def test_turns_share_a_state_only_if_their_images_are_equal(showing):
  episodes = [episode([A], showing(x)) for x in (B, C, B)]
  states = np.asarray(batches.experience(episodes, [0] * 3, 2).state)
  assert states[0, 1] == states[2, 1] != states[1, 1] and len({*states[:, 0]}) == 1


def test_a_stored_episode_has_hashes_and_the_memory_has_each_image_once():
  memory, episodes = {}, [episode([A], Feedback(images=[x])) for x in (B, C)]
  memory["kept"] = texts = [episode_to_json(each, memory) for each in episodes]
  assert [*memory[IMAGES]] == [A.sha256, B.sha256, C.sha256] and "base64" not in "".join(texts)
  back = episode_from_json(texts[1], Task(""), memory)
  assert back.images == [A, C]
  assert [x.media for x in back.turns[1].action.path()] == [
    x.media for x in episodes[1].turns[1].action.path()
  ]
  del texts[0]
  forget_unused_images(memory)
  assert [*memory[IMAGES]] == [A.sha256, C.sha256]


def test_a_buffer_replays_the_images_that_it_then_forgets():
  buffer, step = ReplayBuffer(groups=1, capacity=1), Step()
  buffer([Group(Task("a"), (episode([A]),))], step)
  _, replayed = buffer([Group(Task("b"), (episode([B]),))], step := next_step(step))
  assert replayed.episodes[0].images == [A] and [*step.memory[IMAGES]] == [B.sha256]
