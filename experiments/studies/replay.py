"""This study tests three ways to make more of rare successes, on tasks that recur."""

from agentrl_jax import load_config
from agentrl_jax.ablation import Higher, Reference, Study, Tune


def get_study() -> Study:
  treatments: dict[str, dict[str, object]] = {
    "replay": {"replay.per_task": 8},
    "self-imitation": {"replay.self_imitation": 1.0},
    "prioritized": {"curriculum.priority": "failure"},
  }
  return Study(
    paper="Agentic Replay Policy Optimization (Lu et al. 2025), SPEAR (Qin et al. 2025) and Kimi "
    "k1.5 (2025)",
    claim="Where successes are rare and tasks recur, GRPO learns faster if it replays a success, "
    "if it imitates its best recent episodes, and if it draws failed tasks more often.",
    base=load_config("passwords"),
    arms={"GRPO": {}, **treatments, "oracle replay": {"replay.per_task": 8, "replay.oracle": True}},
    seeds=range(24),
    tune=Tune(
      {"optimizer.learning_rate": [3e-3, 6e-3, 1.2e-2]},
      seeds=[100, 101, 102],
      like={"oracle replay": "replay"},
    ),
    score="area",
    margin=0.05,
    also=["success", "entropy"],
    control=Higher("oracle replay", than="GRPO"),
    comparisons=[Higher(arm, than="GRPO") for arm in treatments],
    references=[Reference("random")],
    differences="The papers train pretrained models. Here a one-layer policy learns the one-digit "
    "`passwords` of 32 users, in groups of four, so at first two groups in three have no success. "
    "The control adds the oracle's success to such a group, which shows that they are what holds "
    "GRPO back. Evaluation is on the same users, so the study says nothing of new tasks. Each "
    "treatment is GRPO with one part of its method, and samples as many episodes as GRPO does.",
  )
