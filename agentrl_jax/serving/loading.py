"""This module loads a run or a Hugging Face model into a backend, with the run's prompt form."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from agentrl_jax.config.identity import stored_config
from agentrl_jax.config.loading import flatten
from agentrl_jax.config.schema import SETTINGS
from agentrl_jax.core.errors import InputError
from agentrl_jax.core.sampling import Sampling
from agentrl_jax.core.saved_steps import split_name, split_player
from agentrl_jax.core.store import RunStore, read_run_config
from agentrl_jax.endpoint import Renderer
from agentrl_jax.inference.engine_config import EngineConfig, stop_compiler
from agentrl_jax.inference.paged import PagedEngine
from agentrl_jax.models.attention.choice import choose_paged_kernel
from agentrl_jax.models.decoder import Decoder
from agentrl_jax.models.huggingface import reading
from agentrl_jax.models.sharding import make_mesh, platform_of
from agentrl_jax.runs import compilation_cache, saved
from agentrl_jax.serving.backend import EngineBackend
from agentrl_jax.text.calls import SYNTAXES
from agentrl_jax.text.native_calls import resolve_syntax

_CONTEXT_TOKENS = 8192
_CPU_CACHE_BYTES = 2 << 30  # An accelerator reports its free memory, and the engine takes half.


def load_backend(
  source: str,
  *,
  context_tokens: int | None = None,
  syntax: str | None = None,
  dtype: str | None = None,
  slots: int = 64,
) -> EngineBackend:
  """This loads a policy onto one device. A setting that is None is the run's or the model's own."""
  if syntax not in (None, "auto", *SYNTAXES):
    raise InputError(f"The syntax must be auto or one of {', '.join(SYNTAXES)}, not {syntax!r}.")
  if dtype not in (None, "float32", "bfloat16"):
    raise InputError(f"The dtype must be float32 or bfloat16, not {dtype!r}.")
  if context_tokens is not None and (type(context_tokens) is not int or context_tokens < 2):
    raise InputError(f"A context needs room for 2 tokens or more, not {context_tokens!r}.")
  compilation_cache.enable()
  policy, run = saved.load_named(source, make_mesh()), split_name(split_player(source)[0])
  if run:
    saved.warn_of_notes(run[0])
  recorded = read_run_config(RunStore(run[0])) if run else {}
  values = flatten(stored_config(recorded))  # A model that is no run gets the defaults.
  trained_tokens = values["rollout.max_tokens"] if run else 0
  a = policy.decoder.architecture
  own_tokens = a.short_context or _context_of(policy.source)
  context_tokens = context_tokens or max(own_tokens, trained_tokens)

  a = a if run else a.for_context(context_tokens)  # A run keeps the RoPE that it was trained with.
  decoder = dataclasses.replace(policy.decoder, architecture=a, dtype=dtype or policy.decoder.dtype)
  decoder = dataclasses.replace(decoder, attention=choose_paged_kernel(decoder, "auto"))
  stops = stop_compiler(decoder, policy.chat.pieces)
  config = EngineConfig(decoder, stops, context_tokens, slots, _cache_tokens(decoder))
  config.has_evicted = True  # The warning of a full cache advises config keys, which do not apply.
  engine = PagedEngine(config)
  engine.load(policy.params, version=0)
  return EngineBackend(
    source,
    engine,
    _renderer(policy, recorded, values, syntax),
    context_tokens,
    Sampling(*(values[f"rollout.{key}"] for key in ("temperature", "top_k", "top_p"))),
    # A policy from scratch has never written more, and may never end a longer reply.
    values["rollout.max_turn_tokens"] if policy.source == "scratch" else None,
  )


def _renderer(
  policy: saved.SavedPolicy, recorded: Mapping[str, Any], values: dict[str, Any], syntax: str | None
) -> Renderer:
  """This takes the call syntax that was asked for, or else the run's, or else the model's own."""
  own, chat = recorded.get("call_format", {}), None if policy.source == "scratch" else policy.chat
  if not (syntax := syntax or own.get("syntax")) and recorded:
    syntax = values["env.syntax"] if SETTINGS["env.syntax"].is_on(values) else None
  try:
    resolved = resolve_syntax(syntax or "auto", chat)
  except InputError as error:
    if syntax:
      reason = str(error).replace("env.syntax", "syntax").replace("model.source", policy.source)
      raise InputError(reason) from error
    resolved = "hermes" if chat else "tags"
  instructions = own.get("instructions", values["env.instructions"] is not False)
  return Renderer(policy.chat, resolved, instructions, recorded.get("stop_strings", ()))


def _context_of(source: str) -> int:
  config = {} if source == "scratch" else reading.read_config(reading.description_folder(source))
  return min(config.get("max_position_embeddings") or _CONTEXT_TOKENS, _CONTEXT_TOKENS)


def _cache_tokens(decoder: Decoder) -> int:
  a, itemsize = decoder.architecture, 4 if decoder.dtype == "float32" else 2
  token_bytes = 2 * a.layers * a.kv_heads * a.head_dim * itemsize
  return _CPU_CACHE_BYTES // token_bytes if platform_of(decoder.mesh) == "cpu" else 0
