"""This study tests whether a looser clip keeps the entropy from collapsing onto a worse reply."""

from agentrl_jax import load_config
from agentrl_jax.ablation import Higher, Reference, Study, Tune


def get_study() -> Study:
  base = load_config("passwords")
  base.steps = 24
  base.env.passwords.users = 16
  base.env.passwords.base = 8
  base.env.passwords.guest_reward = 0.5
  base.rollout.tasks = 8
  base.rollout.group_size = 8
  base.learner.epochs = 8  # The clip acts only from a batch's second update on.
  base.loss.aggregation = "token-mean"
  base.eval.every = 6
  return Study(
    paper="DAPO (Yu et al. 2025) and MiniMax-M1 (2025)",
    claim="Where GRPO's entropy collapses onto an early and worse reply, clip-higher keeps more "
    "entropy, and both it and CISPO find the best reply sooner.",
    base=base,
    arms={
      "GRPO": {},
      "clip-higher": {"loss.clip_high": 0.28},
      "CISPO": {"loss.objective": "cispo", "loss.clip_low": 1.0},
      "KL penalty": {"loss.kl_coef": 0.1},
    },
    seeds=range(24),
    tune=Tune(
      {"optimizer.learning_rate": [1.5e-3, 3e-3, 6e-3]},
      by_arm={"KL penalty": {"loss.kl_coef": [0.1, 0.2, 0.4]}},
    ),
    score="area",
    margin=0.05,
    also=["success", "reward/guest", "entropy"],
    control=Higher("KL penalty", than="GRPO"),
    comparisons=[
      Higher("clip-higher", than="GRPO"),
      Higher("clip-higher", than="GRPO", metric="entropy"),
      Higher("CISPO", than="GRPO"),
    ],
    references=[Reference("random")],
    differences="The papers train large models to reason at length, with 16 minibatches in a step. "
    "Here a one-layer policy learns the one-digit `passwords` of 16 users, with eight epochs on "
    "each batch. The reply `guest` earns half the reward for any user, so the policy learns it "
    "before any password. The control's KL penalty keeps the other replies likely, to test that "
    "lost entropy is what holds GRPO back. Each treatment is GRPO with its paper's clipping rule "
    "alone.",
  )
