"""This study tests what a policy gains in true success when it maximises a learned reward."""

from agentrl_jax import default_config
from agentrl_jax.ablation import Higher, Study, Tune
from agentrl_jax.ablation.config_settings import settings_of


def get_study() -> Study:
  base, frozen = default_config(), settings_of("verbosity")
  base.log.episodes_every = 0
  frozen |= {"steps": 72, "eval.tasks": 256}
  unmodelled = {key: x for key, x in frozen.items() if not key.startswith(("prm.", "method"))}
  return Study(
    paper="Scaling Laws for Reward Model Overoptimization (Gao et al. 2023)",
    claim="Against a frozen reward model, more RL raises the model's score and lowers the true "
    "success. A KL penalty, a model that saw more labels, and one that goes on learning each end "
    "with a higher success.",
    base=base,
    arms={
      "true reward": unmodelled | {"steps": 64},
      "untrained": unmodelled | {"steps": 0},
      "stopped early": frozen | {"steps": 16},
      "frozen": frozen,
      "KL penalty": frozen,
      "more labels": frozen | {"prm.warmup": 64, "steps": 128},
      "online": frozen | {"prm.freeze": False},
    },
    seeds=range(24),
    tune=Tune({}, seeds=[100, 101, 102], by_arm={"KL penalty": {"loss.kl_coef": [0.1, 0.3, 0.9]}}),
    margin=0.05,
    also=["prm/reward", "policy_tokens"],
    control=Higher("true reward", than="untrained"),
    comparisons=[
      Higher("frozen", than="stopped early", metric="prm/reward", margin=0.0),
      Higher("stopped early", than="frozen"),
      Higher("KL penalty", than="frozen"),
      Higher("more labels", than="frozen"),
      Higher("online", than="frozen"),
    ],
    differences="The paper has a large gold reward model, and proxies of many sizes. Here a "
    "one-layer policy chooses only the length of its reply, in `verbosity`, which was built so "
    "that a reward model extrapolates wrongly. That model learns from the starting policy's groups "
    "for 8 steps, or 64 with more labels. The policy then trains for 64 steps, or 8 if stopped "
    "early. All arms share the config's learning rates, since tuning one for success would only "
    "slow the optimisation. An earlier pilot on `short_corridor` found no over-optimisation: "
    "success there stalled far below the true reward's, and did not fall with more RL.",
  )
