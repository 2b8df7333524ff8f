"""Installs the configs and the studies inside the package. The rest is in pyproject.toml."""

from setuptools import find_packages, setup

BUNDLED = {"agentrl_jax.configs": "configs", "agentrl_jax.studies": "experiments/studies"}

setup(
  packages=[*find_packages(include=["agentrl_jax*"]), *BUNDLED],
  package_dir={"agentrl_jax": "agentrl_jax", **BUNDLED},
  package_data={
    "agentrl_jax": ["py.typed"],
    "agentrl_jax.analysis": ["templates/*"],
    "agentrl_jax.methods": ["*.toml", "*.json"],
  },
)
