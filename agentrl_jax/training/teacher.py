"""Where demonstrations come from: a chat-format file, or the environment."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

from ml_collections import ConfigDict

from agentrl_jax.data.conversations import Conversation, read_conversations
from agentrl_jax.envs.protocol import Environment, Player, players
from agentrl_jax.errors import InputError
from agentrl_jax.rollout import threads
from agentrl_jax.rollout.demonstrations import demonstrate
from agentrl_jax.seeding import rng_at
from agentrl_jax.text.calls import SYNTAXES
from agentrl_jax.training import hosts
from agentrl_jax.training.logs import progress_bar
from agentrl_jax.training.order import batch_at

Teacher = Callable[[int, int], list[Conversation]]  # (step, batch size)

_TOKENIZER_EPISODES = 1000


def choose_teacher(config: ConfigDict, env: Environment[Any]) -> Teacher:
  cold_start, address = config.cold_start, (config.seed, "cold start")
  limit = cold_start.demonstrations
  if cold_start.data:
    syntax = SYNTAXES[getattr(env, "syntax", config.env.syntax)]
    try:
      conversations = read_conversations(cold_start.data, syntax, config.data.columns)
    except InputError as error:
      raise InputError(f"cold_start.data: {error}") from error
    if limit > len(conversations):
      raise InputError(
        f"cold_start.demonstrations={limit}, but cold_start.data has only {len(conversations)}."
      )
    chosen = batch_at(conversations, 1, limit, address) if limit else conversations
    return lambda step, size: batch_at(chosen, step, size, address)

  rate, known = cold_start.expert_rate, players(env)
  for method, needed in (("oracle", rate > 0), ("random_action", rate < 1)):
    if cold_start.steps and needed and not env.supports(method):
      raise InputError(
        f"The cold start needs the environment's `{method}` method at cold_start.expert_rate="
        f"{rate} (1 takes only `oracle`, and 0 only `random_action`). Write one, give "
        "cold_start.data, or set cold_start.steps=0."
      )

  def teach(step: int, size: int) -> list[Conversation]:
    tasks, turns = batch_at(env.tasks("train"), step, size, address), config.rollout.max_turns

    def play(index: int) -> Conversation:
      rng = rng_at(*address, "luck", step, index)
      player = known["oracle" if rng.random() < rate else "random"]
      return demonstrate(env, tasks[index], player, rng, turns)

    with threads.executor(config.rollout.workers, "teacher") as pool:
      return hosts.joined(lambda: list(pool.map(play, hosts.own(size))))

  fixed = functools.cache(lambda: teach(1, limit))
  return (lambda step, size: batch_at(fixed(), step, size, address)) if limit else teach


def task_text(config: ConfigDict, env: Environment[Any], teacher: Teacher) -> Iterator[str]:
  """Text to train a tokenizer on: training tasks, played by whoever can play them."""
  known = players(env)
  cast: list[Player] = [known[name] for name in ("oracle", "random") if name in known]
  cast = cast or [lambda state, rng: ""]
  rng, turns = rng_at("tokenizer"), config.rollout.max_turns
  conversations = teacher(1, _TOKENIZER_EPISODES) if config.cold_start.data else []
  tasks = env.tasks("train")[:_TOKENIZER_EPISODES]
  with progress_bar("tokenizer text", 0, len(tasks), show=config.log.progress, unit="task") as bar:
    for index, task in enumerate(tasks):
      conversations.append(demonstrate(env, task, cast[index % len(cast)], rng, turns))
      bar.update()
  for conversation in conversations:
    yield from (message.content for message in conversation.prompt)
    for action, feedback in conversation.exchanges:
      yield from (action, feedback.observation)
