"""This study tests what a policy gains in true success when it maximises a learned reward."""

from typing import Any

from agentrl_jax import load_config
from agentrl_jax.ablation import Higher, NoHigher, Study, Tune

_RATE, _PRM_RATE = "optimizer.learning_rate", "prm.learning_rate"


def _modelled(warmup: int, steps: int = 80, *, freeze: bool = True) -> dict[str, Any]:
  """The reward model learns alone for `warmup` steps, and then the policy learns for `steps`."""
  model = {"prm.warmup": warmup, "prm.freeze": freeze, "prm.updates": 2}
  return {"method": "reward_model", "steps": warmup + steps, **model}


def get_study() -> Study:
  base = load_config("short_corridor")
  base.steps = 80
  base.rollout.group_size = 4
  base.eval.every = 20
  base.eval.tasks = 256
  base.log.episodes_every = 0
  return Study(
    paper="Scaling Laws for Reward Model Overoptimization (Gao et al. 2023)",
    claim="Against a frozen reward model that saw few labels, more RL raises the model's score and "
    "not the true success. Success is higher if the model saw more labels, or goes on learning.",
    base=base,
    arms={
      "true reward": {},
      "few labels": _modelled(8),
      "few labels, longer": _modelled(8, 200),
      "many labels": _modelled(64),
      "online": _modelled(8, freeze=False),
      "untrained": {"steps": 0},
    },
    seeds=range(16),
    tune=Tune(
      {},
      seeds=[100, 101, 102],
      by_arm={
        "true reward": {_RATE: [1.5e-3, 3e-3, 6e-3]},
        **{
          arm: {_RATE: [1.5e-3, 3e-3, 6e-3], _PRM_RATE: [1.5e-3, 3e-3, 6e-3]}
          for arm in ("few labels", "many labels", "online")
        },
      },
      like={"few labels, longer": "few labels"},
      widenings=1,
    ),
    margin=0.05,
    also=["prm/reward"],
    control=[Higher("true reward", than="untrained"), Higher("true reward", than="few labels")],
    comparisons=[
      Higher("few labels, longer", than="few labels", metric="prm/reward", margin=0.0),
      NoHigher("few labels, longer", than="few labels"),
      Higher("many labels", than="few labels"),
      Higher("online", than="few labels"),
    ],
    differences="",
  )
