"""This study tests four ways to share out the reward of a ranked list."""

from agentrl_jax import load_config
from agentrl_jax.ablation import Higher, Study, Tune
from agentrl_jax.ablation.config_settings import settings_of

_RATE = "optimizer.learning_rate"


def get_study() -> Study:
  base = load_config("recommend")
  base.steps = 40
  base.learner.minibatches = 2  # Rank-GRPO has two updates in a step, so all arms do.
  base.log.episodes_every = 0
  own = settings_of("text2grad")
  at_once = {key: own[key] for key in ("env.recommend.at_once", "rollout.max_turn_tokens")}
  at_once |= {"rollout.max_turns": 1, "advantage.lam": 0.95, "loss.kl_coef": 0.05}
  return Study(
    paper="Rank-GRPO (Zhu et al. 2025), Vector Policy Optimization (2026), Deep GraphRAG (2026) "
    "and Text2Grad (Wang et al. 2025)",
    claim="Credit by rank learns faster than GRPO, also late in the list. VPO's lists cover more "
    "of a user's interests. DW-GRPO earns more from the interest that is hardest to find. "
    "Rewards for quoted spans learn faster than PPO with one reward.",
    base=base,
    arms={
      "GRPO": {"method": "grpo"},
      "Rank-GRPO": {"method": "rank_grpo"},
      "VPO": {"method": "vpo"},
      "DW-GRPO": {"method": "dw_grpo"},
      "PPO": {"method": "ppo", **at_once},
      "Text2Grad": {"method": "text2grad", "prm.judge": own["prm.judge"], **at_once},
      "untrained": {"method": "grpo", _RATE: 0.0},
    },
    seeds=range(64),
    tune=Tune(
      {_RATE: [1e-3, 2e-3, 4e-3]},
      by_arm={"untrained": {_RATE: []}},
      like={"VPO": "GRPO", "DW-GRPO": "GRPO"},
    ),
    metric="info/ndcg",
    score="area",
    margin=0.02,
    also=["info/late_hits", "info/coverage", "reward/narrow"],
    control=Higher("GRPO", than="untrained"),
    comparisons=[
      Higher("Rank-GRPO", than="GRPO"),
      Higher("Rank-GRPO", than="GRPO", metric="info/late_hits"),
      Higher("VPO", than="GRPO", metric="info/coverage"),
      Higher("DW-GRPO", than="GRPO", metric="reward/narrow"),
      Higher("Text2Grad", than="PPO"),
    ],
    differences="The papers train pretrained models. Here a one-layer policy lists 4 of 24 items "
    "for each of 8 users, and is evaluated on the same users. GRPO's reward is the list's NDCG, "
    "which does not ask for coverage. VPO and DW-GRPO do not aim at the NDCG, so they take GRPO's "
    "learning rate. PPO and Text2Grad write the list in one turn, and a script that knows the "
    "user's interests writes the critiques. The first 16 seeds left Text2Grad unresolved, so 48 "
    "were added, which makes a chance result somewhat likelier.",
  )
