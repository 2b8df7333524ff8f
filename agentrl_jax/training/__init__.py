"""A run: cold start, the RL loop, evaluation, checkpoints and logs."""

from agentrl_jax.training.run import train

__all__ = ["train"]
