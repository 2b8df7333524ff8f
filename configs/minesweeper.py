"""This config trains PPO on Minesweeper, with two mines on a 4 by 4 board.

The policy fits its training boards but gains nothing on new ones, and docs/results.md says why.
"""

from ml_collections import ConfigDict

from agentrl_jax import default_config


def get_config() -> ConfigDict:
  config = default_config()
  config.steps = 300
  config.method = "ppo"
  config.env.name = "minesweeper"
  config.env.minesweeper.size = 4
  config.env.minesweeper.mines = 2
  config.env.minesweeper.reward = "dense"
  config.reward.weights = {"format": 0.5}  # Naming an open cell would otherwise be the safe move.
  config.model.layers = 2
  config.cold_start.steps = 800
  config.cold_start.batch_size = 16
  config.cold_start.expert_rate = 0.5  # The other demonstrations act at random.
  config.rollout.tasks = 64
  config.rollout.group_size = 1
  config.rollout.max_turns = 14
  config.rollout.max_tokens = 352
  config.rollout.max_turn_tokens = 3
  config.advantage.name = "turn_gae"
  config.advantage.lam = 0.6
  config.learner.minibatches = 2
  config.learner.micro_batch_tokens = 512
  config.optimizer.learning_rate = 1e-3
  config.optimizer.warmup_steps = 10
  return config
