import json

import jax
import numpy as np
import pytest
import safetensors.numpy

from agentrl_jax.errors import InputError
from agentrl_jax.models import huggingface, transformer
from agentrl_jax.models.architecture import Rotary
from agentrl_jax.models.attention import TreeMask
from agentrl_jax.models.distribution import Sampling, log_distribution
from agentrl_jax.records import Message
from tests import support

LLAMA3 = {
  "rope_type": "llama3",
  "factor": 8.0,
  "low_freq_factor": 1.0,
  "high_freq_factor": 4.0,
  "original_max_position_embeddings": 256,
}


def load(source):
  architecture, chat = huggingface.describe(str(source))
  decoder = support.decoder(architecture=architecture)
  return decoder, huggingface.load_params(str(source), decoder), chat


def compare_logprobs(decoder, params, model, tokens, first_position=0):
  import torch

  length, count = len(tokens), decoder.architecture.token_count
  tokens = np.pad(tokens, (0, -length % 64))[None]
  positions = np.arange(tokens.size)[None] + first_position

  @jax.jit
  def ours(params):
    mask = TreeMask(np.full(tokens.shape, tokens.size))
    hidden, _ = transformer.forward(decoder, params, tokens, positions, mask)
    return log_distribution(hidden[0], transformer.output_table(params), count, Sampling())

  with torch.no_grad():
    logits = model(torch.tensor(tokens), position_ids=torch.tensor(positions)).logits
  theirs = logits[0, :length, :count].log_softmax(-1).numpy()
  return np.abs(np.asarray(ours(params))[:length, :count] - theirs)


def test_smollm2_matches_transformers(transformers, smollm):
  decoder, params, chat = load(smollm)
  messages = [
    Message("user", "Natalia sold 48 clips in April and half as many in May. How many in all?"),
    Message("assistant", "In May she sold 48/2 = 24, so 72 in all."),
    Message("user", "Merci ! Et en juin, à 1,5 fois plus ?"),
  ]
  tokens = chat.prompt(messages[:1]) + chat.tokenizer.encode(messages[1].content)
  tokens += chat.follow_up(messages[2].content, closed=False)
  expected = transformers.AutoTokenizer.from_pretrained(smollm).apply_chat_template(
    [vars(message) for message in messages], add_generation_prompt=True
  )
  assert tokens == expected["input_ids"]

  model = transformers.AutoModelForCausalLM.from_pretrained(smollm, dtype="float32")
  errors = compare_logprobs(decoder, params, model, tokens)
  of_text = errors[np.arange(len(tokens) - 1), tokens[1:]]
  print(f"largest error: {of_text.max():.1e} on the text, {errors.max():.1e} on any token")
  assert of_text.max() < 1e-4


@pytest.mark.parametrize(
  ("rope", "tied"),
  [
    ({"rope_type": "default"}, True),
    (LLAMA3, False),
    ({"rope_type": "linear", "factor": 4.0}, True),
  ],
)
def test_random_llamas_match_transformers_at_long_positions(transformers, tmp_path, rope, tied):
  transformers.set_seed(0)
  config = transformers.LlamaConfig(
    **support.LLAMA_SHAPE,
    tie_word_embeddings=tied,
    initializer_range=0.2,
    rope_parameters={**rope, "rope_theta": 500.0},
  )
  model = transformers.LlamaForCausalLM(config).bfloat16()
  model.save_pretrained(tmp_path, max_shard_size="10KB")
  support.write_tokenizer(tmp_path)
  decoder, params, _ = load(tmp_path)
  assert {str(leaf.dtype) for leaf in jax.tree.leaves(params)} == {"float32"}
  model = transformers.LlamaForCausalLM.from_pretrained(tmp_path, dtype="float32")
  tokens = np.random.default_rng(0).integers(0, 300, 100)
  assert compare_logprobs(decoder, params, model, tokens, first_position=1900).max() < 1e-4


def test_both_spellings_of_rotary_settings_and_every_end_token(tmp_path):
  expected = Rotary(500.0, 8.0, (256, 1.0, 4.0))
  for spelling in (
    {"rope_theta": 500.0, "rope_scaling": LLAMA3},
    {"rope_parameters": {**LLAMA3, "rope_theta": 500.0}},
  ):
    support.write_llama(tmp_path, **spelling)
    (tmp_path / "generation_config.json").write_text(json.dumps({"eos_token_id": [1, 106]}))
    architecture, chat = huggingface.describe(str(tmp_path))
    assert (architecture.rotary, chat.end_tokens) == (expected, {1, 2, 106})


@pytest.mark.parametrize(
  ("changes", "message"),
  [
    ({"model_type": "gpt2"}, "'gpt2' model"),
    ({"rope_scaling": {"type": "yarn"}}, "'yarn' is not supported"),
    ({"attention_bias": True}, "attention_bias"),
    ({"tie_word_embeddings": False}, "no tensor lm_head.weight"),
    ({"num_hidden_layers": 3}, "no tensor model.layers.2"),
    ({"intermediate_size": 8}, "config.json says"),
  ],
)
def test_checkpoints_that_would_load_wrongly_are_refused(tmp_path, changes, message):
  support.write_llama(tmp_path, **changes)
  with pytest.raises(InputError, match=message):
    load(tmp_path)


def test_weights_arrive_unchanged_and_a_torn_file_is_named(tmp_path):
  support.write_llama(tmp_path)
  file = tmp_path / "model.safetensors"
  saved = safetensors.numpy.load_file(file)["model.layers.1.mlp.down_proj.weight"]
  np.testing.assert_array_equal(load(tmp_path)[1]["layers"]["down"][1], saved)
  file.write_bytes(file.read_bytes()[:-100])
  with pytest.raises(InputError, match=r"cannot read .*model\.safetensors"):
    load(tmp_path)
