"""The work of the benchmark with images. It uses the standard library and Pillow alone."""

import random

import PIL.Image

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
QUESTION = "Describe this picture in detail."
SIDE = 512  # Each image is one tile. The tower and its connector are frozen.
PROMPTS, GROUP_SIZE, REPLY_TOKENS = 2, 8, 32


def image(number: int) -> PIL.Image.Image:
  """Every prompt of every step has a new image, so that no cache outlasts a step."""
  small = PIL.Image.frombytes("RGB", (8, 8), random.Random(number).randbytes(8 * 8 * 3))
  return small.resize((SIDE, SIDE), PIL.Image.Resampling.BICUBIC)
