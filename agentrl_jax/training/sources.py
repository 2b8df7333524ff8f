"""This module chooses where a step's episodes come from."""

from agentrl_jax.core.errors import InputError
from agentrl_jax.core.records import POLICY, Group
from agentrl_jax.parts.resources import LoopResources
from agentrl_jax.parts.tree import Parts
from agentrl_jax.rollout.runner import EpisodeSpec
from agentrl_jax.training import in_context, stored
from agentrl_jax.training.loop import EpisodeSource


def episode_source(
  parts: Parts, rollouts: EpisodeSource, resources: LoopResources, spec: EpisodeSpec
) -> EpisodeSource:
  """This returns the source that a config chooses, which is mostly the policy's own `rollouts`."""
  if parts.plan.offline:
    groups = _stored_groups("data", parts, spec)
    if parts.loss.batch and parts.loss.batch.needs.group_size > 1:
      _check_pairs("data", groups)
    return stored.source_of(groups, parts.rollout.tasks, "offline")
  if parts.plan.from_reference:
    return lambda step, weights: rollouts(step, {**weights, POLICY: weights["reference"]})
  return in_context.episode_source(parts, rollouts, resources)


def held_out_pairs(parts: Parts, spec: EpisodeSpec) -> list[Group]:
  """This returns the groups of `offline.eval`, or none if it is unset."""
  if not (parts.plan.offline and parts.plan.offline.eval):
    return []
  _check_pairs("eval", groups := _stored_groups("eval", parts, spec))
  return groups


def held_out_for_prm(parts: Parts, spec: EpisodeSpec) -> list[Group]:
  """This returns the groups of `prm.eval`, or none if it is unset."""
  if not (parts.prm and parts.prm.eval):
    return []
  groups = stored.read_groups("prm.eval", parts.prm.eval, spec, parts.env, parts.rollout)
  if not stored.has_pair(groups):
    raise InputError(
      "prm.eval has no better and worse episode of one prompt. Give it the columns chosen and "
      "rejected, and set rollout.group_size to 2 or more."
    )
  return groups


def _stored_groups(split: str, parts: Parts, spec: EpisodeSpec) -> list[Group]:
  if spec.has_roles:
    raise InputError("offline.data is for one agent, and this environment has roles. Unset it.")
  path = getattr(parts.plan.offline, split)
  return stored.read_groups(f"offline.{split}", path, spec, parts.env, parts.rollout)


def _check_pairs(split: str, groups: list[Group]) -> None:
  if not stored.has_pair(groups):
    raise InputError(
      f"offline.{split} has no better and worse episode of one prompt, which loss.batch compares. "
      "Give it the columns chosen and rejected, or learn from its successes with method=rft."
    )
