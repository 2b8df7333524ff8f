"""This module warns when a method needs its own environment to act, and a run has another.

Such a method has the settings of a plainer one, such as GRPO, which would then run under its name.
"""

import logging

from agentrl_jax.config import variants
from agentrl_jax.config.variants import Values
from agentrl_jax.envs import ENVIRONMENTS

_log = logging.getLogger(__name__)
_MAY_SHOW_IMAGES = ("charts", "click", "frames", "jigsaw", "zoom", "qa", "open_ended", "agent")

# A run of the method needs one of these environments, or one of these keys turned on.
NEEDS = {
  "chain_of_agents": ("search_chain", "cold_start.data"),
  "cloze": ("cloze",),
  "gta1": ("click", "qa"),
  "mmoa_rag": ("search_pipeline",),
  "pixels": ("env.pixels.cell", "gymnasium", *_MAY_SHOW_IMAGES),
  "search_planner": ("search_planning",),
  "toolbox": ("many_tools", "tools.find.results"),
  "toolgen": ("many_tools",),
  "visual_tools": _MAY_SHOW_IMAGES,
}


def warn_of_another_task(values: Values) -> None:
  """This warns if no phase or member of a resolved config has what its method needs.

  A user's own environment may have it, and so draws no warning.
  """
  method = values["method"]
  if isinstance(method, str) and method in NEEDS and not _has_any(values, NEEDS[method]):
    _log.warning(
      f"method={method} acts through its own environment, which this run does not have, so a "
      f"plainer method runs. `agentrl describe {method}` gives a command with that environment."
    )


def _has_any(values: Values, needs: tuple[str, ...]) -> bool:
  name = values["env.name"]
  is_own = not isinstance(name, str) or name not in ENVIRONMENTS
  trained = (own for outer, _, own in variants.each(values) if outer != variants.SETS)
  here = is_own or name in needs or any(map(values.get, needs))
  return here or any(_has_any(own, needs) for own in trained)
