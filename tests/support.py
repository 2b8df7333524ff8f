"""Small models and episodes, and a plain NumPy-style decoder to check the fast paths against."""

import contextlib
import dataclasses
import functools
import json
import random
import shlex
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy
import tokenizers

import agentrl_jax
from agentrl_jax.algos import Experience
from agentrl_jax.config.loading import override
from agentrl_jax.config.validation import choose_parts, resolve
from agentrl_jax.core.records import (
  CallStatus,
  Episode,
  Feedback,
  Group,
  Origin,
  Segment,
  StopReason,
  Task,
  ToolCall,
  Turn,
)
from agentrl_jax.core.sampling import Sampling
from agentrl_jax.envs.wrappers import TimeLimited
from agentrl_jax.models import transformer
from agentrl_jax.models.architecture import Architecture
from agentrl_jax.models.attention.choice import has_triton
from agentrl_jax.models.decoder import Decoder
from agentrl_jax.models.distribution import log_distribution
from agentrl_jax.models.rotary import Rotary
from agentrl_jax.models.sharding import make_mesh
from agentrl_jax.models.transformer import abstract_params
from agentrl_jax.parts import Resources, losses, prms
from agentrl_jax.text.tokenizer import HuggingFaceTokenizer
from agentrl_jax.training.demonstrators import Demonstrator

TINY = Architecture(
  vocab_size=320, token_count=300, layers=2, width=16, heads=4, kv_heads=2, head_dim=8, mlp_width=24
)
WINDOWED = dataclasses.replace(TINY, window=21, local_layers=(0,), local_rotary=Rotary(50.0))
CHATML = (
  "{{ '<s>' }}{% if messages[0].role != 'system' %}<|im_start|>system\nBe brief.<|im_end|>\n"
  "{% endif %}{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n"
  "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
AGGREGATIONS, STEP_CREDITS = (
  {name: kind().load() for name, kind in slot.parts.items()}
  for slot in (losses.AGGREGATIONS, prms.CREDITS)
)


@functools.cache
def byte_level_json():
  """A byte-level BPE with TINY.token_count tokens."""
  tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
  tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
  tokenizer.decoder = tokenizers.decoders.ByteLevel()
  trainer = tokenizers.trainers.BpeTrainer(
    vocab_size=TINY.token_count,
    special_tokens=["<s>", "<|im_start|>", "<|im_end|>"],
    initial_alphabet=tokenizers.pre_tokenizers.ByteLevel.alphabet(),
    show_progress=False,
  )
  text = "ab system user assistant Be brief. <search> the result of a question </answer> calculator"
  tokenizer.train_from_iterator([text], trainer)
  return tokenizer.to_str()


def byte_level_tokenizer():
  return HuggingFaceTokenizer(byte_level_json())


def decoder(mesh=(1, 1, 1), dtype="float32", architecture=TINY, **settings):
  if np.prod(mesh) > jax.device_count():
    pytest.skip(f"needs {np.prod(mesh)} devices")
  return Decoder(architecture, dtype, make_mesh(*mesh), **settings)


@contextlib.contextmanager
def tpu_kernels_interpreted():
  """This runs JAX's `ragged_paged_attention` in Pallas's generic interpreter.

  The TPU interpreter cannot reshape a reference. This one lacks only the kernel's masked store.
  """
  from jax.experimental.pallas import tpu
  from jax.experimental.pallas.ops.tpu.ragged_paged_attention import kernel

  def store(ref, value, mask):
    ref[...] = jnp.where(mask, value, ref[...])

  with mock.patch.object(kernel.pltpu, "store", store), tpu.force_tpu_interpret_mode(True):
    yield


def lowered_for(platform, function, *shapes):
  """This returns a function's StableHLO for an H100 or a TPU v5e, which need not be there."""
  if platform == "gpu" and not has_triton():
    pytest.skip(f"JAX {jax.__version__} has no Triton back end")
  kind = "NVIDIA H100 80GB HBM3" if platform == "gpu" else "TPU v5 lite"
  device = jax.sharding.AbstractDevice(kind, 1, {"gpu": "cuda"}.get(platform, platform))
  with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), (), abstract_device=device)):
    return jax.jit(function).trace(*shapes).lower(lowering_platforms=(device.platform,)).as_text()


def overridden(config, overrides):
  for text in overrides.split():
    override(config, *text.split("=", 1))
  return config


def config_with(name, overrides):
  return overridden(agentrl_jax.load_config(name), overrides)


def smoke(overrides=""):
  return config_with("smoke", f"log.progress=false {overrides}")


def parts_of(config):
  return choose_parts(resolve(config))


def curriculum_of(config):
  parts = parts_of(config)
  return parts.plan.curriculum.build(Resources(parts.build_environment(), None, None))


def demonstrator_of(parts, env):
  return Demonstrator(env, parts.cold_start, parts.env, parts.rollout, parts.seed)


