"""Does a process reward model save episodes on a sparse task of five turns?"""

from agentrl_jax import load_config
from agentrl_jax.ablation import Study


def get_study() -> Study:
  return Study(base=load_config("four_hops"), arms={"a": {}}, score="area", threshold=0.7)
