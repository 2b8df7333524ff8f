"""Studies: arms by seeds, run and compared."""

from agentrl_jax.ablation.study import Higher, Reference, Study, grid

__all__ = ["Higher", "Reference", "Study", "grid"]
