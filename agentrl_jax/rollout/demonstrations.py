"""This module records demonstrations as text, and tokenizes conversations into episodes."""

import random
import re
import sys
from collections.abc import Sequence
from typing import Any

from agentrl_jax.core.errors import InputError
from agentrl_jax.core.records import Episode, Origin, Segment, StopReason, Task, Turn
from agentrl_jax.data.conversations import Conversation
from agentrl_jax.envs import checked
from agentrl_jax.envs.match import Match
from agentrl_jax.envs.mixture import member_for, mixture_in
from agentrl_jax.envs.multi_agent import roles_of
from agentrl_jax.envs.protocol import Environment, Player, action_for
from agentrl_jax.rollout.episode import (
  Budgets,
  EpisodeBuilder,
  prompt_segment,
  with_hint,
  written_action,
)
from agentrl_jax.text.chat import ChatFormat

_LAST_TAG = re.compile(r"(</[\w.-]+>)\s*\Z")


def demonstrate(
  env: Environment[Any],
  task: Task,
  player: Player,
  rng: random.Random,
  max_turns: int,
  hint: str = "",
) -> Conversation:
  """This lets a scripted player, such as the environment's oracle, act on a task as text."""
  state, prompt = checked.reset(env, task)
  exchanges, member = [], member_for(env, task)
  try:
    for _ in range(max_turns):
      action = player(state, rng)
      state, feedback = checked.step(env, state, action_for(member, prompt, action), rng)
      exchanges.append((action, feedback))
      if feedback.done:
        break
  finally:
    env.close(state)
  stops = None if member is env else tuple(member.stop_strings)
  return Conversation(task.id, with_hint(prompt, hint), tuple(exchanges), stop_strings=stops)


def demonstrate_sides(
  env: Environment[Any],
  task: Task,
  player: Player,
  rng: random.Random,
  max_turns: int,
  hint: str = "",
) -> list[Conversation]:
  """This is `demonstrate` for any environment. A match gives a conversation for each agent."""
  if not (roles := roles_of(member := member_for(env, task))):
    return [demonstrate(env, task, player, rng, max_turns, hint)]
  match, stops = Match(env, task), None if member is env else tuple(member.stop_strings)
  try:
    match.play(dict.fromkeys(roles, player), rng, max_turns)
  finally:
    env.close(match.state)
  return [
    Conversation(task.id, match.prompts[agent], tuple(exchanges), stop_strings=stops)
    for agent, exchanges in match.exchanges.items()
  ]


def stops_of(env: Environment[Any], conversation: Conversation) -> Sequence[str]:
  """This returns the strings that would end a written conversation's replies in a rollout.

  Only an agent's requests name its tools, so their closing tags are read from the replies.
  """
  if conversation.stop_strings is not None:
    return conversation.stop_strings
  if mixture := mixture_in(env):  # A file does not say which member a conversation is of.
    return [stop for member in mixture.envs.values() for stop in stops_of(member, conversation)]
  calls = (text for text, feedback in conversation.exchanges if feedback.inline)
  tags = {tag for text in calls for tag in _LAST_TAG.findall(text)} - {*env.stop_strings}
  has_agent = tags and env.runs_agent(env.tasks("train")[0])
  return (*env.stop_strings, *sorted(tags)) if has_agent else env.stop_strings


def tokenize(
  conversation: Conversation, chat: ChatFormat, budgets: Budgets, stop_strings: Sequence[str]
) -> Episode:
  """This returns the episode that would result if the policy had sampled these replies.

  The episode ends before the first reply that does not fit the budgets.
  """
  conversation = conversation.opened()
  task, root = Task(conversation.place), prompt_segment(chat, conversation.prompt)
  builder = EpisodeBuilder(chat, budgets, task, conversation.prompt, root)
  for turn, (text, feedback) in enumerate(conversation.exchanges, 1):
    is_cut = conversation.cut and turn == len(conversation.exchanges)
    tokens, text = written_action(chat, builder.context, text, stop_strings, is_cut=is_cut)
    if builder.stop or len(tokens) > builder.room:
      break
    action = Segment(tuple(tokens), Origin.DEMONSTRATION, builder.context)
    masked = (True,) * len(tokens) if turn - 1 in conversation.untrained else ()
    builder.add_turn(Turn(action, text, feedback, masked=masked))
  return builder.build(builder.stop or StopReason.MAX_TOKENS)


def tokenize_whole(
  conversation: Conversation, chat: ChatFormat, max_tokens: int, stop_strings: Sequence[str]
) -> Episode:
  """This tokenizes a whole conversation, and raises `InputError` if it exceeds `max_tokens`.

  A PRM needs that, because its labels would not match an episode that was cut short.
  """
  most = sys.maxsize
  episode = tokenize(conversation, chat, Budgets(most, most, most, most), stop_strings)
  if (longest := max(len(turn.action.all_tokens()) for turn in episode.turns)) > max_tokens:
    raise InputError(
      f"{conversation.place}: its {longest} tokens are more than rollout.max_tokens={max_tokens}. "
      "Raise that, or shorten it."
    )
  return episode
