"""This module lets a person, or a player without a model, act in an environment."""

import random
import sys
from typing import Any

from agentrl_jax.core import trees
from agentrl_jax.core.faults import finite
from agentrl_jax.core.records import Feedback, Message, Task, replaced
from agentrl_jax.core.seeding import rng_at
from agentrl_jax.envs import Environment, checked
from agentrl_jax.envs.mixture import member_for
from agentrl_jax.envs.protocol import Player, action_for, with_ending
from agentrl_jax.text.terminal import (
  format_image,
  format_message,
  message_text,
  outcome_line,
  with_image_words,
)


def person(state: Any, rng: random.Random) -> str:
  """This reads an action from the terminal. A line that ends in a backslash goes on."""
  lines = [input(f"{'you':>8} | ")]
  while lines[-1].endswith("\\"):
    lines[-1:] = [lines[-1][:-1], input(f"{'':>8} | ")]
  return "\n".join(lines)


def _show(*shown: Message | Feedback) -> None:
  for image in (image for each in shown for image in each.images if sys.stdout.isatty()):
    print(format_image(image))


@checked.stopping_on_faults()
def play(env: Environment[Any], task: Task, player: Player, max_turns: int, seed: int) -> bool:
  """This plays and prints one episode. It returns False if the input ran out."""
  state, prompt = checked.reset(env, task)
  rng, total, member = rng_at(seed, "play", task.id), 0.0, member_for(env, task)
  try:
    print(*(format_message(each.role, message_text(vars(each))) for each in prompt), sep="\n")
    _show(*prompt)
    for _ in range(max_turns):
      action = player(state, rng)
      state, feedback = checked.step(env, state, action_for(member, prompt, action), rng)
      total += (reward := sum(finite(feedback.reward_parts).values()))
      notes = ["not understood"] * (not feedback.valid) + [f"reward {reward:g}"] * bool(reward)
      notes += ["the agent's context is rewritten"] * feedback.rewrites_context
      seen = with_image_words(feedback.observation, vars(feedback))
      new = [] if seen else trees.last_observations(feedback.context or ())
      lines = [("agent", action * (player is not person)), ("env", seen)]
      lines += [(message.role, message_text(vars(message))) for message in new]
      for speaker, text in [*lines, ("note", ", ".join(notes))]:
        if text:
          print(format_message(speaker, text))
      _show(feedback, *new)
      if feedback.done:
        stop = "max_turns" if feedback.truncated else "done"
        break
    else:
      stop, ending = "max_turns", checked.score_truncated(env, state)
      feedback = with_ending(replaced(feedback, reward=0.0), ending)
      total += sum(feedback.reward_parts.values())
  except EOFError:
    print()
    return False
  except BrokenPipeError:  # As in `agentrl play | head`.
    sys.stdout = None
    return False
  finally:
    env.close(state)
  print(outcome_line(feedback.success, total, stop))
  return True
