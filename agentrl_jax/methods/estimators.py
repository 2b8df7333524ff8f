"""These methods differ mainly in their advantage estimator, which is declared here too."""

import functools
from typing import Any

from agentrl_jax.core.settings import FRACTION, NON_NEGATIVE, one_of, setting
from agentrl_jax.methods.recipe import DR_GRPO, GRPO, PPO, RLOO, TWO_UPDATES, Method, on_grpo
from agentrl_jax.parts.estimators import BY_TURN, ESTIMATORS, GAMMA, Gae, GroupEstimator


@ESTIMATORS.register("lite_ppo")
class LitePpo(GroupEstimator):
  """The advantage is the return minus its group's mean, over the batch's standard deviation."""

  function = "algos.advantages:lite_ppo"


@ESTIMATORS.register("bn_gspo")
class BnGspo(GroupEstimator):
  """The advantage is GRPO's, normalised once more over the batch."""

  function = "algos.advantages:bn_gspo"


@ESTIMATORS.register("dgrpo")
class Dgrpo(GroupEstimator):
  """The advantage is GRPO's, scaled up for a hard task."""

  function = "algos.advantages:dgrpo"


@ESTIMATORS.register("stratified")
class Stratified(GroupEstimator):
  """This mixes GRPO's advantage with one among the episodes that made as many calls or turns."""

  strata: str = setting(
    "tool_calls",
    one_of("tool_calls", "turns"),
    "What a stratum's episodes share.",
    "advantage.strata",
  )
  alpha: float = setting(
    0.7, FRACTION, "The weight of the stratum's advantage.", "advantage.strata_weight"
  )
  function = "algos.advantages:stratified"

  def build(self, resources: Any) -> Any:
    return functools.partial(self.load(), alpha=self.alpha, by_tool_calls=self.strata != "turns")


@ESTIMATORS.register("gigpo")
class Gigpo(GroupEstimator):
  """This adds to GRPO's advantage one among the turns that start from the same observation."""

  gamma: float = GAMMA.field()
  omega: float = setting(1.0, NON_NEGATIVE, "The turn advantage's weight.", "advantage.step_weight")
  by_turn: bool = BY_TURN.field()
  function = "algos.advantages:gigpo"


@ESTIMATORS.register("by_turn")
class ByTurn(GroupEstimator):
  """The advantage is the z-score of a turn's return, among the group's turns with its number."""

  gamma: float = GAMMA.field()
  function = "algos.advantages:by_turn"


@ESTIMATORS.register("turn_gae")
class TurnGae(Gae):
  """This is GAE over whole turns."""

  function = "algos.critics:turn_gae"


@ESTIMATORS.register("vl_dac")
class VlDac(Gae):
  """This is VL-DAC's form of GAE over whole turns."""

  function = "algos.critics:vl_dac"


METHODS = {
  "grpo": Method("DeepSeekMath (Shao et al. 2024)", GRPO),
  "ppo": Method("Proximal Policy Optimization Algorithms (Schulman et al. 2017)", PPO),
  "rloo": Method("Back to Basics (Ahmadian et al. 2024)", RLOO),
  "dr_grpo": Method("Understanding R1-Zero-Like Training (Liu et al. 2025)", DR_GRPO),
  "reinforce_pp": Method("REINFORCE++ (Hu 2025)", {"advantage.name": "reinforce_pp"}),
  "lite_ppo": Method("Tricks or Traps? (Liu et al. 2025)", {"advantage.name": "lite_ppo"}),
  "loop": on_grpo(
    "RL for Long-Horizon Interactive LLM Agents (Chen et al. 2025)",
    {"advantage.name": "rloo", "learner.epochs": 2, "loss.min_advantage": 0.01},
    {"loss.clip_low": 0.0909, "loss.clip_high": 0.1},
  ),
  "stratified_grpo": on_grpo("Stratified GRPO (Zhu et al. 2025)", {"advantage.name": "stratified"}),
  "gigpo": on_grpo(
    "Group-in-Group Policy Optimization (Feng et al. 2025)",
    {"advantage.name": "gigpo", "advantage.gamma": 0.95},
  ),
  "dgrpo": on_grpo(
    "Thinking With Videos (Zhang et al. 2025)", {"advantage.name": "dgrpo", "loss.kl_coef": 0.01}
  ),
  "rank_grpo": Method(
    "Rank-GRPO (Zhu et al. 2025)",
    {"advantage.name": "by_turn", "loss.objective": "turn_gspo", "loss.aggregation": "turn-mean"}
    | {"loss.clip_low": 0.06, "loss.clip_high": 0.08, "loss.kl_coef": 1e-3, **TWO_UPDATES},
  ),
  "fun_rl": on_grpo("FunRL (Hao et al. 2025)", {"advantage.entropy_bonus": 0.4}),
  "duration_aware": on_grpo(
    "RL for Machine Learning Engineering Agents (Yang et al. 2025)",
    {"filter.by_clock": True, "advantage.by_duration": True},
  ),
  "turn_ppo": Method(
    "ERA (Chen et al. 2025)",
    {**PPO, "advantage.name": "turn_gae", "advantage.gamma": 0.99, "advantage.lam": 0.99}
    | {"loss.value_warmup": 3},
  ),
  "vl_dac": Method(
    "VL-DAC (Bredis et al. 2025)",
    {"advantage.name": "vl_dac", "advantage.gamma": 0.9, "advantage.lam": 0.95}
    | {"loss.aggregation": "turn-mean", "loss.clip_low": 0.1, "loss.clip_high": 0.1}
    | {"loss.value_coef": 1.0, "loss.value_clip": 0.1, "loss.value_detach": True}
    | {"loss.value_warmup": 2, "loss.kl_coef": 0.04, "learner.epochs": 2},
  ),
}
