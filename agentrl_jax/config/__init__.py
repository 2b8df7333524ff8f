"""The default config, config files and overrides, and validation."""

from agentrl_jax.config.loading import default_config, load_config

__all__ = ["default_config", "load_config"]
