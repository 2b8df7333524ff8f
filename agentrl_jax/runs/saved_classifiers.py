"""This module loads a Hugging Face sequence classifier as a reward model, outside any run."""

import re
from pathlib import Path

from agentrl_jax.core.store import RunStore
from agentrl_jax.models.decoder import Params
from agentrl_jax.models.huggingface import classifiers
from agentrl_jax.models.sharding import make_mesh
from agentrl_jax.parts.learner import Learner
from agentrl_jax.parts.rollout import Rollout
from agentrl_jax.prm.scorer import ModelScorer
from agentrl_jax.text.chat import ChatFormat


def is_hugging_face(path: Path) -> bool:
  """This says whether a path is a folder with safetensors, or can only be a name on the Hub."""
  if path.exists():
    return bool(RunStore(path).list("model*.safetensors"))
  return bool(re.fullmatch(r"[\w.-]+/[\w.-]+", str(path))) and not path.parent.exists()


def load(source: str) -> tuple[ModelScorer, Params, ChatFormat]:
  """This loads a classifier onto one device."""
  decoder, params, chat = classifiers.load(source, make_mesh())
  return Learner().scorer(decoder, Rollout()), params, chat
