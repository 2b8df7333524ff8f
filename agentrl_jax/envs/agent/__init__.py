"""This package trains a user's own agent, which calls the policy as it would OpenAI's API."""

from agentrl_jax.envs.agent.environment import Agent

__all__ = ["Agent"]
