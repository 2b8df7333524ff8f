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
  retrieval,
  reward_models,
  rewards,
  search_teams,
  self_play,
  supervision,
  teams,
  text_memory,
  vision,
)
from agentrl_jax.methods.recipe import Method

__all__ = ["Method"]

FAMILIES: Mapping[str, Mapping[str, Method]] = {
  "Advantage estimators": estimators.METHODS,
  "Losses and optimizers": objectives.METHODS,
  "Process rewards": process_rewards.METHODS,
  "Filters": filters.METHODS,
  "Exploration": exploration.METHODS,
  "Demonstrations and teachers": supervision.METHODS,
  "Reward terms": rewards.METHODS,
  "Search and retrieval": retrieval.METHODS,
  "Without a policy gradient": preferences.METHODS,
  "Critics": critics.METHODS,
  "Reward models": reward_models.METHODS,
  "Without weight updates": text_memory.METHODS,
  "In-context RL": in_context.METHODS,
  "Self-play": self_play.METHODS,
  "Teams": teams.METHODS,
  "Search teams": search_teams.METHODS,
  "Images": vision.METHODS,
}
METHODS: Mapping[str, Method] = {
  name: method for family in FAMILIES.values() for name, method in family.items()
}
