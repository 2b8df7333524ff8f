"""This module says where a Hugging Face checkpoint keeps each of our weights."""

from agentrl_jax.models.architecture import Architecture
from agentrl_jax.models.vision.encoders import ENCODERS
from agentrl_jax.models.vision.tower import TOWER

_DELTA_NET = {
  **dict.fromkeys(("query", "key", "value"), "in_proj_qkv.weight"),
  **{f"{x}_filter": "conv1d.weight" for x in ("query", "key", "value")},
  "gate": "in_proj_z.weight",
  "decay": "in_proj_a.weight",
  "strength": "in_proj_b.weight",
  "log_rate": "A_log",
  "decay_bias": "dt_bias",
  "norm": "norm.weight",
  "output": "out_proj.weight",
}


def tensor_names(a: Architecture) -> dict[str, str]:
  """This maps our weights' names to Hugging Face's, in which {} stands for the layer's index.

  A second {} is an expert's. Weights that map to the same tensor are stacked in it by rows, in
  this order.
  """
  in_layer = {
    "attention_norm": "input_layernorm.weight",
    "mlp_norm": "post_attention_layernorm.weight",
    **{name: f"self_attn.{name[0]}_proj.weight" for name in ("query", "key", "value", "output")},
    **{name: f"mlp.{name}_proj.weight" for name in ("gate", "up", "down")},
    "router": "mlp.gate.weight",
    **{f"expert_{x}": f"mlp.experts.{{}}.{x}_proj.weight" for x in ("gate", "up", "down")},
    **{f"delta_{ours}": f"linear_attn.{theirs}" for ours, theirs in _DELTA_NET.items()},
  }
  if a.query_key_value_bias:
    in_layer |= {f"{x}_bias": f"self_attn.{x[0]}_proj.bias" for x in ("query", "key", "value")}
  if a.query_key_norms:
    in_layer |= {f"{name}_norm": f"self_attn.{name[0]}_norm.weight" for name in ("query", "key")}
  if a.output_norms:
    in_layer |= {
      "attention_output_norm": "post_attention_layernorm.weight",
      "mlp_norm": "pre_feedforward_layernorm.weight",
      "mlp_output_norm": "post_feedforward_layernorm.weight",
    }
  if not a.input_norms:
    del in_layer["attention_norm"], in_layer["mlp_norm"]
  if a.fused_tensors:
    in_layer |= dict.fromkeys(("query", "key", "value"), "self_attn.qkv_proj.weight")
    in_layer |= dict.fromkeys(("gate", "up"), "mlp.gate_up_proj.weight")
  in_layer = {ours: theirs for ours, theirs in in_layer.items() if a.layers_with(ours)}
  in_tower = ENCODERS[a.tower.kind].NAMES if a.tower else {}
  return {
    **{f"{TOWER}/{ours}": theirs for ours, theirs in in_tower.items()},
    "embedding": "model.embed_tokens.weight",
    "final_norm": "model.norm.weight",
    **({} if a.tied_embeddings else {"unembedding": "lm_head.weight"}),
    **{f"layers/{ours}": f"model.layers.{{}}.{theirs}" for ours, theirs in in_layer.items()},
  }


def unnested(name: str) -> str:
  """This returns a checkpoint's name for a tensor as `tensor_names` has it.

  A model that sees nests its language model, and some versions of transformers also its tower.
  """
  name = name.replace("language_model.", "", 1).replace("model.text_model.", "model.", 1)
  return name.removeprefix("model.") if name.startswith("model.visual.") else name


def nested(a: Architecture, name: str) -> str:
  """This reverses `unnested`, for an export. Only SmolVLM needs its language model nested."""
  is_text = name.startswith(("model.layers.", "model.norm.", "model.embed_tokens."))
  is_nested = is_text and a.tower and a.tower.kind == "siglip"
  return name.replace("model.", "model.text_model.", 1) if is_nested else name


def weights_by_tensor(a: Architecture) -> dict[str, list[str]]:
  """This inverts `tensor_names`, and lists the weights that each tensor stacks."""
  names = tensor_names(a)
  return {theirs: [ours for ours in names if names[ours] == theirs] for theirs in names.values()}


def stored_tensors(a: Architecture, ours: str, theirs: str) -> dict[tuple[int, ...], str]:
  """This fills in an entry of `tensor_names`, and gives each tensor by its index in our stack."""
  if "{}" not in theirs:
    return {(): theirs}
  if a.tower and ours.startswith(TOWER):
    return {(layer,): theirs.format(layer) for layer in range(a.tower.layers)}
  experts = [(expert,) for expert in range(a.experts)] if theirs.count("{}") > 1 else [()]
  layers = enumerate(a.layers_with(ours.removeprefix("layers/")))
  return {(n, *each): theirs.format(layer, *each) for n, layer in layers for each in experts}
