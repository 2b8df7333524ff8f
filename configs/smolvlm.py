"""This config trains SmolVLM-256M-Instruct to read a bar chart, with RL alone and a frozen tower.

The run is small enough for two CPU cores, since each of its images is encoded only once.
"""

from ml_collections import ConfigDict

from agentrl_jax import default_config


def get_config() -> ConfigDict:
  config = default_config()
  config.steps = 24
  config.model.source = "HuggingFaceTB/SmolVLM-256M-Instruct"
  config.model.image_size = 512  # That is one tile of 64 tokens, where the model's own gives 17.
  config.env.name = "charts"
  config.env.charts.questions = ["smallest"]
  config.env.charts.scale = 16
  config.curriculum.pool = 64
  config.rollout.tasks = 8
  config.rollout.max_turns = 1
  config.rollout.max_tokens = 128
  config.rollout.max_turn_tokens = 6
  config.learner.micro_batch_tokens = 512
  config.optimizer.learning_rate = 1e-5
  config.eval.tasks = 96
  config.eval.every = 0
  config.eval.sets = {"shuffled": {"env.shuffled_images": True}}
  return config
