"""These methods also learn from demonstrations or from a teacher model."""

from agentrl_jax.methods.recipe import Method, on_grpo

METHODS = {
  "sasr": on_grpo(
    "Step-wise Adaptive Integration of SFT and RL (Chen et al. 2025)", {"imitation.name": "sasr"}
  ),
  "amft": on_grpo("AMFT (He et al. 2025)", {"imitation.name": "amft"}),
  "red": on_grpo("Recall-Extend Dynamics (Guan et al. 2025)", {"replay.demonstration": True}),
  "distill": Method(
    "On-Policy Distillation (Agarwal et al. 2024; Lu 2025)",
    {"advantage.name": "none", "loss.objective": "unclipped", "distill.weight": 1.0},
  ),
}
