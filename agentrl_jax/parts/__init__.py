"""This package declares the parts of a run: their settings, checks, needs and construction.

`tree.Parts` holds them all. The names below are what a part of your own can use to declare the
same. The package loads without JAX, and each part's `build` imports the device code that it needs.
A class here, such as `Learner` or `Loss`, holds only settings, and builds the class of the same
name that does the work.
"""

from agentrl_jax.core.copies import ModelCopy
from agentrl_jax.core.parts import Needs
from agentrl_jax.core.settings import (
  FLAG,
  FRACTION,
  NON_NEGATIVE,
  POSITIVE,
  TEXT,
  Rule,
  integer,
  one_of,
  setting,
)
from agentrl_jax.parts.resources import Resources

__all__ = [
  "FLAG",
  "FRACTION",
  "NON_NEGATIVE",
  "POSITIVE",
  "TEXT",
  "ModelCopy",
  "Needs",
  "Resources",
  "Rule",
  "integer",
  "one_of",
  "setting",
]
