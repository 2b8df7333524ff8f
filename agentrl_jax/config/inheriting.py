"""This module fills a config whose `model.source` is a run with what that run's policy needs."""

from collections.abc import Mapping
from typing import Any

from agentrl_jax.config.loading import flatten
from agentrl_jax.config.schema import SETTINGS
from agentrl_jax.core import saved_steps
from agentrl_jax.core.errors import InputError
from agentrl_jax.core.settings import declared
from agentrl_jax.core.store import RunStore, read_run_config
from agentrl_jax.envs import ENVIRONMENTS
from agentrl_jax.parts.model import Scratch

_MODEL = "model.source", *(f"model.{name}" for name in declared(Scratch))
_KEPT_BY_DEFAULT = ["env.syntax", "env.instructions", "model.template_variables", "model.long_rope"]
_KEPT_BY_DEFAULT += ["model.image_size"]


def inherited(values: Mapping[str, Any]) -> dict[str, Any]:
  """This returns the values that a config takes from the run in `model.source`, if it names one.

  `model.source` becomes that run's own, and `model.checkpoint` names the step. The model's sizes
  are always the run's, and its prompt form is kept wherever the config has the default.
  """
  name, player = saved_steps.split_player(values["model.source"])
  if name == "scratch" or not (run := saved_steps.split_name(name)):
    return {}
  workdir, step = run
  try:
    theirs = flatten(read_run_config(RunStore(workdir)))
    # A number is checked only when its weights are read, so a run outlives its source's step.
    step = step if isinstance(step, int) else saved_steps.step_of(workdir, step)
  except InputError as error:
    raise InputError(f"model.source: {error}") from error
  adapters = [(each["lora.rank"], each["lora.alpha"]) for each in (values, theirs)]
  if values["lora.rank"] and adapters[0] != adapters[1]:
    raise InputError(
      f"model.source: {workdir} has lora.rank and lora.alpha {adapters[1]}, and this config "
      f"{adapters[0]}. Match them or set lora.rank=0. For new adapters, start from the folder that "
      "`agentrl export` writes."
    )
  formats = [each.get("model.quantization", "none") for each in (values, theirs)]
  if values["lora.rank"] and formats[0] != formats[1]:
    raise InputError(
      f"model.source: the adapters of {workdir} were trained with model.quantization={formats[1]}, "
      f"not {formats[0]}. Match it, or start from the folder that `agentrl export` writes."
    )
  is_built_in = isinstance(env := values["env.name"], str) and env in ENVIRONMENTS
  form = (k for k in _KEPT_BY_DEFAULT if k in theirs and (is_built_in or k[:4] != "env."))
  kept = [k for k in form if values[k] == SETTINGS[k].default and SETTINGS[k].is_on(values)]
  taken = {key: theirs.get(key, SETTINGS[key].default) for key in (*_MODEL, *kept)}
  return taken | {"model.checkpoint": f"{workdir}@{step}" + f"#{player}" * bool(player)}
