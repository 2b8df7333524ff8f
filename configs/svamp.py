"""This config trains SmolLM2-135M-Instruct to solve SVAMP's word problems with a calculator.

The cold start imitates the equations of 64 training problems. GRPO then gets all the training
problems, and only their answers. It gains little, and docs/results.md says why.
"""

from ml_collections import ConfigDict

from agentrl_jax import default_config


def get_config() -> ConfigDict:
  config = default_config()
  config.steps = 32
  config.model.source = "HuggingFaceTB/SmolLM2-135M-Instruct"
  config.lora.rank = 16
  config.env.name = "svamp"
  config.env.svamp.file = "SVAMP.json"
  config.cold_start.demonstrations = 64
  config.cold_start.steps = 16
  config.cold_start.batch_size = 8
  config.cold_start.learning_rate = 1e-3
  config.rollout.tasks = 8
  config.rollout.group_size = 8
  config.rollout.max_turns = 3  # The policy may call again, which no demonstration does.
  config.rollout.max_tokens = 160
  config.rollout.max_turn_tokens = 16
  config.rollout.max_observation_tokens = 16
  config.learner.micro_batch_tokens = 512
  config.optimizer.learning_rate = 3e-4
  config.optimizer.schedule = "linear"
  config.optimizer.warmup_steps = 3
  config.checkpoint.every = 10
  config.log.episodes_every = 1  # experiments/svamp.py counts a run's cost from its transcripts.
  config.log.episodes = config.rollout.tasks * config.rollout.group_size
  return config
