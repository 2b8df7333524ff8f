"""This config trains PPO to find a hidden goal in a dark room of 3 by 3 cells.

The policy gets three episodes in a row with the same goal, and sees them all in one context.
"""

from ml_collections import ConfigDict

from agentrl_jax import default_config


def get_config() -> ConfigDict:
  config = default_config()
  config.steps = 200
  config.method = "ppo"
  config.env.name = "dark_room"
  config.env.dark_room.size = 3
  config.env.dark_room.steps = 3
  config.env.dark_room.unseen_goals = False  # A room this small has too few goals to hold any out.
  config.env.block.episodes = 3
  config.model.layers = 2
  config.cold_start.steps = 400
  config.cold_start.batch_size = 16
  config.cold_start.expert_rate = 0.3  # The other demonstrations act at random.
  config.rollout.tasks = 64
  config.rollout.group_size = 1
  config.rollout.max_turns = 9
  config.rollout.max_tokens = 96
  config.rollout.max_turn_tokens = 2
  config.advantage.name = "turn_gae"
  config.advantage.lam = 0.6
  config.learner.minibatches = 2
  config.learner.micro_batch_tokens = 512
  config.optimizer.learning_rate = 1e-3
  config.optimizer.warmup_steps = 10
  return config
