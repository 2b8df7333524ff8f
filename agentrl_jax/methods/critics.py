"""These methods learn a critic apart from the policy, or use the policy's logits as one."""

from collections.abc import Iterator
from typing import Any

from agentrl_jax.core.parts import Needs
from agentrl_jax.core.settings import FRACTION, NON_NEGATIVE, POSITIVE, integer, setting
from agentrl_jax.methods.recipe import PPO, Method
from agentrl_jax.parts.cold_start import DEMONSTRATIONS
from agentrl_jax.parts.losses import OBJECTIVES, LogitObjective
from agentrl_jax.parts.resources import LoopResources


@OBJECTIVES.register("b_coder")
class BCoder(LogitObjective):
  """This is Q-learning with the logits as advantages, half of it on demonstrations."""

  alpha: float = setting(
    0.1, POSITIVE, "A token's advantage is this times its gap to the top logit."
  )
  gamma: float = setting(0.999, FRACTION, "The discount for each token.")
  advantage_weight: float = setting(0.1, NON_NEGATIVE, "The weight of a demonstration's |Q - V|.")
  likelihood_weight: float = setting(0.5, NON_NEGATIVE, "The weight of its cross-entropy.")
  warmup: int = setting(4, integer(0), "Only V learns in so many first steps.")
  data: str = DEMONSTRATIONS.field()
  function = "algos.logit_losses:BCoder"

  @property
  def needs(self) -> Needs:
    """The oracle demonstrates, unless the cold start has a file of demonstrations."""
    methods, otherwise = () if self.data else ("oracle",), "give cold_start.data"
    return Needs(environment=methods, models=("reference",), otherwise=otherwise)

  def conflicts(self, parts: Any) -> Iterator[str]:
    yield from super().conflicts(parts)
    if parts.loss.critic:
      yield "loss.objective=b_coder trains the value head itself. Set loss.value_coef=0."

  def build(self, resources: Any) -> Any:
    return self.load()(self.alpha, self.gamma, self.advantage_weight, self.likelihood_weight)

  def own_hooks(self, resources: LoopResources) -> list[Any]:
    from agentrl_jax.learner.teachers import BCoderBatches

    warmup = resources.starts.objective + self.warmup
    learner, demonstrations = resources.imitation()
    return [BCoderBatches(learner, demonstrations, self.build(resources), warmup, bool(self.data))]


_REPLAYED = {"replay.groups": 24, "loss.aggregation": "seq-mean-token-sum"}

METHODS = {
  "ppo_separate": Method(
    "PPO with a critic of its own (Ouyang et al. 2022)", {**PPO, "critic.separate": True}
  ),
  "archer": Method(
    "ArCHer (Zhou et al. 2024)",
    {**_REPLAYED, "critic.name": "archer", "advantage.name": "immediate"},
  ),
  "digi_q": Method(
    "Digi-Q (Bai et al. 2025)",
    {
      **_REPLAYED,
      **{"critic.name": "digi_q", "rollout.from_reference": True},
      **{"advantage.name": "none", "loss.objective": "likelihood"},
    },
  ),
  "b_coder": Method(
    "B-Coder (Yu et al. 2024)", {"advantage.name": "none", "loss.objective": "b_coder"}
  ),
}
