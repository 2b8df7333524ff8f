"""This package holds process reward models (PRMs), which score the steps of an episode.

It also trains them, and searches with their scores.
"""

from agentrl_jax.algos.prm_losses import PrmTargets
from agentrl_jax.core import aliases
from agentrl_jax.prm.named_models import NamedModel
from agentrl_jax.prm.protocol import Assessment, Learned, Models, ProcessReward, on_turn_ends
from agentrl_jax.prm.scorer import ModelScorer

__all__ = [
  "Assessment",
  "Learned",
  "ModelScorer",
  "Models",
  "NamedModel",
  "PrmTargets",
  "ProcessReward",
  "on_turn_ends",
]
aliases.export_old_classes(globals())
