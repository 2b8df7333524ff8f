"""This module picks an attention kernel, and checks a fused one against plain XLA before use."""

import dataclasses
import functools
import logging

import jax
import jax.numpy as jnp
import numpy as np

from agentrl_jax.core.errors import InputError
from agentrl_jax.models.attention.paged import PagedAttention, abstract_pages
from agentrl_jax.models.attention.tree import TreeAttention
from agentrl_jax.models.decoder import Decoder
from agentrl_jax.models.sharding import mesh_of, platform_of, sharding_for

_log = logging.getLogger(__name__)
FUSED_KERNELS = {"tpu": ("pallas",), "gpu": ("pallas", "cudnn")}  # In order of preference.
_PROMPT, _REPLY, _LENGTH = 200, 156, 512  # The test input is a prompt with two replies.
_PAGE = 64


def choose_kernel(decoder: Decoder, name: str) -> str:
  """This returns the attention kernel to use for the setting `name`.

  "auto" gives the first fused kernel that works on this platform, or else "xla". A kernel that was
  asked for by name and does not work raises `InputError`.
  """
  candidates = FUSED_KERNELS.get(platform_of(decoder.mesh), ()) if name == "auto" else (name,)
  for kernel in candidates:
    if kernel == "xla" or not (problem := _problem_with(decoder, kernel)):
      return kernel
    if name != "auto":
      raise InputError(f"model.attention={name} does not work here ({problem}). Use auto or xla.")
    _log.warning(f"Not using the {kernel} attention kernel: {problem}")
  return "xla"


def _problem_with(decoder: Decoder, kernel: str) -> str:
  """This runs a kernel on one device, and returns what went wrong, or "" if it matches XLA."""
  a, mesh = decoder.architecture, mesh_of(decoder.mesh.local_devices[:1], (1, 1, 1))
  one_head = dataclasses.replace(
    decoder, mesh=mesh, architecture=dataclasses.replace(a, kv_heads=1)
  )
  rng = np.random.default_rng(0)
  shapes = (a.heads // a.kv_heads, a.head_dim), (a.head_dim,), (a.head_dim,)  # q, k and v
  inputs = [rng.normal(0, 0.5, (1, _LENGTH, 1, *shape)).astype(decoder.dtype) for shape in shapes]
  inputs = jax.device_put(inputs, sharding_for(mesh, (), ()))
  try:
    variants = (dataclasses.replace(one_head, attention=n) for n in (kernel, "xla"))
    fused, plain = (jax.jit(functools.partial(_test_outputs, each))(*inputs) for each in variants)
    pairs = zip(fused, plain, strict=True)
    errors = [float(jnp.linalg.norm(x - y) / jnp.linalg.norm(y)) for x, y in pairs]
  except Exception as error:
    return f"{type(error).__name__}: {error!s:.300}"
  return "" if all(error < 0.03 for error in errors) else f"it differs from XLA's by {errors}"


def _test_outputs(decoder: Decoder, q: jax.Array, k: jax.Array, v: jax.Array) -> list[jax.Array]:
  """This returns attention over a tree, its gradients, and attention over the same keys cached."""
  first_end, window = _PROMPT + _REPLY, jnp.int32(100) if decoder.architecture.window else None
  positions = np.r_[:first_end, _PROMPT:first_end][None]
  ends = np.repeat([_LENGTH, first_end, _LENGTH], [_PROMPT, _REPLY, _REPLY])[None]
  tree = TreeAttention(decoder, jnp.array(positions), jnp.array(ends))
  out, pull_back = jax.vjp(lambda q, k, v: tree.attend(None, q, k, v, window)[0], q, k, v)

  cache = jax.tree.map(jnp.zeros_like, abstract_pages(decoder, _LENGTH // _PAGE, _PAGE))
  chunks = jnp.arange(_LENGTH).reshape(-1, 32)
  table = jnp.tile(jnp.arange(_LENGTH // _PAGE)[::-1], (len(chunks), 1))
  prefill = PagedAttention(decoder, 2, chunks, table)
  cached, _ = prefill.attend(cache, q[0, chunks], k[0, chunks], v[0, chunks], window)
  return [x.astype(jnp.float32) for x in (out, *pull_back(q), cached)]
