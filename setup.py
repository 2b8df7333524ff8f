"""Installs the top-level configs/ folder inside the package. The rest is in pyproject.toml."""

from setuptools import find_packages, setup

setup(
  packages=[*find_packages(include=["agentrl_jax*"]), "agentrl_jax.configs"],
  package_dir={"agentrl_jax": "agentrl_jax", "agentrl_jax.configs": "configs"},
  package_data={"agentrl_jax": ["py.typed"]},
)
