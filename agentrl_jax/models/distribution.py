"""This module defines the next-token distribution.

The sampler and the learner share it, so their importance ratio starts at 1.
"""

import jax
import jax.numpy as jnp

from agentrl_jax.core.sampling import Sampling
from agentrl_jax.models.decoder import Decoder
from agentrl_jax.models.products import project
from agentrl_jax.models.quantization import Weight

EXCLUDED = -1e30  # Finite, so that probability times logit is 0 and not NaN.


jax.tree_util.register_dataclass(Sampling, ["temperature"], ["top_k", "top_p"])


def log_distribution(
  decoder: Decoder,
  hidden: jax.Array,
  table: Weight,
  sampling: Sampling,
  keep: jax.Array | None = None,
) -> jax.Array:
  """This returns next-token log-probabilities [..., V], after temperature, top-k and top-p.

  `hidden` is [..., width], and `table` is the output embedding [V, width]. `keep` [...] names a
  token that top-k and top-p never remove: it was sampled, so it must stay possible although the
  weights have changed since.
  """
  ids, logits = jnp.arange(len(table)), logits_of(decoder, hidden, table, sampling.temperature)
  if sampling.top_k or sampling.top_p < 1:
    kept = _nucleus(jax.lax.stop_gradient(logits), sampling.top_k, sampling.top_p)
    logits = jnp.where(kept if keep is None else kept | (ids == keep[..., None]), logits, EXCLUDED)
  return jax.nn.log_softmax(logits)


def logits_of(decoder: Decoder, hidden: jax.Array, table: Weight, temperature: float) -> jax.Array:
  """This returns the logits [..., V] at a temperature. A row that is no token is `EXCLUDED`."""
  logits = project(hidden / jnp.where(temperature > 0, temperature, 1), table, decoder.mesh)
  if (token_count := decoder.architecture.token_count) < len(table):
    logits = jnp.where(jnp.arange(len(table)) < token_count, logits, EXCLUDED)
  return logits


def _nucleus(logits: jax.Array, top_k: int, top_p: float) -> jax.Array:
  """This returns the mask [..., V] of the tokens that top-k and then top-p keep.

  Those are the fewest of the top k tokens that hold `top_p` of their mass, and any ties.
  """
  kept = logits > EXCLUDED
  if 0 < top_k < logits.shape[-1]:
    kept &= logits >= jax.lax.top_k(logits, top_k)[0].min(-1, keepdims=True)
  if top_p == 1:
    return kept
  return kept & top_p_mask(jax.nn.softmax(jnp.where(kept, logits, EXCLUDED)), top_p)


def top_p_mask(probabilities: jax.Array, top_p: float | jax.Array) -> jax.Array:
  """This marks the fewest of the probabilities [..., V] that sum to `top_p`, and any ties."""
  # Positive floats order like their bits, so the threshold is found bit by bit, without a sort.
  bits = jax.lax.bitcast_convert_type(probabilities, jnp.int32)

  def refine(step: jax.Array, threshold: jax.Array) -> jax.Array:
    higher = threshold | (1 << (29 - step))
    mass = jnp.where(bits >= higher, probabilities, 0).sum(-1, keepdims=True)
    return jnp.where(mass >= top_p, higher, threshold)

  return bits >= jax.lax.fori_loop(0, 30, refine, jnp.zeros_like(bits[..., :1]))


def entropy(logprobs: jax.Array) -> jax.Array:
  """This returns the entropy [...] of log-probabilities [..., V], in nats."""
  return -(jnp.exp(logprobs) * logprobs).sum(-1)


def draw(key: jax.Array, logprobs: jax.Array) -> jax.Array:
  """This samples one token from log-probabilities [V] with the Gumbel-max trick.

  It samples a block and then a token in that block, which takes about 2 sqrt(V) random numbers.
  """
  size = 1 << (len(logprobs).bit_length() // 2)
  blocks = jnp.pad(logprobs, (0, -len(logprobs) % size), constant_values=EXCLUDED)
  blocks = blocks.reshape(-1, size)
  noise = jax.random.gumbel(key, (len(blocks) + size,))
  block = _argmax(jnp.log(jnp.exp(blocks).sum(-1)) + noise[size:])
  return block * size + _argmax(blocks[block] + noise[:size])


def _argmax(x: jax.Array) -> jax.Array:
  """This is `jnp.argmax`, into which XLA would fuse the logarithms and not vectorize them."""
  return jnp.where(x < x.max(), len(x), jnp.arange(len(x))).min()