def environment(name, overrides=""):
  """A bundled config's environment, and its limit on turns."""
  config = agentrl_jax.load_config(name)
  for text in shlex.split(overrides):
    override(config, *text.split("=", 1))
  env = parts_of(config).build_environment()
  return env.env if isinstance(env, TimeLimited) else env, config.rollout.max_turns


def played(env, task, *actions):
  """The last state, and each action's feedback."""
  (state, _), feedbacks = env.reset(task), []
  for turn, action in enumerate(actions):
    state, feedback = env.step(state, action, random.Random(turn))
    feedbacks.append(feedback)
  return state, feedbacks


def random_params(model, seed=0):
  """Every weight is random, also those that start at 0 or 1."""
  rng = np.random.default_rng(seed)

  def make(path, weight):
    values = rng.normal(path[-1].key.endswith("norm"), 0.3, weight.shape).astype(weight.dtype)
    return jax.device_put(values, weight.sharding)

  return jax.tree.map_with_path(make, abstract_params(model))


def plain_forward(params, tokens, architecture=TINY, lora_scale=1.0):
  """One sequence with dense causal attention: logits [T, token_count] and values [T]."""
  x, table = plain_states(params, tokens, architecture, lora_scale), params["embedding"]
  return x @ table[: architecture.token_count].T, x @ params["value_head"] + params["value_bias"]


