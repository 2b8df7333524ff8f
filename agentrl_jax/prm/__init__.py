"""Process reward models: scoring steps, learning to, and searching by the scores."""

from agentrl_jax.algos.prm_losses import Evidence
from agentrl_jax.prm.protocol import Assessment, Learned, Models, ProcessReward, on_turn_ends
from agentrl_jax.prm.reader import Reader

__all__ = ["Assessment", "Evidence", "Learned", "Models", "ProcessReward", "Reader", "on_turn_ends"]
