"""This module adapts Gymnasium environments with discrete actions, including MiniGrid's."""

import copy
import dataclasses
import random
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from agentrl_jax.core import plugins
from agentrl_jax.core.errors import InputError
from agentrl_jax.core.records import Feedback, Task
from agentrl_jax.core.settings import FLAG, OPTIONS, TEXT, WORDS, Rule, setting
from agentrl_jax.envs.protocol import Environment, Prompt, chat_prompt, reply_of


@dataclasses.dataclass
class Gymnasium(Environment[Any]):
  """This environment shows a Gymnasium environment as text or pixels, and takes an action's name.

  Success is `info["is_success"]` if there is one. Otherwise it is reaching `winning_return` or, if
  that is unknown, terminating with a positive reward.
  """

  id: str = setting("FrozenLake-v1", TEXT, "A name registered with Gymnasium, or `module:name`.")
  options: Mapping[str, Any] = setting({}, OPTIONS, "Keyword arguments for `gymnasium.make`.")
  actions: Sequence[str] = setting([], WORDS, "Names of actions. Unset: numbers, or MiniGrid's.")
  winning_return: float | None = setting(
    None, Rule(float, "a number"), "The return that counts as success. Unset: `reward_threshold`."
  )
  instructions: bool = True
  pixels: bool = setting(False, FLAG, "The policy sees `rgb_array` frames, in place of text.")

  def __post_init__(self) -> None:
    self._library = plugins.optional("gymnasium", "gymnasium")
    self._is_minigrid = self.id.startswith(("MiniGrid-", "BabyAI-"))
    if self._is_minigrid:
      plugins.optional("minigrid", "gymnasium")  # Importing it registers its environments.
    try:
      env = self._make()
    except (self._library.error.Error, TypeError) as error:
      raise InputError(f"env.gymnasium: cannot make {self.id}: {error}") from None
    if self.pixels and "rgb_array" not in env.metadata.get("render_modes", ()):
      raise InputError(f"env.gymnasium.pixels: {self.id} has no render mode rgb_array.")
    space = env.action_space
    if self.winning_return is None:
      self.winning_return = env.spec.reward_threshold
    env.close()
    if not isinstance(space, self._library.spaces.Discrete):
      raise InputError(f"env.gymnasium.id: {self.id} has actions in {space}. Choose discrete ones.")
    numbers = range(space.start, space.start + space.n)
    names = [action.name for action in env.unwrapped.actions] if self._is_minigrid else numbers
    lowered = (str(name).lower() for name in self.actions or names)
    self._actions = dict(zip(lowered, numbers, strict=False))
    if len(self._actions) != space.n or len(self.actions) > space.n:
      raise InputError(f"env.gymnasium.actions needs {space.n} different names for {self.id}.")

  def _make(self) -> Any:
    mode = {"render_mode": "rgb_array"} if self.pixels else {}
    return self._library.make(self.id, **{**self.options, **mode})

  def reset(self, task: Task) -> tuple[Any, Prompt]:
    env = self._library.wrappers.RecordEpisodeStatistics(self._make())
    observation, _ = env.reset(seed=task.seed)
    mission = f"{observation['mission']}\n" if self._is_minigrid else ""
    rules = f"You are playing {self.id}. Reply with one of: {', '.join(self._actions)}."
    text = mission + self._view(env, observation)
    *system, user = chat_prompt(text, rules if self.instructions else None)
    return env, [*system, dataclasses.replace(user, images=self._frames(env))]

  def step(self, env: Any, action: str, rng: random.Random) -> tuple[Any, Feedback]:
    name = reply_of(action).lower().rstrip(".")
    if name not in self._actions:
      return env, Feedback("invalid", valid=False)
    # A group's episodes share the seed of `reset`, but must not share their transitions' noise.
    env.unwrapped.np_random = np.random.default_rng(rng.getrandbits(64))
    observation, reward, terminated, truncated, info = env.step(self._actions[name])
    won = terminated and reward > 0
    if self.winning_return is not None:
      won = (terminated or truncated) and info["episode"]["r"] >= self.winning_return
    return env, Feedback(
      self._view(env, observation),
      float(reward),
      done=bool(terminated or truncated),
      success=bool(info.get("is_success", won)),
      truncated=bool(truncated and not terminated),
      images=self._frames(env),
    )

  def _frames(self, env: Any) -> list[Any]:
    """MiniGrid would render its whole grid, of which its agent sees only a part."""
    if not self.pixels:
      return []
    return [env.unwrapped.get_frame(agent_pov=True) if self._is_minigrid else env.render()]

  def _view(self, env: Any, observation: Any) -> str:
    if self.pixels:
      return ""
    if self._is_minigrid:
      return _describe_grid(observation["image"])
    return env.render() if env.render_mode == "ansi" else _describe(observation)

  def close(self, env: Any) -> None:
    env.close()

  def fork(self, env: Any) -> Any:
    return copy.deepcopy(env)

  def supports(self, method: str) -> bool:
    """An environment that wraps a physics engine cannot be forked, since a copy starts afresh."""
    if method != "fork":
      return super().supports(method)
    if self.pixels and not self._is_minigrid:  # Nor can pygame's surfaces be copied.
      return False
    with self._make() as env:
      return not isinstance(env.unwrapped, self._library.utils.EzPickle)

  def random_action(self, env: Any, rng: random.Random) -> str:
    return rng.choice(list(self._actions))


def _describe(value: Any) -> str:
  if isinstance(value, Mapping):
    return ", ".join(f"{key} {_describe(item)}" for key, item in value.items())
  if isinstance(value, tuple | list) or np.ndim(value):
    return " ".join(map(_describe, value))
  return f"{value:.2f}" if isinstance(value, float | np.floating) else str(value)


def _describe_grid(image: np.ndarray) -> str:
  """This puts MiniGrid's view in words.

  `image` is [across, ahead, 3], with the agent in the middle of the last row.
  """
  from minigrid.core import constants

  states = {number: name for name, number in constants.STATE_TO_IDX.items()}
  things, middle, last = [], len(image) // 2, image.shape[1] - 1
  walled = set()  # Only the nearest wall is described, straight ahead and to each side.
  for x, y in sorted(np.ndindex(image.shape[:2]), key=lambda c: abs(c[0] - middle) - c[1]):
    kind, right, ahead = constants.IDX_TO_OBJECT[image[x, y, 0]], x - middle, last - y
    if kind in ("unseen", "empty"):
      continue
    if kind == "wall":
      if (right and ahead) or np.sign(right) in walled:
        continue
      walled.add(np.sign(right))
    name = kind if kind == "wall" else f"{constants.IDX_TO_COLOR[image[x, y, 1]]} {kind}"
    name = f"{states[image[x, y, 2]]} {name}" if kind == "door" else name
    place = f" {ahead} ahead" * bool(ahead)
    place += f" {abs(right)} {'right' if right > 0 else 'left'}" * bool(right)
    things.append(name + (place or " carried"))
  return ", ".join(things) or "nothing in sight"
