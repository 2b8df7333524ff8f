"""This package lets a model behind a chat endpoint play in the rollout loop. It needs no JAX."""
