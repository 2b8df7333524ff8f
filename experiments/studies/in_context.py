"""This study tests four ways to train a policy that improves within its context.

Each family of arms starts from its own bundled config, and is compared only within itself.
"""

from typing import Any

from agentrl_jax import default_config
from agentrl_jax.ablation import Higher, NoHigher, Study, Tune
from agentrl_jax.ablation.config_settings import settings_of

_RATE = "optimizer.learning_rate"
_WIPED = {"env.block.context": "episode"}
_NOISY = {"histories.random_rate": 0.3}
_DENSE = {"method": "algorithm_distillation", "model.task_experts": 0}
# ReLIC's 80 steps sample 20 batches of blocks, and it warms up over three of them.
_WHOLE = {"relic.updates": 1, "steps": 20, "optimizer.warmup_steps": 3}


def _settings(name: str) -> dict[str, Any]:
  """This returns what a bundled config sets, but for its evaluation sets and its tuned rate."""
  return {key: x for key, x in settings_of(name).items() if key not in (_RATE, "eval.sets")}


def get_study() -> Study:
  bandit, dark, relic = map(_settings, ("bandit_histories", "dark_histories", "relic"))
  base = default_config()
  base.log.episodes_every = 0
  base.checkpoint.every = 0
  arms = {
    "AD": bandit,
    "AD, wiped": bandit | _WIPED,
    "experts": bandit | {"histories.learner": "oracle"},
    "LHF": bandit | {"method": "lhf"},
    "AD, noisy": bandit | _NOISY,
    "LHF, noisy": bandit | _NOISY | {"method": "lhf"},
    "T2MIR": dark,
    "dense": dark | _DENSE,
    "dense, wiped": dark | _DENSE | _WIPED,
    "ReLIC": relic,
    "ReLIC, wiped": relic | _WIPED,
    "no sink": relic | {"model.sink_kv": False},
    "PPO": relic | _WHOLE,
    "PPO, more epochs": relic | _WHOLE | {"learner.epochs": 8},
  }
  like = {"AD, wiped": "AD", "experts": "AD", "LHF": "AD", "LHF, noisy": "AD, noisy"}
  like |= {"dense, wiped": "dense", "ReLIC, wiped": "ReLIC", "no sink": "ReLIC"}
  on_policy = "ReLIC", "PPO", "PPO, more epochs"
  return Study(
    paper="Algorithm Distillation (Laskin et al. 2022), LHF (Chen et al. 2025), T2MIR (Wu et al. "
    "2025) and ReLIC (Elawady et al. 2024)",
    claim="A policy improves more within its context after imitating learning histories than after "
    "imitating experts. Filtering the histories helps if 30% are random, and not on clean ones. "
    "T2MIR beats a dense model with equal active parameters. For the same environment steps, ReLIC "
    "gains from its partial updates and from Sink-KV.",
    base=base,
    arms=arms,
    seeds=range(6),
    tune=Tune(
      {_RATE: [2.5e-3, 5e-3, 1e-2]},
      by_arm={arm: {_RATE: [3.5e-4, 7e-4, 1.4e-3]} for arm in on_policy},
      like=like,
      widenings=2,
    ),
    metric="block/last",
    margin=0.05,
    also=["block/first", "block/gain"],
    control=[
      Higher("AD", than="AD, wiped"),
      Higher("AD", than="AD, noisy"),
      Higher("dense", than="dense, wiped"),
      Higher("ReLIC", than="ReLIC, wiped"),
    ],
    comparisons=[
      Higher("AD", than="experts", metric="block/gain"),
      Higher("LHF, noisy", than="AD, noisy"),
      NoHigher("LHF", than="AD"),
      Higher("T2MIR", than="dense"),
      Higher("ReLIC", than="PPO"),
      Higher("ReLIC", than="PPO, more epochs"),
      Higher("ReLIC", than="no sink"),
    ],
    differences="The papers use contexts of hundreds or thousands of steps. Here a two-layer "
    "policy plays blocks of three or four episodes, of two or three turns each. The score is the "
    "return in a held-out block's last episode. AD, LHF and ReLIC play a bandit in which one of "
    "three arms pays, where the best score is 1, and the histories are UCB1's. Distillation from "
    "clean histories comes close to 1, which leaves LHF little to gain there. T2MIR and the dense "
    "model imitate Q-learning in 3 by 3 Dark Room and Key-to-Door, and only the second has levels "
    "that training never sees. A wiped arm sees only its current episode, in training too. Both "
    "PPO arms have Sink-KV and sample as many blocks as ReLIC, and the one with more epochs also "
    "makes as many updates. The other settings of these arms were chosen in trials of ReLIC on "
    "other seeds. Sink-KV is meant for long contexts, and these have under 100 tokens.",
  )
