"""This module builds the phases of RL, and carries a run's state from each to the next.

The checkpoint of a phase's last step holds that phase's state. The next phase begins from it in the
same way whether or not the run was resumed in between.
"""

import dataclasses
import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from agentrl_jax.core.copies import ModelCopy
from agentrl_jax.core.errors import naming
from agentrl_jax.core.roles import is_trained
from agentrl_jax.core.step import Step
from agentrl_jax.envs.mixture import members_of
from agentrl_jax.learner.optimizer import (
  States,
  abstract_state,
  abstract_trained,
  init_state,
  reset_optimizer,
)
from agentrl_jax.models import lora
from agentrl_jax.models.decoder import Params
from agentrl_jax.models.huggingface import classifiers
from agentrl_jax.parts.phases import Span
from agentrl_jax.parts.requirements import Environments
from agentrl_jax.parts.resources import AT_STEP_0, Starts
from agentrl_jax.parts.roles import REFERENCE
from agentrl_jax.parts.tree import Parts
from agentrl_jax.prm.linear import Linear
from agentrl_jax.rollout import curriculum
from agentrl_jax.rollout.mixing import DRAWN
from agentrl_jax.runs import saved
from agentrl_jax.runs.checkpoints import Checkpoints
from agentrl_jax.training.assembly import Assembly, assemble
from agentrl_jax.training.demonstrators import Demonstrator
from agentrl_jax.training.policy import Policy
from agentrl_jax.training.start import with_new_models

_STORED_EPISODES = "_replay", "_wins", "_buffer"  # The memory's replay buffers have these names.


@dataclasses.dataclass(frozen=True, eq=False)
class Phase:
  """A phase is a span of RL steps, with the loop that makes them.

  The config's own settings are a phase too, with no `index`. If the config lists phases, that one
  holds only step 0.
  """

  parts: Parts
  built: Assembly
  span: Span
  index: int | None = None
  own_players: Sequence[str] = ()  # These have train states by now, even if their roles have ended.
  needs_reference: bool = False  # A part reads the reference model, or that plays a role.

  def other_states(self) -> States:
    """This returns the shapes of the train states that it has besides the policy's."""
    learner, prm = self.built.loop.learner, self.built.loop.prm_trainer.abstract_state()
    own = {name: abstract_state(learner.decoder, learner.optimizer) for name in self.own_players}
    return {**own, **self.built.loop.copies.abstract_states()} | ({"prm": prm} if prm else {})

  def snapshots(self, step: int) -> Collection[int]:
    """This returns the checkpoints that its league needs after one of its steps."""
    league = self.built.spec.lineup.league
    return league.needed(step) if league else ()

  def step(self, number: int, memory: Mapping[str, Any]) -> Step:
    """This returns one of the phase's steps."""
    parts, schedules = self.parts, self.span.schedules
    recur = any(map(parts.plan.curriculum.tasks_recur, members_of(self.built.spec.env).values()))
    total, place = parts.schedule_steps(schedules), (self.index or 0, schedules.start)
    return Step(number, total, parts.seed, dict(memory), {}, recur, *place)

  def reference(self, checkpoints: Checkpoints, states: States) -> Params | None:
    """This loads the reference model, if a part reads it."""
    if not self.needs_reference:
      return None
    return lora.join(self._reference_weights(checkpoints), states["policy"].frozen)

  def begin(
    self, last: "Phase", first: Step, states: States, checkpoints: Checkpoints
  ) -> tuple[Step, States]:
    """This turns the step and the states that follow the `last` phase into this one's.

    It donates the arrays of `states`.
    """
    last.built.rollouts.close()
    learner, trainer = self.built.loop.learner, self.built.loop.prm_trainer
    decoder, optimizer = learner.decoder, learner.optimizer
    keeps_prm = _keeps_prm(self.parts, self.span, last)
    copies = [each for each in last.parts.copies if _is_among(each, self.parts.copies)]
    ended = {each.name for each in last.parts.copies if each not in copies}
    ended |= set() if keeps_prm else {"prm"}
    states = {name: state for name, state in states.items() if name not in ended}
    if self.span.resets_optimizer:
      learned = [*filter(is_trained, states)] + ["prm"] * (keeps_prm and self.parts.learns_prm)
      learned += [each.name for each in copies if each.is_trained]
      states |= {name: reset_optimizer(decoder, optimizer, states[name]) for name in learned}
    if not keeps_prm and self.parts.learns_prm:
      states["prm"] = init_state(decoder, optimizer, self._reference_weights(checkpoints))
    elif not keeps_prm and isinstance(trainer.prm, Linear):
      states["prm"] = trainer.prm.first_state()
    return self.step(first.number, self.memory_from(last, first.memory)), with_new_models(
      self.built, states
    )

  def memory_from(self, last: "Phase", memory: Mapping[str, Any]) -> dict[str, Any]:
    """This returns the part of the `last` phase's memory that still holds in this one."""
    ours, theirs = self.parts, last.parts
    has_tasks = ours.has_tasks_of(theirs)
    has_curriculum = has_tasks and ours.plan.curriculum == theirs.plan.curriculum
    has_method = ours.has_method_of(theirs) and self.span.reference == last.span.reference

    def holds(name: str) -> bool:
      if name.partition("/")[0] in curriculum.PROGRESS:
        return has_curriculum
      if name in _STORED_EPISODES and not ours.rollout.budgets.hold(theirs.rollout.budgets):
        return False
      return has_tasks and has_method and name != "_partial"

    def held(memory: Mapping[str, Any]) -> dict[str, Any]:
      kept = ((name, value) for name, value in memory.items() if holds(name))
      return {name: held(x) if name.startswith(("_role/", "_player/")) else x for name, x in kept}

    kept = held(memory)
    # The draws go on from where they stopped, so that no task is repeated early.
    change = self.span.start * (theirs.rollout.tasks - ours.rollout.tasks)
    kept[curriculum.OFFSET] = memory.get(curriculum.OFFSET, 0) + change
    return kept | ({DRAWN: [self.span.start + 1, memory[DRAWN][1]]} if DRAWN in memory else {})

  def can_score(self, other: "Phase") -> bool:
    """This says whether its PRM can read the episodes of another phase's environment."""
    has_room = self.parts.rollout.budgets == other.parts.rollout.budgets
    return has_room and self.parts.has_tasks_of(other.parts)

  def _reference_weights(self, checkpoints: Checkpoints) -> Params:
    like = abstract_trained(self.built.loop.learner.decoder)
    return checkpoints.restore_params(self.span.reference, like)


