"""This module adapts the games and generated problems of GEM, the General Experience Maker."""

import copy
import dataclasses
import importlib.util
import random
from collections.abc import Mapping
from typing import Any

from agentrl_jax.core import plugins
from agentrl_jax.core.errors import InputError
from agentrl_jax.core.records import Feedback, Task
from agentrl_jax.core.settings import OPTIONS, TEXT, setting
from agentrl_jax.envs.adapters.isolation import clipped, importing, isolated, try_out
from agentrl_jax.envs.protocol import Environment, Prompt, without_thoughts

# GEM pins old versions of what the extra installs, and declares no Python after 3.12.0.
_INSTALL = 'pip install ".[gem]" && pip install --no-deps --ignore-requires-python gem-llm==0.1.0'


@dataclasses.dataclass
class Gem(Environment[Any]):
  """This environment plays one of GEM's, with GEM's own prompts and rewards.

  Success is a last reward of 1, or the congratulations with which each of its games reports a win.
  """

  id: str = setting("game:GuessTheNumber-v0-easy", TEXT, "A name registered with GEM.")
  options: Mapping[str, Any] = setting({}, OPTIONS, "Keyword arguments for `gem.make`.")

  def __post_init__(self) -> None:
    if not importlib.util.find_spec("gem"):
      raise InputError(f"GEM is not installed. In your clone of agentrl_jax: {_INSTALL}")
    with importing():
      plugins.optional("nltk", "gem")
      self._library = plugins.optional("gem", "gem")
    self._constants = importlib.import_module("gem.utils.constants")
    spec = self._library.envs.registration.ENV_REGISTRY.get(self.id)
    if spec and (dataset := spec.kwargs.get("dataset_name")):  # Each episode would load all of it.
      raise InputError(
        f"env.gem.id: {self.id} asks the questions of the dataset {dataset}. Use env.name=qa, with "
        f"data.train=hf:{dataset}:SPLIT."
      )
    game, _ = try_out("env.gem", self.id, lambda: self.reset(Task("")))
    self._acts_at_random = (
      type(game).sample_random_action is not self._library.Env.sample_random_action
    )

  def reset(self, task: Task) -> tuple[Any, Prompt]:
    with isolated(task.seed):
      game = self._library.make(self.id, **self.options)
      text, info = game.reset(seed=task.seed % 2**32)
    return game, _with_affixes(text, info)

  def step(self, game: Any, action: str, rng: random.Random) -> tuple[Any, Feedback]:
    with isolated(rng.getrandbits(64)):
      text, reward, ended, cut, info = game.step(clipped(without_thoughts(action)))
    done, text = bool(ended or cut), text.removeprefix(self._constants.TERMINAL_STATE)
    return game, Feedback(
      text if done else _with_affixes(text, info),
      float(reward),
      done=done,
      success=bool(ended and (reward >= 1 or text.startswith("Congratulations"))),
      valid=reward != self._constants.LanguageGameReward.format_error_reward,
      truncated=bool(cut and not ended),
    )

  def fork(self, game: Any) -> Any:
    return copy.deepcopy(game)

  def random_action(self, game: Any, rng: random.Random) -> str:
    with isolated(rng.getrandbits(64)):
      return game.sample_random_action()

  def supports(self, method: str) -> bool:
    return self._acts_at_random if method == "random_action" else super().supports(method)


def _with_affixes(text: str, info: Mapping[str, Any]) -> str:
  """This adds what GEM keeps apart from an observation, such as a game's current board."""
  parts = info.get("prefix", ""), text, info.get("suffix", "")
  return "\n".join(part.strip("\n") for part in parts if part)
