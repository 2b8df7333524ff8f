"""These methods differ mainly in which episodes or contexts they train on."""

from agentrl_jax.methods.recipe import CLIP_HIGHER, Method, on_grpo

METHODS = {
  "dcpo": on_grpo("Memory as Action (Zhang et al. 2025)", {"filter.contexts": 2}),
  "simpletir": on_grpo(
    "SimpleTIR (Xue et al. 2025)", {"filter.void": True, **CLIP_HIGHER, "loss.dual_clip": 3.0}
  ),
  "grpo_roc": on_grpo(
    "rStar2-Agent (Shang et al. 2025)", {"filter.oversample": 2, "loss.clip_high": 0.28}
  ),
  "c3po": Method("Ring-lite (Ling Team 2025)", {"loss.token_budget": 409_600}),
  "starpo_s": on_grpo(
    "RAGEN (Wang et al. 2025)",
    {"filter.top_groups": 0.25, "loss.clip_high": 0.28, "loss.entropy_coef": 1e-3},
  ),
}
