"""This config trains SmolLM2-135M-Instruct on TextWorld quests of two commands.

It needs the textworld extra. The first run compiles 80 games, which takes a few minutes.
"""

from ml_collections import ConfigDict

from agentrl_jax import default_config


def get_config() -> ConfigDict:
  config = default_config()
  config.steps = 16
  config.model.source = "HuggingFaceTB/SmolLM2-135M-Instruct"
  config.lora.rank = 16
  config.env.name = "textworld"
  config.env.textworld.rooms = 1
  config.env.textworld.quest = 2
  config.cold_start.steps = 10
  config.cold_start.batch_size = 4
  config.cold_start.expert_rate = 0.5  # The other demonstrations act at random.
  config.cold_start.learning_rate = 2e-3
  config.rollout.tasks = 3
  config.rollout.max_turns = 2
  config.rollout.max_tokens = 512
  config.rollout.max_turn_tokens = 12
  config.learner.micro_batch_tokens = 512
  config.optimizer.learning_rate = 5e-4
  config.optimizer.warmup_steps = 0
  return config
