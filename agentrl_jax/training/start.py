"""This module makes the train states of step 0, from the cold start and any offline PRM."""

import dataclasses
from pathlib import Path

import jax
import jax.numpy as jnp

from agentrl_jax.core.errors import InputError, naming
from agentrl_jax.core.store import RunStore
from agentrl_jax.distributed import hosts
from agentrl_jax.learner.optimizer import States, abstract_state, init_state
from agentrl_jax.models import lora
from agentrl_jax.models.decoder import Params
from agentrl_jax.parts.prms import Prm
from agentrl_jax.prm.linear import Linear
from agentrl_jax.runs import saved, saved_prms
from agentrl_jax.runs.checkpoints import Checkpoints
from agentrl_jax.runs.checksums import description
from agentrl_jax.runs.lock import locked
from agentrl_jax.training import cold_start, offline, stored
from agentrl_jax.training.assembly import Assembly
from agentrl_jax.training.context import RunContext


def first_states(
  built: Assembly, prm: Prm | None, context: RunContext, cold_starts: Path | None
) -> States:
  """This returns the train states for step 0.

  It reads the PRM's files first, so that a bad one fails before the slow cold start. Runs share
  their cold starts in the folder `cold_starts`, if there is one.
  """
  policy, trainer = built.policy, built.loop.prm_trainer
  decoder, optimizer = built.loop.learner.decoder, built.loop.learner.optimizer
  if not prm or not (learning := prm.learning):
    state = init_state(decoder, optimizer, _cold_start(built, context, cold_starts))
    own = {"prm": trainer.prm.first_state()} if isinstance(trainer.prm, Linear) else {}
    return {"policy": state, **own}

  def new_states() -> States:
    given = learning.source and saved_prms.weights_for(
      context.identity.recorded, policy.model, decoder, policy.chat
    )
    state = init_state(decoder, optimizer, _cold_start(built, context, cold_starts))
    weights = given or jax.tree.map(jnp.copy, state.params)
    return {"policy": state, "prm": init_state(decoder, optimizer, weights)}

  if not learning.data:
    return new_states()
  formats, rollout = built.demonstrator.formats, built.demonstrator.rollout
  groups = stored.read_groups("prm.data", learning.data, built.spec, formats, rollout)
  if prm.needs.group_size > 1 and not stored.has_pair(groups):
    raise InputError(
      f"This PRM learns from a better and a worse episode of one task, and {learning.data} has no "
      "such pair. Choose prime, spa_rl or math_shepherd."
    )
  source = stored.source_of(groups, rollout.tasks, "prm")
  unfinished = offline.PREPARATION.unfinished(context.store)
  resumed = policy.resume(
    unfinished, optimizer, lambda step: {"prm": abstract_state(decoder, optimizer)}
  )
  done, states = resumed or (0, new_states())
  steps = range(done, learning.offline_steps)
  return offline.train_prm(trainer, source, context, policy.seed, steps, states)


def with_new_models(built: Assembly, states: States) -> States:
  """This adds a train state for each own player and each model copy that has none yet."""
  decoder, optimizer = built.loop.learner.decoder, built.loop.learner.optimizer
  copies = {
    name: init_state(decoder, optimizer, jax.tree.map(jnp.copy, states["policy"].params))
    for name in built.spec.lineup.own_players
    if name not in states
  }

  def load(source: str) -> Params:
    with naming(f"ModelCopy(source={source!r})"):
      loaded = saved.load_named(source, decoder.mesh)
      trained, base = lora.split(loaded.decoder, loaded.params)
      if not loaded.chat.has_tokens_of(built.policy.chat):
        raise InputError("It has another tokenizer than the policy. Start both from one model.")
      kinds = {(x.architecture, x.lora_rank, x.lora_scale) for x in (loaded.decoder, decoder)}
      if len(kinds) > 1 or description(base) != description(states["policy"].frozen):
        raise InputError(
          "Its sizes or its LoRA base are not the policy's. Use resources.load_model."
        )
      return trained

  return built.loop.copies.started({**states, **copies}, load)


def delete_unfinished(store: RunStore) -> None:
  """This deletes the checkpoints of the updates before RL, which are of no use after step 0's."""
  for each in (cold_start.PREPARATION, offline.PREPARATION):
    each.unfinished(store).delete()


def _cold_start(built: Assembly, context: RunContext, shared: Path | None) -> Params:
  """The first run to come trains in the shared folder. The others wait, and take its weights."""
  policy, learner = built.policy, built.loop.learner
  inputs = policy, built.demonstrator, built.spec, learner
  if not shared or not built.demonstrator.settings.steps:
    return cold_start.train(*inputs, context)
  common = RunStore(shared / context.identity.cold_start_name(policy.sentencepiece_model))
  with locked(common, context.check_signals, wait=True):
    finished = Checkpoints(common.root / "checkpoints", keep=1)
    if resumed := policy.resume(finished, learner.optimizer):
      state = resumed[1]["policy"]
    else:
      params = cold_start.train(*inputs, dataclasses.replace(context, store=common))
      finished.save(
        0, {"policy": (state := init_state(learner.decoder, learner.optimizer, params))}
      )
      cold_start.PREPARATION.unfinished(common).delete()
  log = f"{cold_start.PREPARATION.name}.jsonl"
  hosts.on_first(lambda: context.store.write_atomic(log, common.read(log) or b""))
  return state.full_params
