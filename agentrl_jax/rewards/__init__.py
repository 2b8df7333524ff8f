"""This package holds the answer checkers, and the reward terms in `terms`."""

from agentrl_jax.rewards.answers import exact_match, extract_answer
from agentrl_jax.rewards.grounding import Region, grounding_info
from agentrl_jax.rewards.mathematics import math_equal
from agentrl_jax.rewards.programs import passes_tests
from agentrl_jax.rewards.structured import matches_schema

__all__ = [
  "Region",
  "exact_match",
  "extract_answer",
  "grounding_info",
  "matches_schema",
  "math_equal",
  "passes_tests",
]
