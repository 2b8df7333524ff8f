"""This study measures how well each process reward model (PRM) recognises steps of progress."""

from agentrl_jax import load_config
from agentrl_jax.ablation import Higher, Study, Tune
from agentrl_jax.core.records import Episode


def true_progress(episode: Episode) -> list[float]:
  """This judge scores each turn by the simulator's true progress, so its AUC is 1."""
  return [float(bool(turn.progressed)) for turn in episode.turns]


_LEARNED: dict[str, dict[str, object]] = {
  "OPRL": {"prm.name": "oprl", "prm.beta": 0.3},
  "PRIME": {"prm.name": "prime", "prm.beta": 0.3},
  "SPA-RL": {"prm.name": "spa_rl", "prm.valid_bonus": 0.0},  # The bonus is a fixed rule.
  "Math-Shepherd": {"prm.name": "math_shepherd", "prm.forked_episodes": 1, "prm.rollouts": 4},
  "PAV": {"prm.name": "pav", "prm.forked_episodes": 1, "prm.hard_labels": False},
  "Cooper": {"prm.name": "cooper"},
}


def get_study() -> Study:
  base = load_config("witnesses")
  base.rollout.call_seconds = 0.0
  base.optimizer.learning_rate = 0.0  # The policy is frozen, so all PRMs see the same episodes.
  base.prm.weight = 0.0
  return Study(
    paper="Process Reinforcement through Implicit Rewards (Cui et al. 2025)",
    claim="An implicit PRM that sees only outcomes tells true progress better than one that is "
    "trained on Monte Carlo labels of the steps.",
    base=base,
    arms={
      **{arm: {**settings, "prm.updates": 2} for arm, settings in _LEARNED.items()},
      "IGPO": {"prm.name": "igpo", "steps": 0},
      "true progress": {"prm.name": "atom_searcher", "prm.judge": true_progress, "steps": 0},
    },
    seeds=range(3000, 3010),
    metric="prm/progress_auc",
    margin=0.05,
    also=["prm/ranking_accuracy"],
    tune=Tune(
      {"prm.learning_rate": [1e-3, 3e-3, 9e-3]},
      by_arm={"Math-Shepherd": {"prm.hard_labels": [True, False]}},
      like={"PAV": "Math-Shepherd"},
      widenings=2,
    ),
    control=Higher("true progress", than="Math-Shepherd"),
    comparisons=[Higher("PRIME", than="Math-Shepherd"), Higher("OPRL", than="Math-Shepherd")],
    differences="As we recall it, the paper judges PRMs of 7B parameters by the answers that they "
    "lead to. Here a one-layer PRM is compared with the simulator's record of which steps of "
    "`witnesses` were right, and an AUC of 0.5 is chance. Each PRM learns from the same 768 "
    "episodes of a frozen policy, so the study says which learns first, and not which would end "
    "best. Math-Shepherd and PAV label one episode in each group of eight, with four forks before "
    "each turn. IGPO has no weights to train, but reads the right answer. Cooper scores only an "
    "episode's last step, so its ranking accuracy says more than its AUC. The control shows only "
    "that Math-Shepherd leaves room for a better PRM. The task and the sizes were chosen in trials "
    "on seed 100, after short trials of `search` on the seeds 100 and 101 had learned little.",
  )
