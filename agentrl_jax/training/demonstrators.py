"""This module supplies demonstrations, from a file of conversations or from the environment."""

import dataclasses
import functools
import itertools
import random
from collections.abc import Iterator, Sequence
from typing import Any

from agentrl_jax.core.errors import InputError
from agentrl_jax.core.faults import FailureFilter, attempt, finite
from agentrl_jax.core.records import Episode, Task
from agentrl_jax.core.seeding import rng_at
from agentrl_jax.core.shuffling import batch_at
from agentrl_jax.data.conversations import Conversation, read_conversations
from agentrl_jax.distributed import hosts
from agentrl_jax.envs.mixture import members_of, name_without
from agentrl_jax.envs.multi_agent import most_agents, roles_of
from agentrl_jax.envs.protocol import Environment, Player, players
from agentrl_jax.memory.made_up import made_up_notes
from agentrl_jax.parts.cold_start import ColdStart
from agentrl_jax.parts.environment import EnvironmentParts
from agentrl_jax.parts.rollout import Rollout
from agentrl_jax.rewards.terms import predictions
from agentrl_jax.rollout import threads
from agentrl_jax.rollout.demonstrations import demonstrate, demonstrate_sides, stops_of, tokenize
from agentrl_jax.rollout.requests import hint_of
from agentrl_jax.rollout.retries import contrast_hint
from agentrl_jax.rollout.runner import EpisodeSpec
from agentrl_jax.runs.progress import progress_bar
from agentrl_jax.text import shorten
from agentrl_jax.text.native_calls import syntax_named

_TOKENIZER_EPISODES = 1000
_TOKENIZER_CHARACTERS = 1 << 24  # The tokenizer's text gets no more episodes after this many.
_CUT_WEIGHT = 8  # An observation that was cut counts this many times, as it was costly to make.


