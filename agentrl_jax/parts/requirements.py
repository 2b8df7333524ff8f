"""This module checks, before anything is trained, that a run can meet the needs of its parts."""

import dataclasses
import functools
import itertools
import logging
import statistics
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from agentrl_jax.analysis import metrics
from agentrl_jax.core import copies, plugins
from agentrl_jax.core.errors import InputError, naming
from agentrl_jax.core.faults import FailureFilter, attempt
from agentrl_jax.core.parts import Part
from agentrl_jax.core.records import Task
from agentrl_jax.core.seeding import rng_at
from agentrl_jax.envs import Criterion, Environment, checked
from agentrl_jax.envs.mixture import members_of, name_without
from agentrl_jax.envs.multi_agent import roles_of
from agentrl_jax.envs.protocol import players
from agentrl_jax.parts.tree import Parts
from agentrl_jax.rollout.demonstrations import demonstrate
from agentrl_jax.text.chat import ChatFormat

_log = logging.getLogger(__name__)
_TRIAL_TASKS = 16


def conflicts(parts: Parts, *, trains: bool = True) -> Iterator[str]:
  """This yields the reasons why the parts cannot work together. It builds none of them.

  An evaluation set does not train, and so uses no built-in reward term.
  """
  for choice, part in parts.chosen:
    if not trains and part in parts.reward.built_in:
      continue
    yield from part.conflicts(parts)
    is_by_role = choice.startswith("roles.estimators")  # A role may have several agents.
    if parts.rollout.group_size < (size := part.needs.group_size) and not is_by_role:
      yield f"rollout.group_size must be {size} or more: {choice} compares a group's episodes."
  yield from copies.conflicts(parts.copies)


def conflicts_of_variants(parts: Parts) -> Iterator[str]:
  """This yields the reasons why a config's phases cannot follow one another."""
  if parts.phases and parts.eval.search:
    yield "eval.search cannot end a run with phases. Search afterwards with `agentrl eval`."
  pairs = itertools.pairwise(zip((parts, *parts.phases), parts.spans, strict=True))
  for index, ((last, before), (phase, span)) in enumerate(pairs):
    is_new = not phase.keeps_prm_of(last, same_reference=span.reference == before.reference)
    if is_new and (own := phase.prm and phase.prm.learning) and (own.data or own.source):
      yield (
        f"phases.{index} starts a new PRM from the reference model, so it would not have what "
        "prm.data or prm.source gave. Keep prm.name and the reference, or use two runs."
      )


@dataclasses.dataclass(frozen=True)
class Environments:
  """These are all the environments of a run."""

  own: Environment[Any]  # The cold start and evaluation use this, and RL does without phases.
  phases: Sequence[Environment[Any]]
  eval_sets: Mapping[str, Environment[Any]]

  @classmethod
  def checked(cls, parts: Parts) -> "Environments":
    """This builds them, and raises `InputError` if one lacks what the run needs of it."""
    built: list[Any] = []

    def build(place: str, own: Parts, *, trains: bool) -> Environment[Any]:
      with naming(place):
        env = own.build_environment(built=built)
        own.roles.check(own, env, trains=trains, inherited=parts.roles.eval_players)
        if trains:
          check_environment(own, env)
        if own.eval.tasks < (count := len(members_of(env))) and not place.startswith("phases"):
          raise InputError(f"eval.tasks is shared by {count} members. Raise it to {count} or more.")
        return env

    found = cls(
      build("", parts, trains=True),
      [build(f"phases.{index}", x, trains=True) for index, x in enumerate(parts.phases)],
      {name: build(f"eval.sets.{name}", x, trains=False) for name, x in parts.eval_sets.items()},
    )
    if problem := found.why_not_reported(parts, parts.checkpoint.best):
      raise InputError(f"checkpoint.best={parts.checkpoint.best}, but {problem}")
    return found

  def check_prompts_fit(self, parts: Parts, chat: ChatFormat) -> None:
    """This raises `InputError` if a typical prompt of any of them leaves no room to reply."""
    each = [("", parts, self.own)]
    each += [(f"phases.{i}", parts.phases[i], env) for i, env in enumerate(self.phases)]
    each += [(f"eval.sets.{n}", parts.eval_sets[n], env) for n, env in self.eval_sets.items()]
    done = set()
    for place, own, env in each:
      for name, member in members_of(env).items():
        if (key := (id(member), own.rollout.max_tokens)) not in done:
          done.add(key)
          with naming(place), naming(name and f"the mixture's member {name}"):
            check_prompts_fit(member, chat, own.rollout.max_tokens)

  def why_not_reported(self, parts: Parts, name: str) -> str | None:
    """This says if a metric names a set, a member or a function that evaluation does not have."""
    eval_set, member, metric = metrics.split_name(name)
    members = members_of(self.eval_sets.get(eval_set, self.own))
    custom = metric.removeprefix("custom/") * metric.startswith("custom/")
    for kind, wanted, known in (
      ("evaluation set", eval_set, self.eval_sets),
      ("member", member, members),
      ("function in log.metrics", custom, parts.log.metrics),
    ):
      if wanted and wanted not in known:
        return f"there is no {kind} called {wanted}. There are: {', '.join(known) or 'none'}."
    if (eval_set or member) and metric.startswith("prm/"):
      return "a PRM's metrics are only of the main evaluation as a whole."
    return None


