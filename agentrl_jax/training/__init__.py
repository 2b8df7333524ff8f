"""This package trains a policy: the cold start, the RL loop, and evaluation.

To follow a run, read `run.py` for its course, `assembly.py` for how the loop is built from the
parts that a config chooses, and `loop.py` for one RL step.
"""

from agentrl_jax.training.run import train

__all__ = ["train"]
