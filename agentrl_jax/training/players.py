"""This module loads the players that are not trained: snapshots, other models and endpoints."""

import dataclasses
import functools
from collections.abc import Callable, Mapping

from agentrl_jax.core.errors import InputError, naming
from agentrl_jax.core.records import POLICY
from agentrl_jax.inference.engine import Engine
from agentrl_jax.inference.engine_config import EngineConfig, stop_compiler
from agentrl_jax.inference.paged import PagedEngine
from agentrl_jax.inference.remote.client import RemoteModel
from agentrl_jax.inference.remote.engine import CONCURRENCY, SECONDS, RemoteEngine
from agentrl_jax.learner.optimizer import abstract_trained
from agentrl_jax.models import lora, sharding
from agentrl_jax.models.decoder import Decoder, Params
from agentrl_jax.parts.roles import FROZEN
from agentrl_jax.parts.tree import Parts
from agentrl_jax.rollout.league import SNAPSHOT
from agentrl_jax.rollout.lineup import ENDPOINTS, Lineup
from agentrl_jax.runs import saved
from agentrl_jax.text.chat import ChatFormat

SNAPSHOT_BYTES = 1 << 28  # Each device keeps this much of a league, and the rest stays on disk.


@dataclasses.dataclass(eq=False)
class Players:
  """This gives each model an engine, so that no two sets of weights share a KV cache."""

  decoder: Decoder  # This is the policy's, on the learner's mesh.
  chat: ChatFormat
  call_seconds: float
  key_variable: str = ""
  load: Callable[..., saved.SavedPolicy] = saved.load_named

  def __post_init__(self) -> None:
    self._frozen: dict[str, saved.SavedPolicy] = {}
    self._endpoints: dict[str, RemoteEngine] = {}
    self._configs: dict[tuple[str, EngineConfig], EngineConfig] = {}
    self._snapshot: Callable[[int], Params] | None = None

  def read_snapshots(self, read: Callable[[int], Params]) -> None:
    """This takes the function that reads a saved step's trained weights. The latest are cached."""
    size = sharding.bytes_of(abstract_trained(self.decoder))
    self._snapshot = functools.lru_cache(SNAPSHOT_BYTES // size)(read)

  def prepared(self, lineup: Lineup) -> Lineup:
    """This loads a lineup's frozen models, and returns it with their chat formats."""
    chats: dict[str, ChatFormat] = {}
    for name in sorted(lineup.models):
      with naming(f"the player {name}"):
        if name.startswith(FROZEN):
          load = functools.partial(self.load, name.removeprefix(FROZEN), self.decoder.mesh)
          self._frozen[name] = model = self._frozen.get(name) or load()
          chats[name] = model.chat
        elif name.startswith(ENDPOINTS):
          self._endpoints[name] = engine = self._endpoints.get(name) or endpoint(
            name, self.call_seconds, self.key_variable
          )
          chats[name] = engine.chat
    return dataclasses.replace(lineup, chats=chats)

  def params(self, name: str, weights: Mapping[str, Params]) -> Params:
    """This returns the weights of a player that has the policy's architecture."""
    if not name.startswith(SNAPSHOT):
      return weights[name]
    assert self._snapshot
    base = lora.split(self.decoder, weights[POLICY])[1]
    return lora.join(self._snapshot(int(name.removeprefix(SNAPSHOT))), base)

  def engine(
    self, config: EngineConfig, name: str, weights: Mapping[str, Params], version: int, copy: bool
  ) -> Engine:
    """This returns a player's loaded engine, with the sizes of the policy's `config`.

    Every host must call it from its main thread.
    """
    if name in self._endpoints:
      return self._endpoints[name]
    if model := self._frozen.get(name):
      config = self._configs.get((name, config)) or self._config_of(name, config)
    engine = PagedEngine(config)
    engine.load(model.params if model else self.params(name, weights), version, copy=copy)
    return engine

  def _config_of(self, name: str, like: EngineConfig) -> EngineConfig:
    """A model with the policy's shapes and tokens shares its compiled programs."""
    model, ours = self._frozen[name], like.decoder
    shared = {"mesh": ours.mesh, "dtype": ours.dtype, "attention": ours.attention}
    architecture = model.decoder.architecture.for_context(like.max_tokens)
    decoder = dataclasses.replace(model.decoder, architecture=architecture, **shared)  # type: ignore[arg-type]
    if decoder == ours and model.chat.has_tokens_of(self.chat):
      return like
    decoder = dataclasses.replace(decoder, attention="xla")  # The policy's kernel may not suit it.
    stops = stop_compiler(decoder, model.chat.pieces)
    self._configs[name, like] = dataclasses.replace(like, decoder=decoder, stops=stops)
    return self._configs[name, like]


def served_policy(parts: Parts) -> RemoteEngine | None:
  """This returns the engine of the server's model that plays for the policy, if there is one."""
  if not (name := parts.rollout.endpoint):
    return None
  with naming("rollout.endpoint"):
    if not name.startswith(ENDPOINTS):
      raise InputError(
        "Give a server's address and its model, as in http://localhost:8000/v1#NAME."
      )
    return endpoint(name, parts.rollout.call_seconds, parts.roles.key_variable)


def endpoint(name: str, call_seconds: float, key_variable: str) -> RemoteEngine:
  """This returns the engine of a player whose name is a server's address, a # and a model."""
  url, _, model = name.partition("#")
  if not model:
    raise InputError("Name the server's model after a #, as in http://localhost:8000/v1#NAME.")
  remote = RemoteModel(url, model, call_seconds or SECONDS, key_variable, {})
  return RemoteEngine(remote, CONCURRENCY, inline=False)
