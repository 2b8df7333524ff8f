"""This test compares SmolVLM-256M-Instruct with transformers, on a photograph and a logo.

It downloads 0.5 GB. `pytest -s -n0 -m slow -k smolvlm_256m` prints the errors.
"""

import huggingface_hub
import jax
import numpy as np
import PIL.Image
import pytest

from agentrl_jax.core.images import Image
from agentrl_jax.core.records import Message
from agentrl_jax.models.decoder import Decoder
from agentrl_jax.models.huggingface import reading
from agentrl_jax.models.huggingface.writing import write_model
from agentrl_jax.models.sharding import make_mesh
from agentrl_jax.rollout.episode import prompt_segment
from tests.vision import checkpoints
from tests.vision.test_pretrained import expected, learner_for

NAME = "HuggingFaceTB/SmolVLM-256M-Instruct"
pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def source():
  try:
    return huggingface_hub.snapshot_download(NAME, allow_patterns=["*.json", "model.safetensors"])
  except Exception as error:
    pytest.skip(f"cannot download {NAME}: {type(error).__name__}")


def processor_of(transformers, folder, **sizes):
  images = transformers.Idefics3ImageProcessorPil.from_pretrained(folder, **sizes)
  tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
  return transformers.Idefics3Processor(images, tokenizer, 64, tokenizer.chat_template)


@pytest.mark.ci
@pytest.mark.parametrize("size", [0, 512, 1024])
@pytest.mark.parametrize("file", [checkpoints.PHOTOGRAPH, checkpoints.LOGO])
def test_its_tokens_and_pixels_are_the_processors(transformers, source, file, size):
  architecture, chat = reading.describe(source, image_size=size)
  theirs = processor_of(transformers, source, size={"longest_edge": size or 2048})
  content = [{"type": "image"}, {"type": "text", "text": "What is this?"}]
  text = theirs.apply_chat_template(
    [{"role": "user", "content": content}], add_generation_prompt=True
  )
  inputs = theirs(text=text, images=[PIL.Image.open(file)], return_tensors="np")
  image = Image.decode(file.read_bytes())
  segment = prompt_segment(chat, [Message("user", "What is this?", images=[image])])
  assert list(segment.tokens) == inputs["input_ids"][0].tolist()
  pixels = np.array([architecture.tower.images.pixels(media.tile) for media in segment.media])
  np.testing.assert_allclose(
    pixels.transpose(0, 3, 1, 2) / 127.5 - 1, inputs["pixel_values"][0], atol=1e-6
  )


@pytest.mark.parametrize(("size", "tiles"), [pytest.param(512, 2, marks=pytest.mark.ci), (1024, 8)])
def test_smolvlm_256m_and_its_export_match_transformers(
  transformers,
  source,
  tmp_path,
  optimized,
  size,
  tiles,
):
  import torch

  architecture, chat = reading.describe(source, image_size=size)
  params = reading.load_params(source, decoder := Decoder(architecture, "float32", make_mesh()))
  photograph, logo = (
    Image.decode(x.read_bytes()) for x in (checkpoints.PHOTOGRAPH, checkpoints.LOGO)
  )
  engine = checkpoints.engine_for(decoder, params, chat, 1024)
  episodes = checkpoints.sampled(
    engine, chat, [[Message("user", "Who?", images=[photograph])]], [logo]
  )
  assert sum(len(x.media) for x in episodes[0].turns[-1].action.path()) == tiles
  packed = learner_for(decoder).score(params, episodes).logprobs

  write_model(tmp_path, decoder, jax.device_get(params), chat, source, "float32")
  model = transformers.AutoModelForImageTextToText.from_pretrained(tmp_path, dtype=torch.float32)
  original = transformers.AutoModelForImageTextToText.from_pretrained(source, dtype=torch.float32)
  pairs = zip(model.state_dict().values(), original.state_dict().values(), strict=True)
  assert all(torch.equal(*pair) for pair in pairs)
  # Some versions of transformers round the patches' positions wrongly in float32.
  seen, positions = [], model.model.vision_model.embeddings.position_embedding
  positions.register_forward_pre_hook(lambda _, ids: seen.append(ids) or torch.arange(1024))
  with torch.no_grad():
    theirs = expected(model, processor_of(transformers, tmp_path).image_processor, episodes, chat)
  errors = [np.abs(x - theirs).max() for x in (checkpoints.sampler_logprobs(episodes), packed)]
  print(f"\n{tiles} tiles: the cache is within {errors[0]:.1e}, and a packed row {errors[1]:.1e}.")
  assert seen and max(errors) < 1e-4
