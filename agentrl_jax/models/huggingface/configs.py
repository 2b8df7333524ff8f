"""This module translates a config.json to an `Architecture`, and back."""

import dataclasses

from agentrl_jax.core.errors import InputError
from agentrl_jax.models.architecture import Architecture
from agentrl_jax.models.families import FAMILIES
from agentrl_jax.models.families.family import Json
from agentrl_jax.models.huggingface import rope, towers

_ONLY_SUPPORTED = {
  "attention_bias": False,
  "mlp_bias": False,
  "attn_logit_softcapping": None,
  "final_logit_softcapping": None,
  "use_bidirectional_attention": False,
  "hidden_activation": "gelu_pytorch_tanh",
}
# Of these types only the nested text model is read, whose settings give way to these outer ones.
_WITH_VISION = {"gemma3": ["eos_token_id"], "qwen3_5": ["eos_token_id", "tie_word_embeddings"]}


def text_config(config: Json) -> Json:
  """This returns the language model's part of a config.json, with defaults filled in.

  A model with a vision encoder nests that part beside the encoder's. A quantized checkpoint or an
  unknown family raises `InputError`.
  """
  if config.get("quantization_config"):
    raise InputError("model.source: quantized checkpoints are not supported. Use the original.")
  if (kind := config.get("model_type")) in _WITH_VISION:
    outer = {key: config[key] for key in _WITH_VISION[kind] if key in config}
    config = {**config.get("text_config", {}), **outer, "model_type": f"{kind}_text"}
  if kind in towers.TYPES:
    config = towers.text_config(config)
  if config.get("model_type") not in FAMILIES:
    raise InputError(
      f"model.source is a {config.get('model_type')!r} model. The supported types are "
      f"{', '.join([*FAMILIES, *_WITH_VISION, *towers.TYPES])}."
    )
  return FAMILIES[config["model_type"]].defaults | config


def architecture_of(config: Json) -> Architecture:
  """This returns the architecture that a result of `text_config` describes.

  `token_count` is set to `vocab_size`, because only the tokenizer knows the true count.
  """
  family = FAMILIES[config["model_type"]]
  # A family that names its activation in `hidden_activation` ignores `hidden_act`.
  activation = {} if "hidden_activation" in family.defaults else {"hidden_act": "silu"}
  for key, supported in (_ONLY_SUPPORTED | activation).items():
    if config.get(key) and config[key] != supported:
      raise InputError(f"model.source: {key}={config[key]!r} in config.json is not supported.")
  try:
    heads = config["num_attention_heads"]
    head_dim = config.get("head_dim") or config["hidden_size"] // heads
    return Architecture(
      vocab_size=config["vocab_size"],
      token_count=config["vocab_size"],
      layers=config["num_hidden_layers"],
      width=config["hidden_size"],
      heads=heads,
      kv_heads=config.get("num_key_value_heads") or heads,
      head_dim=head_dim,
      mlp_width=config["intermediate_size"],
      norm_eps=config.get("rms_norm_eps", 1e-6),
      tied_embeddings=config.get("tie_word_embeddings", False),
      **rope.fields_of(config, head_dim) | family.differences(config),
    )
  except KeyError as error:
    raise InputError(f"model.source: config.json lacks {error}.") from None
  except IndexError:
    raise InputError("model.source: a list in config.json has too few layers.") from None


def whole_architecture(config: Json, preprocessor: Json, image_size: int = 0) -> Architecture:
  """This returns the architecture of a whole config.json, with the tower of a model that sees."""
  a = architecture_of(text := text_config(config))
  if config["model_type"] not in towers.TYPES:
    if image_size:
      raise InputError("model.image_size is set, but model.source reads only text. Unset it.")
    return a
  tower = towers.tower_of(config, preprocessor, image_size)
  given = text.get("rope_parameters") or text.get("rope_scaling") or {}
  sections = given.get("mrope_section", (16, 24, 24)) if tower.kind == "qwen" else ()
  rotary = dataclasses.replace(a.rotary, sections=tuple(sections))
  return dataclasses.replace(a, tower=tower, rotary=rotary)


def llama_config(a: Architecture) -> Json:
  """This returns the config.json that exports a policy trained from scratch as a Llama model."""
  return {
    "model_type": "llama",
    "vocab_size": a.vocab_size,
    "num_hidden_layers": a.layers,
    "hidden_size": a.width,
    "num_attention_heads": a.heads,
    "num_key_value_heads": a.kv_heads,
    "head_dim": a.head_dim,
    "intermediate_size": a.mlp_width,
    "rope_theta": a.rotary.theta,
    "rms_norm_eps": a.norm_eps,
    "tie_word_embeddings": a.tied_embeddings,
    "bos_token_id": None,
  }
