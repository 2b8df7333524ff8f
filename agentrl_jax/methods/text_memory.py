"""These methods leave the weights as they are, and learn text that later prompts show."""

from agentrl_jax.methods.recipe import Method

_FROZEN = {"advantage.name": "none"}

METHODS = {
  "case_memory": Method(
    "Memento, formerly AgentFly (Zhou et al. 2025)",
    {**_FROZEN, "memory.name": "cases", "memory.size": 2048},
  ),
  "training_free_grpo": Method(
    "Training-Free GRPO (Cai et al. 2025)", {**_FROZEN, "memory.name": "lessons"}
  ),
  "playbook": Method(
    "Cogito, Ergo Ludo (Wang et al. 2025)", {**_FROZEN, "memory.name": "playbook"}
  ),
}
