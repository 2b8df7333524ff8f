"""This module runs several episodes of one hidden task in a row, for in-context RL."""

import dataclasses
import random
from typing import Any

from agentrl_jax.core.errors import InputError
from agentrl_jax.core.records import Feedback, Message, Task, marked_text
from agentrl_jax.core.seeding import seed_at
from agentrl_jax.core.settings import FLAG, integer, one_of, setting
from agentrl_jax.envs import checked
from agentrl_jax.envs.protocol import Environment, Prompt
from agentrl_jax.envs.wrappers import Wrapper


@dataclasses.dataclass(frozen=True)
class BlockState:
  """This state holds the current episode's own state, and the position in the block."""

  task: Task
  inner: Any
  prompt: tuple[Message, ...]
  value: float  # It is the oracle's expected return in one episode, or 0 if that is unknown.
  exchanges: tuple[tuple[Message, Message], ...] = ()  # These are actions and observations.
  episode: int = 0
  turns: int = 0  # It counts the turns of the current episode.


@dataclasses.dataclass(frozen=True)
class Blocks(Wrapper[BlockState]):
  """This wrapper joins consecutive episodes into a block, which trains as one episode.

  A block has its episodes' mean return and the last one's success. `context` says what the policy
  sees: "all", the current "episode", or a "window" of the opening prompt and the last turns.
  Without `same_task`, nothing that the policy finds in one episode is of use in the next.
  """

  env: Environment[Any]
  episodes: int = setting(1, integer(1), "Episodes in a row that train as one.", switch=True)
  context: str = setting(
    "all",
    one_of("all", "window", "episode"),
    "What the policy sees: `all`, a `window` of turns, or the current `episode`.",
    switch=True,
  )
  window: int = setting(4, integer(1), "Latest turns in the window. The opening prompt stays.")
  turns: int = setting(0, integer(0), "The most turns in each episode of a block. 0: no limit.")
  same_task: bool = setting(True, FLAG, "False draws a new task for each episode of a block.")

  def _inner(self, state: BlockState) -> tuple[Environment[Any], Any]:
    return self.env, state.inner

  @property
  def turns_needed(self) -> int:  # type: ignore[override]
    return self.episodes * self.env.turns_needed

  def supports(self, method: str) -> bool:
    unknown = {
      "optimal_value": self.turns or not self.same_task,
      "gold": not self.same_task,
      "progress": self.episodes > 1,
      "rubric": self.episodes > 1,
    }
    return self.env.supports(method) and not unknown.get(method)

  def reset(self, task: Task) -> tuple[BlockState, Prompt]:
    if self.runs_agent(task):
      raise InputError("An agent keeps its own context, so leave the keys under env.block unset.")
    inner, prompt = checked.reset(self.env, task)
    if self.episodes > 1 and self.same_task and prompt[0].role == "system":
      rules = f"{prompt[0].content} You will play the same hidden task {self.episodes} times."
      prompt = (dataclasses.replace(prompt[0], content=rules), *prompt[1:])
    value = self.env.optimal_value(inner) if self.supports("optimal_value") else 0.0
    return BlockState(task, inner, prompt, value), prompt

  def step(self, state: BlockState, action: str, rng: random.Random) -> tuple[BlockState, Feedback]:
    inner, feedback = checked.step(self.env, state.inner, action, rng)
    state = dataclasses.replace(state, inner=inner, turns=state.turns + 1)
    ended = feedback.done or state.turns == self.turns
    done, context = ended and state.episode + 1 == self.episodes, feedback.context
    reward = self._share(feedback)
    feedback = dataclasses.replace(feedback, reward=reward, done=done, boundary=ended)
    if ended and not done:
      state, prompt = self._next_episode(state)
      last, first = marked_text(feedback), marked_text(prompt[-1])
      text = "\n".join(filter(None, [last, "new episode", first]))
      images = [*feedback.images, *prompt[-1].images]
      feedback = Feedback(
        text, reward, valid=feedback.valid, calls=feedback.calls, boundary=True, images=images
      )
      context = prompt if self.context == "episode" else None
    if self.context == "window":
      seen = Message(feedback.role, feedback.observation, images=feedback.images)
      exchanges = (*state.exchanges, (Message("assistant", action), seen))
      state = dataclasses.replace(state, exchanges=exchanges[-self.window :])
      if len(exchanges) > self.window:
        context = (*state.prompt, *(message for pair in state.exchanges for message in pair))
        feedback = dataclasses.replace(feedback, follows=None)
    return state, dataclasses.replace(feedback, context=context)

  def _next_episode(self, state: BlockState) -> tuple[BlockState, tuple[Message, ...]]:
    task, episode = state.task, state.episode + 1
    if not self.same_task:
      if (split := task.data.get("split")) not in ("train", "eval"):
        split = "eval" if task in self.tasks("eval") else "train"
      tasks = self.tasks(split)
      task = tasks[seed_at(task.id, episode) % len(tasks)]
    inner, prompt = checked.reset(self.env, task)
    self.env.close(state.inner)
    return dataclasses.replace(state, inner=inner, episode=episode, turns=0), prompt

  def fork(self, state: BlockState) -> BlockState:
    return dataclasses.replace(state, inner=self.env.fork(state.inner))

  def score_truncated(self, state: BlockState) -> Feedback | None:
    feedback = checked.score_truncated(self.env, state.inner)
    return feedback and dataclasses.replace(feedback, reward=self._share(feedback))

  def _share(self, feedback: Feedback) -> dict[str, float]:
    return {name: value / self.episodes for name, value in feedback.reward_parts.items()}

  def optimal_value(self, state: BlockState) -> float:
    later = (self.episodes - state.episode - 1) * state.value
    return (self.env.optimal_value(state.inner) + later) / self.episodes
