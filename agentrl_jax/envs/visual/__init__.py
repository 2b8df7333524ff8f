"""This package holds the environments that show images, which they draw from a task's seed."""

from typing import Any

from agentrl_jax.envs.protocol import Environment
from agentrl_jax.envs.visual.charts import Charts
from agentrl_jax.envs.visual.click import Click
from agentrl_jax.envs.visual.frames import Frames
from agentrl_jax.envs.visual.jigsaw import Jigsaw
from agentrl_jax.envs.visual.zoom import Zoom

ENVIRONMENTS: dict[str, type[Environment[Any]]] = {
  "charts": Charts,
  "click": Click,
  "frames": Frames,
  "jigsaw": Jigsaw,
  "zoom": Zoom,
}