def check_environment(parts: Parts, env: Environment[Any]) -> None:
  """This raises `InputError` if the environment lacks what a part needs, or a search its guide."""
  problems = []
  for choice, part in parts.chosen:
    try:
      check_methods(choice, part, env)
    except InputError as error:
      problems.append(str(error))
  if problems:
    raise InputError("\n".join(dict.fromkeys(problems)))
  for choice, part in parts.chosen:
    for member in members_of(env).values() if part.needs.recurring_tasks else ():
      if not parts.plan.curriculum.tasks_recur(member):
        raise InputError(
          f"{choice} learns from a task's earlier groups, and those of {plugins.name_of(member)} "
          "never recur. Set curriculum.pool, to 256 say."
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
      check_stands_alone(parts.prm.plays_tasks)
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
        f"{choice} needs the environment's `{method}` method, and {name_without(env, method)} "
        f"has none. Write one, or {part.needs.otherwise}."
      )
  for name in part.needs.reports:
    members = members_of(env).values()
    silent = [member for member in members if not _may_report(member, name)]
    if len(silent) >= (len(members) if part.needs.from_any_member else 1):
      raise InputError(
        f"{choice} reads {name!r} in Feedback.info, which {plugins.name_of(silent[0])} did not "
        f"report in its trial episodes. Add it, or {part.needs.otherwise}."
      )
  if "rubric" in part.needs.environment:
    with checked.stopping_on_faults():
      lines = env.rubric(env.tasks("train")[0])
    if not isinstance(lines, Sequence) or not all(isinstance(line, Criterion) for line in lines):
      raise InputError(
        f"`rubric` must return a list of agentrl_jax.envs.Criterion, not {lines!r:.80}."
      )


def _may_report(env: Environment[Any], name: str) -> bool:
  """This is false if scripted players try tasks from all over the set, and never get that info."""
  tasks, scripts = env.tasks("train"), [] if roles_of(env) else list(players(env).values())
  tried = (tasks[n] for n in range(0, len(tasks), -(-len(tasks) // _TRIAL_TASKS)))
  turns = max(env.turns_needed, 16)
  shown = (demonstrate(env, task, x, rng_at("trial"), turns) for task in tried for x in scripts)
  with checked.stopping_on_faults():
    return not scripts or any(name in x.info for each in shown for _, x in each.exchanges)


def check_samples_differ(temperature: float) -> None:
  """This refuses a search under greedy decoding."""
  if not temperature:
    raise InputError("A search needs different samples. Set eval.temperature above 0.")


def check_guide(reads_gold: bool) -> None:
  """This refuses to let a PRM guide a search if it reads the right answer."""
  if reads_gold:
    raise InputError("This PRM reads the right answer, so it may not guide a search. Use another.")


def check_stands_alone(plays_tasks: bool) -> None:
  """This refuses a reward model outside training if it needs each episode's whole task."""
  if plays_tasks:
    raise InputError(
      "This reward model calls each task's tools, so it scores only in its own run's RL and "
      "evaluations. To search, score or export, train prm.name=reward_model."
    )


def check_critic(is_trained: bool) -> None:
  """This refuses to let the value head guide a search if RL does not train it."""
  if not is_trained:
    raise InputError(
      "The value head is untrained, so it cannot guide. Train with method=ppo or ppo_separate."
    )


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
