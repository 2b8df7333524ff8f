"""This module adapts the environments of `verifiers`, which call the policy as an agent does."""

import copy
import dataclasses
import importlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from agentrl_jax.core import plugins
from agentrl_jax.core.errors import InputError, describe
from agentrl_jax.core.records import Task
from agentrl_jax.core.settings import OPTIONS, TEXT, integer, setting
from agentrl_jax.envs.agent import Agent

_LOCAL_RUNTIMES = ("subprocess", "docker", "podman", "apptainer")


@dataclasses.dataclass(eq=False)
class Verifiers(Agent):
  """This environment runs a verifiers taskset on this machine, and returns its rewards by name.

  It calls no command of verifiers, since those upload their results, and uses none of its default
  cloud addresses.
  """

  splits: Mapping[str, Sequence[Task]] = dataclasses.field(init=False, repr=False)
  run: Any = dataclasses.field(init=False, repr=False)
  command: str = dataclasses.field(init=False, default="")
  directory: str = dataclasses.field(init=False, default=".")
  taskset: str = setting("", TEXT, "The name of an installed taskset of verifiers.")
  options: Mapping[str, Any] = setting({}, OPTIONS, "The taskset's settings.")
  eval_options: Mapping[str, Any] = setting(
    {}, OPTIONS, "Changes to those that give other tasks to hold out, such as another `split`."
  )
  env_options: Mapping[str, Any] = setting(
    {}, OPTIONS, "The rest of verifiers' `env` config, such as a role's `runtime` and `harness`."
  )
  train_tasks: int = setting(10_000, integer(1), "The most training tasks to load.")
  eval_tasks: int = setting(
    64, integer(1), "The most held-out tasks. Without `eval_options`, they are the first."
  )

  def __post_init__(self) -> None:
    super().__post_init__()
    if not self.taskset:
      raise InputError("env.name=verifiers needs env.verifiers.taskset, an installed taskset.")
    plugins.optional("verifiers.v1", "verifiers")
    self._loaders = importlib.import_module("verifiers.v1.utils.loaders")
    running = importlib.import_module("agentrl_jax.envs.adapters.verifiers_episodes")
    try:
      config, role = self._config(self.options, running.HARNESS)
      env = self._loaders.load_environment(config)
      if self.eval_options:
        other, _ = self._config({**self.options, **self.eval_options}, running.HARNESS)
        held_out, rest = self._loaders.load_taskset(other.taskset), env.taskset
      else:
        held_out, rest = env.taskset, env.taskset.skip(self.eval_tasks)
      self._tasks = {
        "train": [*rest.take(self.train_tasks)],
        "eval": [*held_out.take(self.eval_tasks)],
      }
    except InputError:
      raise
    except Exception as error:
      raise InputError(f"env.verifiers: cannot load {self.taskset}: {describe(error)}") from None
    if not all(self._tasks.values()):
      raise InputError(
        f"env.verifiers: {self.taskset} has too few tasks for both splits. Lower "
        "env.verifiers.eval_tasks, or check env.verifiers.eval_options."
      )
    self.splits = {
      split: [Task(f"{split}-{n}", n, {"split": split, "index": n}) for n in range(len(tasks))]
      for split, tasks in self._tasks.items()
    }
    self._episodes, self.run = running.Episodes(env, role), self._play

  async def _play(self, task: Mapping[str, Any], base_url: str, api_key: str) -> dict[str, float]:
    rewards = await self._episodes.play(
      self._tasks[task["split"]][task["index"]], base_url, api_key
    )
    taken = ("success", "answer")  # An agent's result has other uses for these names.
    return {f"{name}_reward" if name in taken else name: x for name, x in rewards.items()}

  def _config(self, options: Mapping[str, Any], chat_harness: str) -> tuple[Any, str]:
    """This returns verifiers' config with local defaults, and the name of the policy's role."""
    given = {**self.env_options, "taskset": {**options, "id": self.taskset}}
    config = self._loaders.resolve_env_config(copy.deepcopy(given))
    harnesses = config.agent_harnesses()
    for name, harness in harnesses.items():
      role, own = getattr(config, name), given.setdefault(name, {})
      changes = {}
      if "runtime" not in own and role.runtime.type not in _LOCAL_RUNTIMES:
        changes["runtime"] = {"type": "subprocess"}
      is_on_host = changes or role.runtime.type == "subprocess"
      # The default harness, `bash`, would run the policy's commands with no sandbox.
      if is_on_host and (harness.id == "null" or (harness.id == "bash" and "harness" not in own)):
        changes["harness"] = {"id": chat_harness}
      elif changes and self._loaders.harness_class(harness.id).EXECUTES_CODE:
        raise InputError(
          f"env.verifiers: the harness {harness.id} runs the policy's code. Choose where, with a "
          f"{name}.runtime.type such as docker in env.verifiers.env_options."
        )
      given[name] = {**own, **changes}
    config = self._loaders.resolve_env_config(copy.deepcopy(given))
    _check_is_local(config.model_dump(mode="json"), {x for _, x in _entries(given, "base_url")})
    if len(roles := [name for name in harnesses if getattr(config, name).client is None]) != 1:
      raise InputError(
        f"env.verifiers: the policy plays one role of {', '.join(harnesses)}. Give all others, and "
        "not that one, a `client` and a `model` in env.verifiers.env_options."
      )
    return config, roles[0]


def _check_is_local(config: Mapping[str, Any], named_urls: set[str]) -> None:
  """This refuses a cloud's runtime, and a judge or another client at an address not named."""
  for place, runtime in _entries(config, "runtime"):
    if isinstance(runtime, dict) and runtime.get("type") not in (None, *_LOCAL_RUNTIMES):
      raise InputError(
        f"env.verifiers: {place} is {runtime['type']}, which is a cloud's. Set its type to one of "
        f"{', '.join(_LOCAL_RUNTIMES)}."
      )
  for place, url in _entries(config, "base_url"):
    if url and url not in named_urls:
      raise InputError(
        f"env.verifiers: episodes would be sent to {url}, the default of {place}. Set that in "
        "env.verifiers.options or env_options, to the server that you want."
      )


def _entries(value: Any, key: str, place: str = "") -> Iterator[tuple[str, Any]]:
  """This yields the dotted place and the value of each entry called `key`, at any depth."""
  if isinstance(value, Mapping | list | tuple):
    for name, item in value.items() if isinstance(value, Mapping) else enumerate(value):
      if name == key:
        yield f"{place}{name}", item
      yield from _entries(item, key, f"{place}{name}.")
