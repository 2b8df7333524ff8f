"""These methods differ mainly in their loss. An objective of one paper is declared here too."""

from agentrl_jax.core.settings import NON_NEGATIVE, setting
from agentrl_jax.methods.recipe import CLIP_HIGHER, GRPO, RLOO, TWO_UPDATES, Method, on_grpo, terms
from agentrl_jax.parts.losses import CLIP_HIGH, CLIP_LOW, OBJECTIVES, Clip, Objective


@OBJECTIVES.register("gspo")
class Gspo(Clip):
  """This clips the geometric mean of an episode's ratios."""

  function = "algos.losses:Gspo"


@OBJECTIVES.register("turn_gspo")
class TurnGspo(Clip):
  """This clips the geometric mean of each turn's ratios."""

  function = "algos.losses:TurnGspo"


@OBJECTIVES.register("cispo")
class Cispo(Objective):
  """This clips the importance weight and not the loss, so that no token loses its gradient."""

  low: float = CLIP_LOW.field()
  high: float = CLIP_HIGH.field()
  function = "algos.losses:Cispo"


@OBJECTIVES.register("mirror_descent")
class MirrorDescent(Objective):
  """This is the policy gradient with a squared penalty on an episode's log-ratio."""

  tau: float = setting(0.1, NON_NEGATIVE, "The weight of the pull to the old policy.", "loss.tau")
  function = "algos.losses:MirrorDescent"


_GSPO = {
  **GRPO,
  **TWO_UPDATES,
  "loss.objective": "gspo",
  "loss.clip_low": 3e-4,
  "loss.clip_high": 4e-4,
}


METHODS = {
  "dapo": Method(
    "DAPO (Yu et al. 2025)",
    {**TWO_UPDATES, **CLIP_HIGHER, "filter.rounds": 10, **terms(overlong=0.5)},
  ),
  "grpo_tcr": Method(
    "Demystifying RL in Agentic Reasoning (Yu et al. 2025)",
    {**TWO_UPDATES, **CLIP_HIGHER, **terms(tool_rounds=1.0, overlong=1.0)},
  ),
  "gspo": Method("Group Sequence Policy Optimization (Zheng et al. 2025)", _GSPO),
  "bn_gspo": Method("SenseNova-MARS (2025)", {**_GSPO, "advantage.name": "bn_gspo"}),
  "cispo": Method(
    "MiniMax-M1 (2025)", {**TWO_UPDATES, "loss.objective": "cispo", "loss.clip_low": 1.0}
  ),
  "kimi_k15": Method(
    "Kimi k1.5 (2025)",
    {**RLOO, **TWO_UPDATES, "advantage.name": "dr_grpo", "loss.objective": "mirror_descent"}
    | {"learner.reset_optimizer": True, **terms(relative_length=0.1)},
  ),
  "muon_clip": on_grpo("Kimi K2 (2025)", {"optimizer.max_logit": 100.0}),
  "flow_grpo": on_grpo(
    "AgentFlow (Li et al. 2025)",
    {"loss.aggregation": "turn-mean", "loss.clip_high": 0.3, "loss.kl_coef": 1e-3},
  ),
}
