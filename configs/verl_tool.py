"""SmolLM2 with the tools of your verl-tool server. The settings are a start, and untuned.

Give --config.env.verl_tool.url, and for other questions --config.data.train and --config.data.eval.
"""

from ml_collections import ConfigDict

from agentrl_jax import default_config


def get_config() -> ConfigDict:
  config = default_config()
  config.model.source = "HuggingFaceTB/SmolLM2-135M-Instruct"
  config.env.name = "verl_tool"
  config.data.train = "tfds:gsm8k:train"
  config.data.eval = "tfds:gsm8k:test"
  config.rollout.tasks = 4
  config.rollout.workers = 16
  config.rollout.max_tokens = 1024
  config.rollout.max_turn_tokens = 128
  config.optimizer.learning_rate = 1e-6
  config.eval.tasks = 32
  return config
