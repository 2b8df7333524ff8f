"""This study tests whether a critic that learns from replayed turns saves episodes."""

from agentrl_jax import load_config
from agentrl_jax.ablation import Higher, Study, Tune
from agentrl_jax.ablation.config_settings import settings_of

_RATE, _CRITIC_RATE, _EPOCHS = "optimizer.learning_rate", "critic.learning_rate", "learner.epochs"
_RATES = [1.5e-3, 3e-3, 6e-3]
_OFF_POLICY: dict[str, list[float]] = {_CRITIC_RATE: [7.5e-4, 1.5e-3, 3e-3], _EPOCHS: [1, 2, 4]}
_OFF_POLICY |= {"critic.updates": [6, 12], "critic.warmup": [2, 4, 8]}


def _own_settings(config: str) -> dict[str, object]:
  """These are the keys of a config's method, but for those that the study tunes."""
  own = {
    k: x for k, x in settings_of(config).items() if k.startswith(("method", "replay.", "critic."))
  }
  return {key: value for key, value in own.items() if key not in _OFF_POLICY}


def get_study() -> Study:
  base = load_config("short_corridor")
  base.log.episodes_every = 0
  archer = _own_settings("archer")
  return Study(
    paper="ArCHer (Zhou et al. 2024) and Digi-Q (Bai et al. 2025)",
    claim="For the same number of episodes, ArCHer learns more than PPO, whether PPO's critic is a "
    "head or a model of its own, and more than ArCHer without its buffer. On the starting policy's "
    "episodes, Digi-Q learns more than cloning their successes.",
    base=base,
    arms={
      "ArCHer": archer,
      "no buffer": archer | {"replay.groups": 0},
      "PPO": {"method": "ppo"},
      "PPO, separate critic": {"method": "ppo_separate"},
      "Digi-Q": _own_settings("digi_q"),
      "filtered cloning": {"method": "rft", "replay.groups": 112},
      "untrained": {"method": "ppo", _RATE: 0.0},
    },
    seeds=range(24),
    tune=Tune(
      {_RATE: _RATES},
      seeds=[100, 101, 102],
      by_arm={
        "ArCHer": _OFF_POLICY,
        "no buffer": {_CRITIC_RATE: _RATES},
        "Digi-Q": _OFF_POLICY,
        "PPO": {_EPOCHS: [2, 4, 8]},
        "PPO, separate critic": {_EPOCHS: [2, 4, 8], _CRITIC_RATE: _RATES},
        "filtered cloning": {_EPOCHS: [1, 2, 4]},
      },
      widenings=2,
    ),
    score="area",
    budget=("episodes", 768),
    margin=0.05,
    also=["success"],
    control=Higher("PPO", than="untrained"),
    comparisons=[
      Higher("ArCHer", than="PPO"),
      Higher("ArCHer", than="PPO, separate critic"),
      Higher("ArCHer", than="no buffer"),
      Higher("Digi-Q", than="filtered cloning"),
    ],
    differences="The papers train pretrained models on dialogue games and on Android, with critics "
    "that are heads on an encoder. Here a one-layer policy crosses two rooms of `corridor`, for "
    "one reward at the end, and each twin critic is a copy of it. Every arm plays 16 episodes in "
    "each of 48 steps, and those with a buffer add 112 earlier ones. Digi-Q ranks 4 actions. A "
    "first pilot tuned only PPO's epochs, so the critics' arms were then also tuned in their "
    "epochs, updates and warm-up. It advised 21 to 39 seeds for a gain of 0.1, and saw larger "
    "differences than that.",
  )
