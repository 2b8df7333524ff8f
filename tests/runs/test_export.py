"""Runs under LoRA, and what `agentrl export` makes of runs."""

import json

import jax
import numpy as np
import pytest
import safetensors

import agentrl_jax
from agentrl_jax import InputError, cli
from agentrl_jax.core.records import Message
from agentrl_jax.learner.optimizer import abstract_trained
from agentrl_jax.models import lora
from agentrl_jax.models.huggingface import reading, writing
from agentrl_jax.runs.checkpoints import Checkpoints
from agentrl_jax.text.chat import scratch_chat
from tests import support
from tests.support import smoke


def adapting(source, steps):
  config = smoke(
    f"model.source={source} lora.rank=2 lora.alpha=6 loss.kl_coef=0.1 env.instructions=false"
    f" cold_start.steps=2 rollout.max_turns=2 rollout.max_turn_tokens=4 eval.tasks=2 steps={steps}"
    " optimizer.learning_rate=0.05"
  )
  config.reward.terms = {"length": lambda episode: len(episode.turns[0].text)}
  return config


@pytest.fixture(scope="module")
def adapted(tmp_path_factory):
  source, workdir = tmp_path_factory.mktemp("source"), tmp_path_factory.mktemp("run")
  support.write_llama(source)
  return source, workdir, agentrl_jax.train(adapting(source, 3), workdir)


@pytest.fixture(autouse=True)
def keep_the_environment(monkeypatch):
  monkeypatch.setenv("JAX_PLATFORMS", "cpu")


def test_lora_saves_only_adapters_and_resumes_exactly(adapted, tmp_path):
  source, workdir, summary = adapted
  manifest = json.loads((workdir / "checkpoints/3/manifest.json").read_text())
  assert all("_lora_" in name or "value_" in name for name in manifest["params"]["arrays"])
  rows = support.read_rows(workdir / "metrics.jsonl")
  assert rows[0]["kl"] < 1e-8 and rows[-1]["kl"] > 1e-3 and rows[-1]["logprob_gap"] < 1e-4
  agentrl_jax.train(adapting(source, 1), tmp_path)
  assert agentrl_jax.train(adapting(source, 3), tmp_path) == summary


def test_adapters_are_not_put_on_another_base(tmp_path):
  support.write_llama(tmp_path)
  agentrl_jax.train(adapting(tmp_path, 0), tmp_path / "run")
  support.write_llama(tmp_path, seed=1)
  with pytest.raises(InputError, match="not those that the adapters"):
    agentrl_jax.train(adapting(tmp_path, 1), tmp_path / "run")


def test_an_export_has_lora_merged(adapted, tmp_path, monkeypatch):
  monkeypatch.setattr(writing, "SHARD_BYTES", 20_000)
  source, workdir, _ = adapted
  assert cli.main(["export", str(workdir), f"--out={tmp_path}"]) == 0
  decoder = support.decoder(lora_rank=2, lora_scale=3.0)
  adapters = Checkpoints(workdir / "checkpoints", 1).restore_params(3, abstract_trained(decoder))
  base, merged = (reading.load_params(str(path), support.decoder()) for path in (source, tmp_path))
  trained = lora.join(adapters, lora.split(decoder, base)[1])
  text = [1], list(range(40))
  expected = support.plain_logprobs(trained, *text, decoder=decoder)
  np.testing.assert_allclose(support.plain_logprobs(merged, *text), expected, atol=1e-4)
  assert np.abs(support.plain_logprobs(base, *text) - expected).max() > 0.1
  files = list(tmp_path.glob("*.safetensors"))
  assert len(files) > 1
  assert all(safetensors.safe_open(f, "numpy").metadata() == {"format": "pt"} for f in files)


def test_an_adapter_is_exported_alone(adapted, tmp_path):
  source, workdir, _ = adapted
  assert cli.main(["export", str(workdir), "--adapter", f"--out={tmp_path}"]) == 0
  config = json.loads((tmp_path / "adapter_config.json").read_text())
  assert (config["r"], config["lora_alpha"]) == (2, 6)
  assert config["base_model_name_or_path"] == str(source)
  file = safetensors.safe_open(tmp_path / "adapter_model.safetensors", "numpy")
  b = file.get_tensor("base_model.model.model.layers.1.mlp.up_proj.lora_B.weight")
  assert len(file.keys()) == 2 * 7 * 2 and b.shape == (24, 2) and b.any()


def test_an_export_overwrites_nothing_and_names_the_steps(adapted, tmp_path, capsys):
  source, workdir, _ = adapted
  for arguments, message in [
    ([workdir, f"--out={source}"], "not an empty folder"),
    ([workdir, "--step=1"], "Choose from [0, 3]"),
    ([tmp_path], "There is no run in"),
  ]:
    assert cli.main(["export", *map(str, arguments)]) == 2
    assert message in capsys.readouterr().err


def test_a_policy_from_scratch_loads_in_transformers(transformers, tmp_path):
  agentrl_jax.train(smoke("steps=0"), tmp_path)
  assert cli.main(["export", str(tmp_path)]) == 0
  folder, chat = tmp_path / "export", scratch_chat((tmp_path / "tokenizer.model").read_bytes())
  tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
  for text in ("who is the boss of ada ?", " <search> rivalboss 12 </search>\n\né  ☃"):
    tokens = chat.prompt([Message("user", text)])
    theirs = tokenizer.apply_chat_template(
      [{"role": "user", "content": text}], add_generation_prompt=True
    )
    assert (
      theirs["input_ids"] == tokens and tokenizer.decode(tokens, skip_special_tokens=True) == text
    )

  architecture, reloaded = reading.describe(str(folder))
  assert (
    reloaded.prompt([Message("user", text)]) == tokens and reloaded.end_tokens == chat.end_tokens
  )
  scratch = support.parts_of(smoke()).model.scratch
  decoder = support.decoder(architecture=scratch.architecture(architecture.token_count))
  params = Checkpoints(tmp_path / "checkpoints", 1).restore_params(0, abstract_trained(decoder))
  model = transformers.AutoModelForCausalLM.from_pretrained(folder)
  assert support.differences(decoder, jax.device_get(params), model, tokens).max() < 1e-4
  assert model.generation_config.eos_token_id == [chat.end_token]
