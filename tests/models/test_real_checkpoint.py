"""This test compares SmolLM2-360M-Instruct with transformers and PEFT. It downloads 0.7 GB.

`pytest -s -n0 -m slow -k 360m` prints the errors.
"""

import dataclasses

import huggingface_hub
import jax
import numpy as np
import pytest

from agentrl_jax.core.records import Message
from agentrl_jax.core.sampling import Sampling
from agentrl_jax.inference.engine_config import EngineConfig, stop_compiler
from agentrl_jax.inference.paged import PagedEngine
from agentrl_jax.models import lora
from agentrl_jax.models.huggingface.adapter import write_adapter
from agentrl_jax.models.huggingface.writing import write_model
from tests import support
from tests.inference import test_paged
from tests.learner.test_update import make_learner
from tests.models.test_huggingface import load

NAME = "HuggingFaceTB/SmolLM2-360M-Instruct"


def conversations(decoder, params, chat):
  """It samples two replies to one prompt, and after each a reply to a second message."""
  engine = PagedEngine(EngineConfig(decoder, stop_compiler(decoder, chat.pieces), 128, 2, 0))
  engine.load(params, version=0)
  prompt = chat.prompt([Message("user", "Natalia sold 48 clips, then half as many. How many?")])
  follow_up = chat.follow_up("Merci ! Et en juin, à 1,5 fois plus ?", closed=False)
  firsts = test_paged.finish(engine, [test_paged.ask(engine, prompt, seed) for seed in (0, 1)])
  requests = [test_paged.ask(engine, follow_up, 2, parent=first) for first in firsts]
  pairs = list(zip(firsts, test_paged.finish(engine, requests), strict=True))
  episodes = [support.episode(prompt, a.tokens, follow_up, b.tokens) for a, b in pairs]
  return episodes, np.array([[*a.logprobs, *b.logprobs] for a, b in pairs])


def scored_by(model, episodes):
  import torch

  rows = []
  for actions in ([turn.action for turn in episode.turns] for episode in episodes):
    tokens = actions[-1].all_tokens()
    with torch.no_grad():
      logprobs = model(torch.tensor([tokens])).logits[0].log_softmax(-1).numpy()
    spans = (range(len(x.parent.all_tokens()), len(x.all_tokens())) for x in actions)
    rows.append([logprobs[place - 1, tokens[place]] for span in spans for place in span])
  return np.array(rows)


@pytest.mark.slow
def test_smollm2_360m_matches_transformers_and_peft(transformers, tmp_path, optimized):
  peft = pytest.importorskip("peft", reason="needs the parity extra")
  try:
    patterns = ["*config.json", "tokenizer.json", "model.safetensors"]
    huggingface_hub.snapshot_download(NAME, allow_patterns=patterns)
  except Exception as error:
    pytest.skip(f"cannot download {NAME}: {type(error).__name__}")
  plain, base, chat = load(NAME)
  decoder, rng = dataclasses.replace(plain, lora_rank=4, lora_scale=2.0), np.random.default_rng(0)
  new = lora.join(lora.init_adapters(decoder, jax.random.key(0)), base)
  sides = {name: x for name, x in new["layers"].items() if name.endswith("_lora_b")}
  sides = {name: x + rng.normal(0, 0.02, x.shape).astype("f4") for name, x in sides.items()}
  adapted = lora.join({"layers": sides}, new)
  learner = make_learner(decoder=decoder, sampling=Sampling(), batch_size=2)

  def errors_of(params, models):
    episodes, cached = conversations(decoder, params, chat)
    packed = learner.score(params, episodes).logprobs[:, : cached.shape[1]]
    for name, model in models.items():
      expected = scored_by(model(), episodes)
      errors = [np.abs(each - expected).max() for each in (cached, packed)]
      print("{}: {:.1e} cached, {:.1e} packed".format(name, *errors))
      yield name, errors

  def pretrained(source=NAME):
    return transformers.AutoModelForCausalLM.from_pretrained(source, dtype="float32")

  for folder in (export := tmp_path / "export"), (adapter := tmp_path / "adapter"):
    folder.mkdir()
  write_model(export, decoder, jax.device_get(adapted), chat, NAME, "float32")
  write_adapter(adapter, decoder, jax.device_get(adapted), NAME, "float32")
  models = {
    "export": lambda: pretrained(export),
    "adapter": lambda: peft.PeftModel.from_pretrained(pretrained(), adapter),
    "without the adapter": pretrained,
  }
  errors = dict([*errors_of(new, {"pretrained": pretrained}), *errors_of(adapted, models)])
  assert min(errors.pop("without the adapter")) > 0.01
  assert np.max(list(errors.values())) < 1e-4
