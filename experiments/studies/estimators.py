"""This study compares advantage estimators on a multi-turn task, with sparse and dense rewards."""

from agentrl_jax import load_config
from agentrl_jax.ablation import Higher, Study, Tune
from agentrl_jax.core.records import Episode

_PPO = {"method": "ppo", "rollout.tasks": 64, "rollout.group_size": 1}  # A critic needs no groups.
_BY_TURN = {"advantage.name": "turn_gae", "advantage.gamma": 0.99, "advantage.lam": 0.8}


def true_progress(episode: Episode) -> list[float]:
  """This judge scores each turn by whether it crossed a room."""
  return [float(bool(turn.progressed)) for turn in episode.turns]


def get_study() -> Study:
  base = load_config("corridor")
  base.steps = 9
  base.env.corridor.length = 6
  base.env.corridor.traps = 0.3
  base.rollout.max_turns = 10
  base.rollout.call_seconds = 0.0  # A simulator's calls are quicker without a time limit.
  base.learner.minibatches = 4
  base.eval.tasks = 64
  base.eval.every = 3
  estimators: dict[str, dict[str, object]] = {
    "PPO": _PPO,
    "turn PPO": _PPO | _BY_TURN,
    "GRPO": {"method": "grpo"},
    "RLOO": {"method": "rloo"},
  }
  arms = {
    f"{name} {reward}": {**settings, "env.corridor.reward": reward}
    for name, settings in estimators.items()
    for reward in ("sparse", "dense")
  }
  judged = {"prm.name": "atom_searcher", "prm.judge": true_progress, "prm.schedule": "constant"}
  arms["true progress"] = {"method": "grpo", **judged, "prm.credit": "normalized"}
  return Study(
    paper="A Practitioner's Guide to Multi-turn Agentic RL (Wang and Ammanabrolu 2025)",
    claim="A dense reward speeds learning under PPO, GRPO and RLOO alike, and under a sparse one "
    "PPO learns faster than RLOO.",
    base=base,
    arms=arms,
    seeds=range(3000, 3026),
    tune=Tune({"optimizer.learning_rate": [1.5e-3, 3e-3, 6e-3]}, seeds=[100, 101, 102]),
    score="area",
    margin=0.05,
    also=["success"],
    control=Higher("true progress", than="GRPO sparse"),
    comparisons=[
      *(Higher(f"{name} dense", than=f"{name} sparse") for name in ("PPO", "GRPO", "RLOO")),
      Higher("PPO sparse", than="RLOO sparse"),
    ],
    differences="The paper trains Qwen models of 1.5B parameters and more on TextWorld, with a KL "
    "penalty. Here a one-layer policy crosses six rooms of `corridor` in at most ten turns, with "
    "no such penalty. A step has 64 episodes. GRPO and RLOO sample 8 on each of 8 corridors, and "
    "PPO samples one on each of 64. The dense reward pays for each room, and GRPO and RLOO see "
    "only its sum. The control credits each turn with its true progress, to test that the sparse "
    "reward holds GRPO back. PPO's critic is a value head on the policy, and its lambda is 1, or "
    "0.8 in turn PPO. Of three set-ups that were tried on other seeds, this is the one in which "
    "the sparse arms learn but are far from the ceiling.",
  )
