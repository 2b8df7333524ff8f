"""These methods differ mainly in their reward terms."""

from agentrl_jax.methods.recipe import RLOO, Method, on_grpo, terms
from agentrl_jax.rewards.terms.predictions import REQUEST

_NOISY = "RL with Verifiable yet Noisy Rewards (Cai et al. 2025)"
_REINFORCE = {**RLOO, "advantage.name": "reinforce"}


METHODS = {
  "otc": on_grpo("Optimal Tool Calls (Wang et al. 2025)", terms(otc=1.0)),
  "toolrl": on_grpo("ToolRL (Qian et al. 2025)", terms(toolrl=1.0)),
  "tool_star": on_grpo("Tool-Star (Dong et al. 2025)", terms(format=1.0, tool_star=1.0)),
  "ikea": on_grpo("IKEA (Huang et al. 2025)", terms(format=1.0, ikea=1.0)),
  "saas": on_grpo("SAAS", {"guidance.closed_book": True}, terms(saas=1.0)),
  "hc_grpo": on_grpo("ESearch-R1 (2025)", terms(hc_grpo=1.0)),
  "trace": on_grpo("HyperEyes", terms(format=0.5, trace=1.0)),
  "router_r1": on_grpo("Router-R1 (Zhang et al. 2025)", terms(format=1.0, router_r1=0.6)),
  "c_grpo": on_grpo("CaRR (2026)", terms(c_grpo=0.3)),
  "ans_f1": on_grpo("A2Search (Zhang et al. 2025)", terms(ans_f1=1.0)),
  "ssrl": on_grpo(
    "Self-Search RL (Fan et al. 2025)",
    {"filter.own_results": True, "loss.kl_coef": 1e-3},
    terms(ssrl=0.1),
  ),
  "vpo": on_grpo("Vector Policy Optimization (2026)", terms(vpo=1.0)),
  "dw_grpo": on_grpo("Deep GraphRAG (2026)", {"reward.dynamic_window": 8}),
  "masa": on_grpo(
    "Meta-Awareness Enhances Reasoning Models (Kim et al. 2025)",
    {"guidance.closed_book": True, "guidance.closed_book_text": REQUEST, **terms(masa=1.0)},
  ),
  "spo": on_grpo("A Minimaximalist Approach to RLHF (Swamy et al. 2024)", terms(spo=1.0)),
  "backward_correction": Method(_NOISY, {**_REINFORCE, **terms(backward_correction=1.0)}),
  "forward_correction": Method(_NOISY, {**_REINFORCE, **terms(forward_correction=1.0)}),
}
