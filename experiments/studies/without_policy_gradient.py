"""This study compares the methods that learn from successes or from pairs, at equal episodes.

The arms of the shop start from the config `advice`, and are compared only with each other.
"""

from agentrl_jax import default_config
from agentrl_jax.ablation import Higher, Study, Tune
from agentrl_jax.ablation.config_settings import settings_of

_RATE = "optimizer.learning_rate"


def get_study() -> Study:
  base = default_config()
  base.log.episodes_every = 0
  search, shop = settings_of("two_hops"), settings_of("advice") | {"eval.every": 0}
  search["steps"] = 40
  methods = {"GRPO": "grpo", "RFT": "rft", "expert iteration": "expert_iteration"}
  methods |= {"DPO": "dpo", "ORPO": "orpo"}
  return Study(
    paper="RFT (Yuan et al. 2023), DPO (Rafailov et al. 2023), ORPO (Hong et al. 2024) and RLHS "
    "(Liang et al. 2025)",
    claim="At equal episodes, expert iteration ends higher than one round of rejection sampling. "
    "DPO and ORPO, which also learn from failures, end higher than expert iteration. Ratings in "
    "hindsight give more truthful advice than immediate ones.",
    base=base,
    arms={
      **{arm: search | {"method": method} for arm, method in methods.items()},
      "untrained": search | {"steps": 0},
      "hindsight": shop,
      "immediate ratings": shop | {"reward.hindsight": "none"},
      "untrained assistant": shop | {"steps": 0},
    },
    seeds=range(24),
    tune=Tune(
      {},
      seeds=[100, 101, 102],
      by_arm={arm: {_RATE: [5e-4, 1e-3, 2e-3]} for arm in methods},
      widenings=2,
    ),
    margin=0.05,
    also=["entropy"],
    control=[Higher("GRPO", than="untrained"), Higher("hindsight", than="untrained assistant")],
    comparisons=[
      Higher("expert iteration", than="RFT"),
      Higher("DPO", than="expert iteration"),
      Higher("ORPO", than="expert iteration"),
      Higher("hindsight", than="immediate ratings"),
    ],
    differences="The papers train pretrained models on maths and dialogue. Here a two-layer policy "
    "answers two-hop questions by searching, and each arm samples 64 episodes in each of 40 steps. "
    "RFT samples them all from the starting policy, and expert iteration has one update a round. "
    "DPO and ORPO are online, and pair each group's best and worst. In the shop, `advice`, the "
    "customer is a script that trusts any reply until it sees a consequence, so the study shows "
    "that the mechanism works and not how people rate. Those arms share their config's learning "
    "rate. A pilot advised 21 seeds for a gain of 0.1 in search, and 49 in the shop, where it saw "
    "a gain of 0.38.",
  )