def _keeps_prm(parts: Parts, span: Span, last: Phase) -> bool:
  return parts.keeps_prm_of(last.parts, same_reference=span.reference == last.span.reference)


def _starts(parts: Parts, span: Span, last: Phase) -> Starts:
  """What a phase takes over from the last one is as old as it was there."""
  has_critic = type(parts.critic) is type(last.parts.critic) and all(
    _is_among(each, last.parts.copies) for each in parts.copies
  )
  has_objective = type(parts.loss.objective) is type(last.parts.loss.objective)
  kept = zip(
    (_keeps_prm(parts, span, last), has_critic, has_objective),
    last.built.resources.starts,
    strict=True,
  )
  return Starts(*(start if is_kept else span.start for is_kept, start in kept))


def _is_among(copy: ModelCopy, others: Sequence[ModelCopy]) -> bool:
  """A slow copy keeps its weights if only its rate changes."""
  return any(dataclasses.replace(other, rate=copy.rate) == copy for other in others)


def build_phases(
  parts: Parts,
  envs: Environments,
  policy: Policy,
  demonstrator: Demonstrator,
  check_signals: Callable[[], None],
) -> list[Phase]:
  """This builds the config's own loop and then that of each phase, so mistakes are found early."""
  # Phases share a teacher and a reward model.
  loaders = functools.cache(saved.load_named), functools.cache(classifiers.load)
  phases: list[Phase] = []
  evaluated = [(parts, envs.own), *((parts.eval_sets[n], x) for n, x in envs.eval_sets.items())]
  lineups = [own.roles.lineup(env, trains=False) for own, env in evaluated]
  indices = None, *range(len(parts.phases))
  each = zip((parts, *parts.phases), (envs.own, *envs.phases), parts.spans, indices, strict=True)
  for own, env, span, index in each:
    starts = _starts(own, span, phases[-1]) if phases else AT_STEP_0
    with naming("" if index is None else f"phases.{index}"):
      built = assemble(
        own, env, policy, demonstrator.for_rl_on(env), check_signals, span, *loaders, starts
      )
    players = {*built.spec.lineup.own_players, *(phases[-1].own_players if phases else ())}
    plays = any(REFERENCE in lineup.models for lineup in (*lineups, built.spec.lineup))
    phases.append(Phase(own, built, span, index, sorted(players), plays or own.needs_reference))
  return phases


def phase_of(phases: Sequence[Phase], step: int) -> Phase:
  """This returns the phase that makes a step."""
  return next((phase for phase in phases if step <= phase.span.end), phases[-1])
