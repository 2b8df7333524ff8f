"""This module checks, before anything is trained, that a run can meet the needs of its parts."""

import functools
import logging
import statistics
from collections.abc import Iterator, Sequence
from typing import Any

from agentrl_jax.core import plugins
from agentrl_jax.core.errors import InputError
from agentrl_jax.core.faults import FailureFilter, attempt
from agentrl_jax.core.parts import Part
from agentrl_jax.core.records import Task
from agentrl_jax.envs import Criterion, Environment, checked
from agentrl_jax.parts.tree import Parts
from agentrl_jax.text.chat import ChatFormat

_log = logging.getLogger(__name__)


def conflicts(parts: Parts) -> Iterator[str]:
  """This yields the reasons why the parts cannot work together. It builds none of them."""
  for choice, part in parts.chosen:
    yield from part.conflicts(parts)
    if parts.rollout.group_size < (size := part.needs.group_size):
      yield f"rollout.group_size must be {size} or more: {choice} compares a group's episodes."


def check_environment(parts: Parts, env: Environment[Any]) -> None:
  """This raises `InputError` if the environment lacks what a part needs, or a search its guide."""
  for choice, part in parts.chosen:
    check_methods(choice, part, env)
    if part.needs.recurring_tasks and not parts.plan.curriculum.tasks_recur(env):
      raise InputError(
        f"{choice} learns from a task's earlier groups, and those of {plugins.name_of(env)} never "
        "recur. Set curriculum.pool, to 256 say."
      )
  if parts.eval.search:
    check_samples_differ(parts.eval.temperature)
  if (search := parts.eval.search) and search.method != "majority":
    if search.guide == "value":
      check_critic(bool(parts.loss.critic))
    elif not parts.prm:
      raise InputError("This search needs a PRM. Train one, or let the value head guide it.")
    else:
      check_guide(parts.prm.reads_gold)
  may_have_seen_hints = parts.cold_start.data or parts.cold_start.hint_rate
  if parts.plan.gives_hints and parts.model.scratch and not may_have_seen_hints:
    _log.warning(
      "A policy from scratch cannot read hints unless cold_start.hint_rate shows it some."
    )


def check_methods(choice: str, part: Part, env: Environment[Any]) -> None:
  """This raises `InputError` if the environment lacks an optional method that the part calls."""
  for method in part.needs.environment:
    if not (env.supports(method) if hasattr(Environment, method) else hasattr(env, method)):
      raise InputError(
        f"{choice} needs the environment's `{method}` method, and {plugins.name_of(env)} has "
        f"none. Write one, or {part.needs.otherwise}."
      )
  if "rubric" in part.needs.environment:
    with checked.stopping_on_faults():
      lines = env.rubric(env.tasks("train")[0])
    if not isinstance(lines, Sequence) or not all(isinstance(line, Criterion) for line in lines):
      raise InputError(
        f"`rubric` must return a list of agentrl_jax.envs.Criterion, not {lines!r:.80}."
      )


def check_samples_differ(temperature: float) -> None:
  """This refuses a search under greedy decoding."""
  if not temperature:
    raise InputError("A search needs different samples. Set eval.temperature above 0.")


def check_guide(reads_gold: bool) -> None:
  """This refuses to let a PRM guide a search if it reads the right answer."""
  if reads_gold:
    raise InputError("This PRM reads the right answer, so it may not guide a search. Use another.")


def check_critic(is_trained: bool) -> None:
  """This refuses to let the value head guide a search if RL does not train it."""
  if not is_trained:
    raise InputError("The value head is untrained, so it cannot guide. Train with method=ppo.")


def check_prompts_fit(env: Environment[Any], chat: ChatFormat, max_tokens: int) -> None:
  """This raises `InputError` if a typical prompt leaves no room to reply.

  An agent is started only until it has once made a request.
  """
  agent_has_run = False

  def length(task: Task) -> int:
    nonlocal agent_has_run
    state, prompt = checked.reset(env, task)
    env.close(state)
    agent_has_run |= env.runs_agent(task)
    return len(env.context_format(task, chat).prompt(prompt))

  tasks = (x for x in env.tasks("train")[:16] if not (agent_has_run and env.runs_agent(x)))
  outcomes = (attempt(functools.partial(length, task)) for task in tasks)
  typical = statistics.median_high(FailureFilter().filter(outcomes, needed=True))
  if typical >= max_tokens:
    raise InputError(f"rollout.max_tokens={max_tokens} is too low: a prompt alone takes {typical}.")
