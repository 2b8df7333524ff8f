"""This package runs studies, which train each arm with several seeds and compare the arms."""

from agentrl_jax.ablation.grids import Tune
from agentrl_jax.ablation.study import Faster, Higher, NoHigher, Reference, Study, grid, tuning

__all__ = ["Faster", "Higher", "NoHigher", "Reference", "Study", "Tune", "grid", "tuning"]
