"""Studies: arms by seeds, run and compared."""

from agentrl_jax.ablation.study import Higher, Reference, Study, grid, tuning

__all__ = ["Higher", "Reference", "Study", "grid", "tuning"]