@dataclasses.dataclass
class Demonstrator:
  """A demonstrator gives each supervised update its batch, which depends only on its number.

  The batch comes from `cold_start.data`, or else is played by the environment's oracle and its
  random player. A demonstration that fails is left out.
  """

  env: Environment[Any]
  settings: ColdStart
  formats: EnvironmentParts  # It gives the call syntax and the column names of files.
  rollout: Rollout
  seed: int
  experts_only: bool = False  # During RL the oracle plays every demonstration, without hints.

  def __post_init__(self) -> None:
    """This reads any file and checks the environment, so that a mistake is found early."""
    settings, limit = self.settings, self.settings.demonstrations
    self._address, self._failures = (self.seed, "cold start"), FailureFilter()
    self._fixed: list[Conversation] = []  # If there are any, all batches are drawn from these.
    self._rates = (1, 0) if self.experts_only else (settings.expert_rate, settings.hint_rate)
    if settings.data:
      syntax = syntax_named(getattr(self.env, "syntax", self.formats.syntax))
      try:
        found = read_conversations(settings.data, syntax, self.formats.columns, self.formats.sees)
      except InputError as error:
        raise InputError(f"cold_start.data: {error}") from error
      if limit > len(found):
        raise InputError(
          f"cold_start.demonstrations={limit}, but cold_start.data has only {len(found)}."
        )
      self._fixed = batch_at(found, 1, limit, self._address) if limit else found
    for method, needed in (("oracle", sum(self._rates)), ("random_action", sum(self._rates) < 1)):
      if settings.steps and not settings.data and needed and not self.env.supports(method):
        if any(x.runs_agent(x.tasks("train")[0]) for x in members_of(self.env).values()):
          raise InputError("An agent has no oracle. Set cold_start.data, or cold_start.steps=0.")
        raise InputError(
          f"The cold start needs the environment's `{method}` method at cold_start.expert_rate="
          f"{self._rates[0]} (1 takes only `oracle`, and 0 only `random_action`), and "
          f"{name_without(self.env, method)} has none. Write one, give cold_start.data, or set "
          "cold_start.steps=0."
        )

  @property
  def batch_size(self) -> int:
    """This is the most episodes in an update. A played match gives one for each of its agents."""
    is_played = not (self.settings.data or self.settings.demonstrations)
    return self.settings.batch_size * (most_agents(self.env) if is_played else 1)

  def conversations(self, step: int, size: int) -> list[Conversation]:
    """This returns the demonstrations of an update, counted from 1, as text."""
    if self.settings.demonstrations and not self._fixed:
      self._fixed = self._play(1, self.settings.demonstrations)
    return (
      batch_at(self._fixed, step, size, self._address) if self._fixed else self._play(step, size)
    )

  def episodes(self, step: int, spec: EpisodeSpec) -> list[Episode]:
    """This returns an update's demonstrations, with the tokens that a rollout would give them."""
    shown = self.conversations(step, self.settings.batch_size)
    return [tokenize(each, spec.chat, spec.budgets, stops_of(self.env, each)) for each in shown]

  def for_rl_on(self, env: Environment[Any]) -> "Demonstrator":
    """This returns a demonstrator for another environment, which has no cold start."""
    settings = dataclasses.replace(self.settings, steps=0)
    return self if env is self.env else dataclasses.replace(self, env=env, settings=settings)

  def text_with(self, others: Sequence[Environment[Any]], *, show: bool) -> Iterator[str]:
    """This yields `tokenizer_text` for each member of its own environment and of the `others`."""
    members = {id(x): x for env in (self.env, *others) for x in members_of(env).values()}
    first, *later = members.values()
    yield from self.for_rl_on(first).tokenizer_text(show=show)
    settings = dataclasses.replace(self.settings, steps=0, data="")  # A file counts only once.
    for env in later:
      yield from dataclasses.replace(self, env=env, settings=settings).tokenizer_text(show=show)

  def tokenizer_text(self, *, show: bool) -> Iterator[str]:
    """This yields text to train a tokenizer on, from training tasks and any demonstrations."""
    env, known, rng = self.env, players(self.env), rng_at("tokenizer")
    able: list[Player] = [known[name] for name in ("oracle", "random") if name in known]
    able = able or [lambda state, rng: ""]
    conversations = self.conversations(1, _TOKENIZER_EPISODES) if self.settings.data else []
    tasks, room = env.tasks("train")[:_TOKENIZER_EPISODES], _TOKENIZER_CHARACTERS

    def text_of(conversation: Conversation) -> list[str]:
      nonlocal room
      texts = [message.content for message in conversation.prompt]
      for action, feedback in conversation.exchanges:
        texts += [action, observation := self._cut(feedback.observation)]
        room -= len(observation) * _CUT_WEIGHT * (observation != feedback.observation)
      room -= sum(map(len, texts))
      return texts

    def row_text(task: Task) -> list[str]:
      nonlocal room
      texts = [self._cut(cell) for cell in task.data.values() if isinstance(cell, str)]
      room -= sum(map(len, texts))
      return texts

    def play(index: int) -> list[str]:
      bar.update()
      if env.runs_agent(tasks[index]):  # Its prompts are known only from `cold_start.data`.
        return row_text(tasks[index])
      hint = self._hinted(tasks[index], rng)[0] if self.settings.hint_rate else ""
      player = able[index % len(able)]
      sides = demonstrate_sides(env, tasks[index], player, rng, self.rollout.max_turns, hint)
      texts = [text for side in sides for text in text_of(side)]
      if roles_of(env):  # A role's later contexts may have words that no first prompt has.
        contexts = (feedback.context for side in sides for _, feedback in side.exchanges)
        texts += [self._cut(message.content) for each in contexts for message in each or ()]
      return texts

    episodes = [text_of(each) for each in conversations if room > _TOKENIZER_CHARACTERS // 2]
    room = max(room, _TOKENIZER_CHARACTERS // 2)  # A file leaves half to the environment.
    with progress_bar("tokenizer text", 0, len(tasks), show=show, unit="task") as bar:
      outcomes = (attempt(functools.partial(play, i)) for i in range(len(tasks)) if room > 0)
      episodes += FailureFilter().filter(outcomes, needed=True)
    yield from itertools.chain.from_iterable(episodes)

  def _hinted(self, task: Task, rng: random.Random) -> tuple[str, Player, random.Random]:
    """This returns a hint, and the player that follows it with the generator to play by."""
    env, known, turns = self.env, players(self.env), self.rollout.max_turns
    if self.settings.hints == "predictions":
      return predictions.REQUEST, predictions.random_prediction, rng
    if self.settings.hints == "notes":
      hint, rng = made_up_notes(env, task, rng, turns)
      return hint, known["random"], rng
    if self.settings.hints == "rubric":
      hint = hint_of([criterion for criterion in env.rubric(task) if rng.random() < 0.75])
    else:
      shown = (demonstrate(env, task, known[name], rng, turns) for name in ("oracle", "random"))
      hint = contrast_hint(*([action for action, _ in each.exchanges] for each in shown))
    return hint, known["oracle"], rng

  def _cut(self, observation: str) -> str:
    """This drops the part of an observation that cannot be among its tokens in an episode."""
    limit = self.rollout.max_observation_tokens * shorten.MAX_CHARACTERS_PER_TOKEN
    return shorten.to_characters(observation, limit)

  def _play(self, step: int, size: int) -> list[Conversation]:
    env, known, (expert, hinted) = self.env, players(self.env), self._rates
    tasks = batch_at(env.tasks("train"), step, size, self._address)

    def shortened(shown: Conversation) -> Conversation:
      exchanges = ((text, shorten.feedback(each, self._cut)) for text, each in shown.exchanges)
      return dataclasses.replace(shown, exchanges=tuple(exchanges))

    def play(index: int) -> list[Conversation]:
      rng = rng_at(*self._address, "luck", step, index)
      draw = rng.random()
      player, hint = known["oracle" if draw < expert + hinted else "random"], ""
      if expert <= draw < expert + hinted:
        hint, player, rng = self._hinted(tasks[index], rng)
      sides = demonstrate_sides(env, tasks[index], player, rng, self.rollout.max_turns, hint)
      return list(map(shortened, sides))

    with threads.executor(self.rollout.workers, "demonstration") as pool:
      own = [functools.partial(play, index) for index in hosts.own(size)]
      outcomes = hosts.joined(lambda: list(pool.map(attempt, own)))
    played = self._failures.filter(outcomes, needed=bool(self.settings.demonstrations))
    return list(itertools.chain.from_iterable(played))


def expert_episode(spec: EpisodeSpec, seed: int, task: Task, hint: str = "") -> Episode:
  """This returns the oracle's episode of a task, with the user's reward terms and any hint."""
  env, budgets, rng = spec.env, spec.budgets, rng_at(seed, "expert", task.id)
  shown = demonstrate(env, task, players(env)["oracle"], rng, budgets.max_turns, hint)
  episode = dataclasses.replace(
    tokenize(shown, spec.chat, budgets, stops_of(env, shown)), task=task
  )
  if episode.policy_tokens > budgets.max_policy_tokens:
    raise InputError(f"The oracle's turns on task {task.id} need a higher rollout.max_turn_tokens.")
  finite(episode.reward_parts)
  terms = finite({name: term(episode) for name, term in spec.reward_terms.items()})
  return dataclasses.replace(episode, final_rewards=terms)
