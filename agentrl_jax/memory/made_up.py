"""This module makes up notes, from which a policy from scratch learns to follow a memory."""

import random
from typing import Any

from agentrl_jax.core.records import Task
from agentrl_jax.envs.protocol import Environment
from agentrl_jax.memory.notes import Note, as_hint, case, situation_of
from agentrl_jax.rollout.demonstrations import demonstrate

_MOST_BAD_CASES = 3
_WITH_GOOD_CASE = 0.8


def made_up_notes(
  env: Environment[Any], task: Task, rng: random.Random, max_turns: int
) -> tuple[str, random.Random]:
  """This returns some cases of a task, and the generator with which the random player follows them.

  The good case is a random episode like the bad ones, so it teaches nothing about the environment.
  """

  def played(seed: int, is_good: bool) -> Note:
    shown = demonstrate(env, task, env.random_action, random.Random(seed), max_turns)
    return case(situation_of(shown.prompt), [action for action, _ in shown.exchanges], is_good)

  seed, others = rng.getrandbits(64), [rng.getrandbits(64) for _ in range(_MOST_BAD_CASES)]
  bad = dict.fromkeys(played(each, False) for each in others[: rng.randint(0, _MOST_BAD_CASES)])
  bad.pop(played(seed, False), None)
  notes = [*bad, *[played(seed, True)] * (rng.random() < _WITH_GOOD_CASE)]
  return as_hint(rng.sample(notes, len(notes))), random.Random(seed)
