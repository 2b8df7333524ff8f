"""This config trains a tiny policy on critiques that quote the good and poor items of its list."""

from ml_collections import ConfigDict

from agentrl_jax import load_config
from agentrl_jax.records import Episode


def critique(episode: Episode) -> dict[str, list[str]]:
  """This script stands in for a model at `prm.judge_url`, which would write such quotes."""
  turn = episode.turns[-1]
  good = turn.feedback.info["liked"]
  return {"good": good, "poor": [word for word in turn.text.split() if word not in good]}


def get_config() -> ConfigDict:
  config = load_config("recommend")
  config.method = "text2grad"
  config.prm.judge = critique
  config.env.recommend.at_once = True
  config.rollout.max_turns = 1
  config.rollout.max_turn_tokens = 6
  return config
