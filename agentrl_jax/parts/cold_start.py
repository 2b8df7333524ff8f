"""This module declares the cold start, which is supervised learning on demonstrations before RL."""

from collections.abc import Iterator, Mapping
from typing import Any

from agentrl_jax.core.parts import Needs, Part
from agentrl_jax.core.settings import (
  FRACTION,
  POSITIVE,
  TEXT,
  Scope,
  Setting,
  integer,
  one_of,
  setting,
)
from agentrl_jax.parts.optimizer import Schedule, with_warmup

DEMONSTRATIONS = Setting(
  "", TEXT, "A file of demonstrations, in place of the environment's.", "cold_start.data", Scope.RUN
)
_HINTS = Setting(
  "rubric",
  one_of("rubric", "solutions", "notes", "predictions"),
  "Those hints are part of the rubric, the oracle's solution and a random one for `ssb`, "
  "[made-up notes](text_memory.md#a-policy-from-scratch), or `masa`'s request with a random reply.",
)


def _with_steps(setting: Setting) -> Any:
  return setting.when("cold_start.steps", lambda values: values["cold_start.steps"]).field()


def _with_demonstrations(setting: Setting) -> Any:
  def is_on(values: Mapping[str, Any]) -> bool:
    imitates = values["imitation.name"] != "none" or values["loss.objective"] == "b_coder"
    return values["cold_start.steps"] or imitates

  return setting.when("cold_start.steps, imitation.name or b_coder", is_on).field()


class ColdStart(Part):
  """These settings say where demonstrations come from, and how long the policy learns from them."""

  section = "cold_start"
  steps: int = setting(0, integer(0), "Supervised updates before RL.")
  learning_rate: float = _with_steps(
    Setting(3e-3, POSITIVE, "The peak of a warm-up and a cosine decay.")
  )
  batch_size: int = _with_demonstrations(Setting(32, integer(1), "Demonstrations in an update."))
  expert_rate: float = _with_steps(
    Setting(1.0, FRACTION, "The share of demonstrations by the oracle. The rest act at random.")
  )
  hint_rate: float = setting(
    0.0, FRACTION, "A further share by the oracle, with hints in the prompt."
  )
  hints: str = _HINTS.when("cold_start.hint_rate", lambda x: x["cold_start.hint_rate"]).field()
  data: str = DEMONSTRATIONS.field()
  demonstrations: int = _with_demonstrations(
    Setting(0, integer(0), "How many different ones there are, repeated as needed. 0 is no limit.")
  )

  @property
  def needs(self) -> Needs:
    """Demonstrations with hints need the environment's oracle, and what writes the hints."""
    writer = "rubric" if self.hints == "rubric" else "random_action"
    methods = (writer, "oracle") if self.hint_rate else ()
    return Needs(environment=methods, otherwise="set cold_start.hint_rate=0")

  def schedule(self) -> Schedule:
    """This returns the learning rate, which warms up and then decays along a cosine to a tenth."""
    import optax

    decay = optax.cosine_decay_schedule(self.learning_rate, self.steps, alpha=0.1)
    return with_warmup(decay, self.steps // 20)

  def conflicts(self, parts: Any) -> Iterator[str]:
    if self.data and not self.steps:
      yield "cold_start.data is set, so cold_start.steps must be above 0."
    if self.hint_rate and self.data:
      yield "cold_start.hint_rate is for the oracle. Write your hints into cold_start.data."
    if self.steps and self.hint_rate + self.expert_rate > 1:
      yield "cold_start.hint_rate and cold_start.expert_rate must add up to 1 or less."