def plain_states(params, tokens, architecture=TINY, lora_scale=1.0):
  """The last hidden states of that pass, [T, width]."""
  a, length = architecture, len(tokens)

  def norm(x, scale):
    return scale * x / jnp.sqrt((x**2).mean(-1, keepdims=True) + a.norm_eps)

  def rotate(x, theta):
    half = a.head_dim // 2
    turn = jnp.exp(1j * jnp.arange(length)[:, None, None] / theta ** (jnp.arange(half) / half))
    z = (x[..., :half] + 1j * x[..., half:]) * turn
    return jnp.concatenate([z.real, z.imag], -1)

  x = params["embedding"][tokens]
  for index in range(a.layers):
    w = {name: stacked[index] for name, stacked in params["layers"].items()}
    for name in [name[:-7] for name in w if name.endswith("_lora_a")]:
      w[name] = w[name] + lora_scale * w[f"{name}_lora_b"] @ w[f"{name}_lora_a"]
    theta, visible = a.rotary.theta, jnp.tri(length, dtype=bool)
    if index in a.local_layers:
      theta, visible = a.local_rotary.theta, jnp.triu(visible, 1 - a.window)
    h = norm(x, w["attention_norm"])
    q, k, v = ((h @ w[n].T).reshape(length, -1, a.head_dim) for n in ("query", "key", "value"))
    k, v = (jnp.repeat(y, a.heads // a.kv_heads, axis=1) for y in (k, v))
    scores = jnp.einsum("qhd,khd->hqk", rotate(q, theta), rotate(k, theta)) / a.head_dim**0.5
    weights = jax.nn.softmax(jnp.where(visible, scores, -jnp.inf))
    x = x + jnp.einsum("hqk,khd->qhd", weights, v).reshape(length, -1) @ w["output"].T
    h = norm(x, w["mlp_norm"])
    x = x + (jax.nn.silu(h @ w["gate"].T) * (h @ w["up"].T)) @ w["down"].T
  return norm(x, params["final_norm"])


_plain_forward = jax.jit(plain_forward, static_argnums=2)


def plain_logprobs(params, context, tokens, temperature=1.0, decoder=None):
  """log p(tokens | context), by a full forward pass."""
  padded = np.zeros(512, np.int32)
  padded[: len(context) + len(tokens)] = [*context, *tokens]
  settings = (decoder.architecture, decoder.lora_scale) if decoder else (TINY,)
  logits = np.asarray(_plain_forward(params, padded, *settings)[0], np.float64) / temperature
  logprobs = logits - np.log(np.exp(logits).sum(-1, keepdims=True))
  return logprobs[len(context) - 1 + np.arange(len(tokens)), list(tokens)]


def differences(decoder, params, model, tokens, first_position=0):
  """[tokens, token_count], between our log-probabilities and a transformers model's."""
  import torch

  length, count = len(tokens), decoder.architecture.token_count
  tokens = np.pad(tokens, (0, -length % 64))[None]
  positions = np.arange(tokens.size)[None] + first_position

  @jax.jit
  def ours(params):
    hidden = transformer.forward(
      decoder, params, tokens, positions, np.full(tokens.shape, tokens.size)
    )
    return log_distribution(decoder, hidden[0], transformer.output_table(params), Sampling())

  with torch.no_grad():
    logits = model(torch.tensor(tokens), position_ids=torch.tensor(positions)).logits
  theirs = logits[0, :length, :count].log_softmax(-1).numpy()
  return np.abs(np.asarray(ours(params))[:length, :count] - theirs)


def context_of(turn):
  return [token for segment in turn.action.path()[:-1] for token in segment.tokens]


def episode(prompt, *parts, rewards=None):
  """An episode from token lists: a prompt, then an action, an observation, an action..."""
  segment, turns = Segment(tuple(prompt), Origin.PROMPT), []
  for index, tokens in enumerate(parts):
    if index % 2:
      segment = Segment(tuple(tokens), Origin.OBSERVATION, segment)
    else:
      segment = Segment(tuple(tokens), Origin.POLICY, segment, (-1.0,) * len(tokens))
      turns.append(Turn(segment, "", Feedback(reward=rewards[index // 2] if rewards else 0.0)))
  return Episode(Task("task"), (), tuple(turns), StopReason.DONE)


def experience(mask, **fields):
  """With zeros for the fields that are not given."""
  mask = np.asarray(mask, bool)
  zeros = dict.fromkeys(
    ("rewards", "logprobs", "entropies", "process_rewards"), np.float32(mask * 0)
  )
  zeros |= {"turn": np.int32(mask * 0), "state": np.int32(mask * 0), "boundary": mask & False}
  zeros |= dict.fromkeys(("group", "tool_calls"), np.zeros(len(mask), np.int32))
  zeros |= {"returns": np.zeros(len(mask), np.float32), "truncated": np.zeros(len(mask), bool)}
  kinds = {name: array.dtype for name, array in zeros.items()}
  given = {name: np.asarray(x, kinds.get(name, np.float32)) for name, x in fields.items()}
  return Experience(mask, **zeros | given)


def tool_episode(*calls, won=False, answer="x", tokens=1, task="task", **fields):
  """A turn for each call, then an answer. A call is a ToolCall, a tool's name or a list."""

  def as_call(call, number):
    is_name = isinstance(call, str)
    return ToolCall(call, {"query": number}, CallStatus.OK, "found") if is_name else call

  feedbacks = [
    Feedback(calls=tuple(as_call(c, n) for c in (turn if isinstance(turn, list) else [turn])))
    for n, turn in enumerate(calls)
  ]
  feedbacks.append(Feedback(reward=float(won), done=True, success=won, answer=answer))
  plain = episode([1], *([[2] * tokens, [3]] * len(feedbacks))[:-1])
  turns = (dataclasses.replace(t, feedback=f) for t, f in zip(plain.turns, feedbacks, strict=True))
  return dataclasses.replace(plain, task=Task(task), turns=tuple(turns), **fields)


def group(*episodes):
  return Group(episodes[0].task, episodes)


def assert_trees_close(actual, expected, **tolerances):
  assert jax.tree.structure(actual) == jax.tree.structure(expected)
  for (path, a), e in zip(
    jax.tree.leaves_with_path(actual), jax.tree.leaves(expected), strict=True
  ):
    np.testing.assert_allclose(a, e, err_msg=jax.tree_util.keystr(path), **tolerances)


def write_rows(path, rows):
  path.write_text("".join(json.dumps(row) + "\n" for row in rows))
  return str(path)


def read_rows(path):
  return [json.loads(line) for line in path.read_text().splitlines()]


LLAMA_SHAPE = {
  "vocab_size": TINY.vocab_size,
  "hidden_size": TINY.width,
  "intermediate_size": TINY.mlp_width,
  "num_hidden_layers": TINY.layers,
  "num_attention_heads": TINY.heads,
  "num_key_value_heads": TINY.kv_heads,
  "head_dim": TINY.head_dim,
  "rms_norm_eps": TINY.norm_eps,
}


def write_tokenizer(folder):
  (folder / "tokenizer.json").write_text(byte_level_json())
  (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": CHATML}))


def write_llama(folder, seed=0, **changes):
  """A random TINY model as a Hugging Face folder. `changes` apply to config.json alone."""
  params = jax.device_get(random_params(decoder(), seed))
  tensors = {
    "model.embed_tokens.weight": params["embedding"],
    "model.norm.weight": params["final_norm"],
  }
  names = {"attention_norm": "input_layernorm", "mlp_norm": "post_attention_layernorm"}
  names |= {name: f"self_attn.{name[0]}_proj" for name in ("query", "key", "value", "output")}
  names |= {name: f"mlp.{name}_proj" for name in ("gate", "up", "down")}
  for ours, theirs in names.items():
    for layer, weight in enumerate(params["layers"][ours]):
      tensors[f"model.layers.{layer}.{theirs}.weight"] = weight
  safetensors.numpy.save_file(tensors, folder / "model.safetensors")
  config = {"model_type": "llama", "tie_word_embeddings": True, **LLAMA_SHAPE, **changes}
  (folder / "config.json").write_text(json.dumps(config))
  write_tokenizer(folder)
