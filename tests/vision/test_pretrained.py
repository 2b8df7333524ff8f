"""These tests compare SmolVLM and Qwen2.5-VL with transformers, on small random checkpoints."""

import dataclasses
import json

import jax
import numpy as np
import PIL.Image
import pytest
from flax.traverse_util import flatten_dict

import agentrl_jax
from agentrl_jax.core.errors import InputError
from agentrl_jax.core.images import IMAGE_MARK, Image, Tile
from agentrl_jax.core.records import Message
from agentrl_jax.learner.gradients import LossInputs
from agentrl_jax.learner.update import Batch
from agentrl_jax.models import lora
from agentrl_jax.models.decoder import Decoder
from agentrl_jax.models.huggingface import names, reading
from agentrl_jax.models.huggingface.adapter import write_adapter
from agentrl_jax.models.huggingface.writing import write_model
from agentrl_jax.models.sharding import make_mesh
from agentrl_jax.models.vision.features import FeatureCache
from agentrl_jax.rollout.episode import Budgets
from agentrl_jax.runs import exporting, saved
from agentrl_jax.text.image_formats import DynamicResolution, Tiled
from agentrl_jax.training.cold_start import supervised
from tests import support
from tests.learner.test_update import make_learner
from tests.vision import checkpoints
from tests.vision.checkpoints import noise

PROMPTS = [
  [Message("user", "What is it?", images=[noise(1, 50, 23)])],
  [Message("user", "What is it?", images=[noise(2, 50, 23)])],
  [
    Message("user", f"Is{IMAGE_MARK}like {IMAGE_MARK}?", images=[noise(3, 9, 30), noise(4, 70, 70)])
  ],
]
LATER = [Image.of(noise(5, 24, 40))]


@pytest.fixture(scope="module", params=["idefics3", "qwen"])
def checkpoint(request, transformers, tmp_path_factory):
  folder = tmp_path_factory.mktemp(request.param)
  return str(folder), *checkpoints.write(transformers, request.param, folder)


def load(source, mesh=(1, 1, 1), **settings):
  architecture, chat = reading.describe(source)
  decoder = Decoder(architecture, "float32", make_mesh(*mesh), **settings)
  return decoder, reading.load_params(source, decoder), chat


def learner_for(decoder):
  return supervised(make_learner(decoder=decoder), 4, Budgets(2, 320, 5, 16, 10))


def expected(model, processor, episodes, chat):
  rows = (checkpoints.logprobs_by(model, processor, e, len(chat.pieces)) for e in episodes)
  return np.array([row.detach().numpy() for row in rows])


@pytest.fixture(scope="module")
def episodes(checkpoint):
  decoder, params, chat = load(checkpoint[0])
  return checkpoints.sampled(checkpoints.engine_for(decoder, params, chat), chat, PROMPTS, LATER)


@pytest.mark.parametrize("train_tower", [False, True])
def test_the_cache_and_packed_rows_match_transformers(checkpoint, episodes, train_tower):
  decoder, params, chat = load(checkpoint[0], train_tower=train_tower)
  theirs = expected(*checkpoint[1:], episodes, chat)
  np.testing.assert_allclose(checkpoints.sampler_logprobs(episodes), theirs, atol=1e-4)
  np.testing.assert_allclose(
    learner_for(decoder).score(params, episodes).logprobs, theirs, atol=1e-4
  )


@pytest.mark.parametrize("mesh", [(1, 1, 1), pytest.param((1, 2, 2), marks=pytest.mark.slow)])
def test_a_trained_towers_gradient_matches_transformers(checkpoint, episodes, mesh):
  (source, model, processor), count = checkpoint, len(episodes)
  decoder, params, chat = load(source, mesh, train_tower=True)
  batch = Batch(episodes, LossInputs(), np.ones((count, 10), bool))
  ours = flatten_dict(learner_for(decoder).gradient(params, batch, np.arange(count))[0], sep="/")
  model.zero_grad()
  for episode in episodes:
    (
      -checkpoints.logprobs_by(model, processor, episode, len(chat.pieces)).mean() / count
    ).backward()
  theirs = {names.unnested(name): x.grad for name, x in model.named_parameters()}
  tower = {k: x for k, x in names.tensor_names(decoder.architecture).items() if "vision" in k}
  for name, pattern in tower.items():
    for place, own in names.stored_tensors(decoder.architecture, name, pattern).items():
      np.testing.assert_allclose(np.asarray(ours[name])[place], theirs[own], atol=2e-5, err_msg=own)
  assert np.abs(ours["vision/patch"]).max() > 1e-3


def test_a_frozen_tower_reads_each_tile_once_for_the_sampler_and_the_learner(checkpoint):
  decoder, params, chat = load(checkpoint[0])
  engine = checkpoints.engine_for(decoder, params, chat)
  episodes = checkpoints.sampled(engine, chat, [PROMPTS[0]] * 3, LATER)
  tiles = {x.tile for segment in episodes[0].turns[-1].action.path() for x in segment.media}
  batch = Batch(episodes, LossInputs(), np.ones((3, 10), bool))
  gradient, _ = learner_for(decoder).gradient(params, batch, np.arange(3))
  assert FeatureCache.of(decoder, params).encoded == len(tiles) and "vision" not in gradient
  assert FeatureCache.of(decoder, load(checkpoint[0])[1]).encoded == 0


