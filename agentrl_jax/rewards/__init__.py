"""Answer checkers."""

from agentrl_jax.rewards.answers import exact_match, extract_answer
from agentrl_jax.rewards.mathematics import math_equal

__all__ = ["exact_match", "extract_answer", "math_equal"]
