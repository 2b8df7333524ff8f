"""This module holds ridge regression, solved in closed form from sums that grow with each batch."""

import jax
import jax.numpy as jnp


def ridge_update(
  gram: jax.Array, moment: jax.Array, x: jax.Array, y: jax.Array, penalty: float
) -> tuple[jax.Array, jax.Array, jax.Array]:
  """This adds rows x [E, F] and targets y [E] to the sums X'X [F, F] and X'y [F].

  It returns both sums, and the weights (X'X + penalty I)^-1 X'y, [F].
  """
  with jax.default_matmul_precision("highest"):
    gram, moment = gram + x.T @ x, moment + x.T @ y
    return gram, moment, jnp.linalg.solve(gram + penalty * jnp.eye(len(gram)), moment)
