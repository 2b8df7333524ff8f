"""This module loads the players of `agentrl eval` and `agentrl play`, and finds them by name."""

import dataclasses
import logging
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from agentrl_jax.core.errors import InputError, naming
from agentrl_jax.core.records import POLICY
from agentrl_jax.core.saved_steps import players_at, split_player, steps_in
from agentrl_jax.core.store import RunStore, read_run_config
from agentrl_jax.envs import Environment
from agentrl_jax.envs.multi_agent import roles_of
from agentrl_jax.envs.protocol import Player
from agentrl_jax.inference.remote.engine import RemoteEngine
from agentrl_jax.models import lora, sharding
from agentrl_jax.parts.phases import spans_of
from agentrl_jax.parts.roles import FROZEN, REFERENCE, Roles
from agentrl_jax.parts.tree import Parts
from agentrl_jax.rollout.league import League
from agentrl_jax.rollout.lineup import ENDPOINTS
from agentrl_jax.runs import saved
from agentrl_jax.runs.checkpoints import Checkpoints
from agentrl_jax.training.players import endpoint

Model = saved.SavedPolicy | RemoteEngine

_log = logging.getLogger(__name__)
_KEPT_BYTES = 1 << 30  # Beyond this many trained weights, only those in use stay loaded.


class Roster:
  """A roster loads each model once. A name is `frozen:SOURCE` or a server's, or stands for one.

  `known` gives the name, or the loaded model, of players such as `policy` and `reference`. `memory`
  holds any notes that the policy has learnt.
  """

  def __init__(
    self, parts: Parts, known: Mapping[str, str | Model] = {}, memory: Mapping[str, Any] = {}
  ) -> None:
    self._parts, self._known, self.memory = parts, known, memory
    self._loaded: dict[str, Model] = {}
    self._runs: dict[str, Path] = {}  # These loaded models are of runs.

  def models(self, names: Collection[str]) -> dict[str, Model]:
    """This returns the models of some players. It may unload any others."""
    sources = {name: self._known.get(name, name) for name in sorted(names)}
    local = (x for x in self._loaded.values() if isinstance(x, saved.SavedPolicy))
    if sum(sharding.bytes_of(lora.split(x.decoder, x.params)[0]) for x in local) > _KEPT_BYTES:
      self._loaded = {name: x for name, x in self._loaded.items() if name in sources.values()}
    for name, source in sources.items():
      if isinstance(source, str) and source not in self._loaded:
        with naming(f"the player {name}" * (name != POLICY)):
          self._loaded[source] = self._load(source)
    return {name: self._loaded[x] if isinstance(x, str) else x for name, x in sources.items()}

  def _load(self, name: str) -> Model:
    parts, source = self._parts, name.removeprefix(FROZEN)
    if name.startswith(ENDPOINTS):
      return endpoint(name, parts.rollout.call_seconds, parts.roles.key_variable)
    if not name.startswith(FROZEN):
      offered = ", ".join(self._known)
      others = f"Only {offered} can play here" if offered else "It needs a run's weights"
      raise InputError(f"{others}. Give its role another player.")
    if not (run := saved.run_and_step(source)):
      policy = saved.load_named(source, sharding.make_mesh())
      architecture = policy.decoder.architecture.for_context(parts.rollout.max_tokens)
      changes: Any = {"architecture": architecture, "dtype": parts.model.dtype}
      return policy._replace(decoder=dataclasses.replace(policy.decoder, **changes))
    player, self._runs[name] = split_player(source)[1] or POLICY, run[0]
    for other, loaded in self._loaded.items():
      if self._runs.get(other) == run[0] and isinstance(loaded, saved.SavedPolicy):
        return saved.load_beside(loaded, *run, player)
    return saved.load_policy(*run, player=player)


def roster_of_run(parts: Parts, workdir: Path, step: int, player: str = "") -> Roster:
  """This returns the roster of a run at a step, with its notes and any server that plays for it."""
  served = {POLICY: parts.rollout.endpoint} if parts.rollout.endpoint else {}
  memory = Checkpoints(workdir / "checkpoints").memory(step) if parts.memory else {}
  return Roster(parts, players_of_run(workdir, step, player) | served, memory)


def players_of_run(workdir: Path, step: int, player: str = "") -> dict[str, str]:
  """This names the weights of a run's trained players at a step, and of its reference.

  One of them, `player`, may take the policy's place.
  """
  found = {name: f"{FROZEN}{workdir}@{step}#{name}" for name in players_at(workdir, step)}
  phases = read_run_config(RunStore(workdir)).get("phases") or []
  references = [span.reference for span in spans_of(phases, step) if span.start < step]
  found[REFERENCE] = f"{FROZEN}{workdir}@{max(references, default=0)}#{POLICY}"
  return found | {POLICY: f"{FROZEN}{workdir}@{step}#{player or POLICY}"}


def snapshots_of(parts: Parts, workdir: Path, step: int, player: str = "") -> list[str]:
  """This names the snapshots that were in a run's league at a step, as far as it has kept them."""
  phases = list(zip((parts, *parts.phases), parts.spans, strict=True))
  own, span = next((each for each in phases if step <= each[1].end), phases[-1])
  pool = League(**vars(own.roles.league), start=span.start).pool(step) if own.roles.league else ()
  if gone := sorted({*pool} - {*steps_in(workdir / "checkpoints")}):
    _log.warning(f"The run no longer has the steps {gone}, so its league's metrics leave them out.")
  return [f"{FROZEN}{workdir}@{x}#{player or POLICY}" for x in pool if x not in gone]


def scripts_named(env: Environment[Any], names: Collection[str]) -> dict[str, Player]:
  """This returns the functions of those of the named players that are no models."""
  role = next(iter(roles_of(env)))
  lineups = (Roles(players={role: name}).lineup(env, trains=False) for name in names)
  return {name: x for each in lineups for name, x in each.scripts.items() if name in names}
