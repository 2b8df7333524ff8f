"""This config trains SmolLM2-135M-Instruct on Reasoning Gym's questions about a small family.

It needs the reasoning-gym extra.
"""

from ml_collections import ConfigDict

from agentrl_jax import default_config


def get_config() -> ConfigDict:
  config = default_config()
  config.steps = 16
  config.model.source = "HuggingFaceTB/SmolLM2-135M-Instruct"
  config.lora.rank = 16
  config.env.name = "reasoning_gym"
  config.env.instructions = False
  config.env.reasoning_gym.dataset = "family_relationships"
  config.env.reasoning_gym.options = {"min_family_size": 3, "max_family_size": 4}
  config.cold_start.steps = 12
  config.cold_start.batch_size = 4
  config.cold_start.learning_rate = 2e-3
  config.rollout.tasks = 6
  config.rollout.max_turns = 1
  config.rollout.max_tokens = 160
  config.rollout.max_turn_tokens = 12
  config.learner.micro_batch_tokens = 512
  config.optimizer.learning_rate = 5e-4
  config.optimizer.warmup_steps = 0
  config.eval.tasks = 128
  return config
