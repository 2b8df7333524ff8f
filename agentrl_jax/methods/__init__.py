"""This package holds the built-in methods, in a module for each family.

A method is a recipe: a value for some config keys. docs/methods.md says where each departs from its
paper. Importing the package also registers the parts that only one paper uses.
"""

from collections.abc import Mapping

from agentrl_jax.methods import (
  critics,
  estimators,
  exploration,
  filters,
  in_context,
  objectives,
  preferences,
  process_rewards,
  reward_models,
  rewards,
  search_teams,
  self_play,
  supervision,
  teams,
  vision,
)
from agentrl_jax.methods.recipe import Method

__all__ = ["Method"]

_FAMILIES = (
  *(estimators, objectives, process_rewards, filters, exploration, supervision, rewards),
  *(self_play, teams, search_teams, in_context, preferences, critics, reward_models, vision),
)
METHODS: Mapping[str, Method] = {
  name: method for family in _FAMILIES for name, method in family.METHODS.items()
}
