"""Attention over packed trees, by whichever kernel suits the devices."""

import dataclasses
import functools
import importlib
import logging

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, PartitionSpec

from agentrl_jax.errors import InputError
from agentrl_jax.models.attention import blockwise
from agentrl_jax.models.decoder import Decoder
from agentrl_jax.models.sharding import mesh_of, platform_of, sharding_for

_log = logging.getLogger(__name__)
FUSED_KERNELS = {"tpu": ("pallas",), "gpu": ("pallas", "cudnn")}  # In order of preference.


@dataclasses.dataclass(frozen=True)
class TreeMask:
  """Trees in depth-first order: token j sees token i when i <= j < subtree_end[i]."""

  kernel: str
  mesh: Mesh
  positions: jax.Array  # [B, T] int32, depth in the tree.
  subtree_end: jax.Array  # [B, T] int32
  plan: blockwise.Plan | None

  @classmethod
  def of(cls, decoder: Decoder, positions: jax.Array, subtree_end: jax.Array) -> "TreeMask":
    kernel, head_dim = decoder.attention, decoder.architecture.head_dim
    plan = (
      blockwise.plan(subtree_end, head_dim, platform_of(decoder.mesh)) if kernel == "xla" else None
    )
    return cls(kernel, decoder.mesh, positions, subtree_end, plan)

  def attend(
    self, cache: None, q: jax.Array, k: jax.Array, v: jax.Array, window: jax.Array | None
  ) -> tuple[jax.Array, None]:
    inputs = q, k, v, self.positions, self.subtree_end, window
    if self.plan is not None:
      return blockwise.attend(*inputs, self.plan), None
    kernel = importlib.import_module(f"{__package__}.{self.kernel}").attend
    # XLA cannot split a fused kernel, so each device is given its own rows and heads.
    heads = sharding_for(self.mesh, k.shape, ("batch", None, "heads")).spec
    rows = PartitionSpec(heads[0])
    per_device = jax.shard_map(
      functools.partial(kernel, platform=platform_of(self.mesh)),
      mesh=self.mesh,
      in_specs=(heads, heads, heads, rows, rows, PartitionSpec()),
      out_specs=heads,
      check_vma=False,
    )
    return per_device(*inputs), None


def choose_kernel(decoder: Decoder, name: str) -> str:
  """A fused kernel is used only once it has agreed with plain XLA on one of these devices."""
  candidates = FUSED_KERNELS.get(platform_of(decoder.mesh), ()) if name == "auto" else (name,)
  for kernel in candidates:
    if kernel == "xla" or not (fault := _fault_of(decoder, kernel)):
      return kernel
    if name != "auto":
      raise InputError(f"model.attention={name} does not work here ({fault}). Use auto or xla.")
    _log.warning(f"Not using the {kernel} attention kernel: {fault}")
  return "xla"


def _fault_of(decoder: Decoder, kernel: str) -> str:
  a, mesh = decoder.architecture, mesh_of(decoder.mesh.local_devices[:1], (1, 1, 1))
  prompt, reply, rng = 200, 156, np.random.default_rng(0)  # A prompt with two replies.
  positions = np.r_[: prompt + reply, prompt : prompt + reply][None]
  length = positions.size
  ends = np.repeat([length, prompt + reply, length], [prompt, reply, reply])[None]
  shapes = [(a.heads // a.kv_heads, a.head_dim), (a.head_dim,), (a.head_dim,)]
  inputs = [rng.normal(0, 0.5, (1, length, 1, *shape)).astype(decoder.dtype) for shape in shapes]

  def outputs(kernel: str, *inputs: jax.Array) -> list[jax.Array]:
    trial = dataclasses.replace(decoder, mesh=mesh, attention=kernel)
    mask = TreeMask.of(trial, jnp.array(positions), jnp.array(ends))
    window = jnp.int32(100) if a.window else None
    out, pull_back = jax.vjp(lambda q, k, v: mask.attend(None, q, k, v, window)[0], *inputs)
    return [x.astype(jnp.float32) for x in (out, *pull_back(inputs[0]))]

  run = jax.jit(outputs, static_argnums=0)
  inputs = jax.device_put(inputs, sharding_for(mesh, (), ()))
  try:
    pairs = zip(run(kernel, *inputs), run("xla", *inputs), strict=True)
    errors = [float(jnp.linalg.norm(x - y) / jnp.linalg.norm(y)) for x, y in pairs]
  except Exception as error:
    return f"{type(error).__name__}: {error!s:.300}"
  return "" if all(error < 0.03 for error in errors) else f"it differs from XLA's by {errors}"