def test_an_export_and_an_adapter_load_in_transformers(
  transformers, checkpoint, episodes, tmp_path
):
  peft, (source, _, processor) = pytest.importorskip("peft"), checkpoint
  plain, base, chat = load(source)
  decoder = dataclasses.replace(plain, lora_rank=2)
  adapters = lora.split(decoder, support.random_params(decoder))[0]
  adapters["layers"].pop("value_bias", None)
  params = jax.device_get(lora.join(adapters, base))
  ours = learner_for(decoder).score(jax.device_put(params), episodes).logprobs
  assert np.abs(ours - checkpoints.sampler_logprobs(episodes)).max() > 0.01
  for name in ("whole", "adapter"):
    (tmp_path / name).mkdir()
  write_model(tmp_path / "whole", decoder, params, chat, source, "float32")
  write_adapter(tmp_path / "adapter", decoder, params, source, "float32")
  auto = transformers.AutoModelForImageTextToText
  whole, report = auto.from_pretrained(tmp_path / "whole", output_loading_info=True)
  assert not any(report.values())
  adapted = peft.PeftModel.from_pretrained(auto.from_pretrained(source), tmp_path / "adapter")
  for model in (whole, adapted):
    np.testing.assert_allclose(ours, expected(model, processor, episodes, chat), atol=1e-4)
  assert reading.describe(str(tmp_path / "whole"))[0] == plain.architecture


@pytest.mark.slow
@pytest.mark.parametrize(
  "settings", ["", pytest.param("lora.rank=2 model.train_tower=true", marks=pytest.mark.ci)]
)
def test_a_run_trains_resumes_and_exports(checkpoint, tmp_path, settings):
  def train(folder, steps, more=""):
    config = support.smoke(
      f"model.source={checkpoint[0]} env.name=click env.instructions=false model.image_size=32 "
      f"rollout.max_tokens=96 rollout.max_turns=1 loss.entropy_coef=0.1 steps={steps} "
      f"{settings} {more}"
    )
    return agentrl_jax.train(config, tmp_path / folder)["params_sha256"]

  train("broken", 1)
  assert train("broken", 2) == train("whole", 2)
  if settings:
    with pytest.raises(InputError, match="trained its tower"):
      train("next", f"1 model.source={tmp_path / 'whole'}", "model.train_tower=false")
  exporting.export(tmp_path / "whole", tmp_path / "out", 2, "float32")
  before, (decoder, after, _) = load(checkpoint[0])[1], load(str(tmp_path / "out"))
  assert np.array_equal(before["vision"]["patch"], after["vision"]["patch"]) == (not settings)
  assert not np.array_equal(before["layers"]["up"], after["layers"]["up"])
  assert decoder.architecture == saved.load_policy(tmp_path / "whole", 2).decoder.architecture


SIZES = [(1, 1), (3, 500), (33, 32), (511, 513), (600, 512), (97, 1031), (1200, 1199), (640, 480)]


@pytest.mark.parametrize(("longest", "splits"), [(64, True), (200, True), (32, True), (96, False)])
def test_tiles_are_those_of_transformers(transformers, longest, splits):
  sizes = {"size": {"longest_edge": longest}, "max_image_size": {"longest_edge": 32}}
  theirs = transformers.Idefics3ImageProcessorPil(**sizes, do_image_splitting=splits)
  ours = Tiled(longest, 32, 2, splits)
  for image in (Image.of(noise(0, *size)) for size in SIZES):
    [tiles] = theirs([[image.to_pillow()]], do_normalize=False, do_rescale=False)["pixel_values"]
    assert ours.markup(image).count("<image>") == len(tiles)
    for number, tile in enumerate(tiles):
      np.testing.assert_array_equal(ours.pixels(Tile(image, number)).transpose(2, 0, 1), tile)


def test_a_dynamic_resolution_is_that_of_transformers(transformers):
  from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize

  for size in SIZES:
    grid = DynamicResolution(28, 56 * 56, 400 * 400).grid(Image.of(PIL.Image.new("L", size[::-1])))
    assert tuple(28 * n for n in grid) == smart_resize(*size, 28, 56 * 56, 400 * 400)


def test_an_older_qwen_config_is_read_alike(transformers, tmp_path):
  checkpoints.write(transformers, "qwen", tmp_path)
  new, config = (
    reading.describe(str(tmp_path))[0],
    json.loads((tmp_path / "config.json").read_text()),
  )
  text = config.pop("text_config")
  rope = {"rope_theta": 100.0, "rope_scaling": {"type": "mrope", "mrope_section": [1, 1, 2]}}
  del text["rope_parameters"]
  (tmp_path / "config.json").write_text(json.dumps(text | config | rope))
  assert reading.describe(str(tmp_path))[0] == new


def test_settings_for_a_tower_are_refused_for_a_text_model(tmp_path):
  support.write_llama(tmp_path)
  for key in ("model.image_size=32", "model.train_tower=true"):
    with pytest.raises(InputError, match="reads only text"):
      support.parts_of(support.smoke(f"model.source={tmp_path} {key}")).model.describe(None)
