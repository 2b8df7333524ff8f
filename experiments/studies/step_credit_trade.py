"""This study tests whether the PRM of `step_credit` speeds up RL when rewards are only delayed."""

from agentrl_jax import load_config
from agentrl_jax.ablation import Higher, Reference, Study, Tune
from agentrl_jax.core.records import Episode


def true_progress(episode: Episode) -> list[float]:
  """This judge says whether each road yielded gold."""
  return [float(bool(turn.progressed)) for turn in episode.turns]


_RATES = {"optimizer.learning_rate": [2e-3, 4e-3, 8e-3]}
_TRUTH = {"prm.name": "atom_searcher", "prm.judge": true_progress, "prm.schedule": "constant"}


def get_study() -> Study:
  base = load_config("trade")
  base.rollout.call_seconds = 0.0  # No call can hang, and the timers are a tenth of the run.
  return Study(
    paper="RUDDER (Arjona-Medina et al. 2019)",
    claim="A neural PRM that learns online, from outcomes alone, beats GRPO on `trade`.",
    base=base,
    arms={
      "GRPO": {},
      "RUDDER": {"prm.name": "rudder", "prm.updates": 2},
      "true progress": {**_TRUTH, "prm.credit": "normalized", "prm.weight": 4.0},
    },
    seeds=range(3000, 3014),
    metric="reward",
    score="area",
    margin=0.05,
    also=["reward", "success", "prm/progress_auc"],
    tune=Tune(
      {**_RATES, "learner.epochs": [1, 2, 4]},
      seeds=[100, 101, 102],
      by_arm={"RUDDER": _RATES},
      like={"RUDDER": "GRPO", "true progress": "RUDDER"},
    ),
    control=Higher("true progress", than="GRPO"),
    comparisons=[Higher("RUDDER", than="GRPO")],
    references=[Reference("random")],
    differences="A one-layer policy takes twenty roads in `trade`, with 32 episodes a step, and is "
    "paid for its goods at the end. Unlike in `locks`, a move affects the next state, a result has "
    "one of three values, and the outcome has no noise. As there, a step's result shows its worth, "
    "and the best step now is also best in the long run. This task was built after "
    "`step_credit_maze` had found no gain, and was chosen in trials on the seeds 100 to 102. Two "
    "earlier forms showed no gain there. They had eight goods, and an invalid action lost them "
    "all. RUDDER has its default weight and two updates a step, and takes GRPO's tuned epochs.",
  )
