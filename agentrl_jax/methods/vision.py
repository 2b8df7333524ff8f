"""These methods are for policies that see. Each is a reward, and a config with a visual task."""

from agentrl_jax.methods import estimators
from agentrl_jax.methods.recipe import DR_GRPO, Method, on_grpo, terms

METHODS = {
  "pixels": Method(
    "VL-DAC (Bredis et al. 2025); ERA (Chen et al. 2025)", estimators.METHODS["vl_dac"].settings
  ),
  "visual_tools": on_grpo("OpenThinkIMG (Su et al. 2025); DeepEyesV2 (Hong et al. 2025)"),
  "deepeyes": on_grpo("DeepEyes (Zheng et al. 2025)", terms(deepeyes=1.0)),
  "vrag": on_grpo("VRAG-RL (Wang et al. 2025)", {"loss.kl_coef": 0.01}, terms(vrag=1.0)),
  "grpo_csv": on_grpo(
    "TimeSearch-R (Pan et al. 2025)",
    {"advantage.name": "dr_grpo", "loss.kl_coef": 0.005, "reward.self_verification": True},
  ),
  "agile": on_grpo("Agentic Jigsaw Interaction Learning (Zeng et al. 2025)", terms(agile=1.0)),
  "caprl": on_grpo("CapRL (Xing et al. 2025)", terms(caprl=1.0)),
  "gui_r1": on_grpo("GUI-R1 (Luo et al. 2025)", {"loss.kl_coef": 0.01}, terms(gui_r1=1.0)),
  "gta1": on_grpo("GTA1 (Yang et al. 2025)"),
  "gui_g1": Method("GUI-G1 (Zhou et al. 2025)", {**DR_GRPO, **terms(gui_g1=1.0)}),
  "dynamic_iou": on_grpo("One RL to See Them All (Ma et al. 2025)", terms(dynamic_iou=1.0)),
}
