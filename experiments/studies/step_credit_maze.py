"""This study tests whether the PRM of `step_credit` also speeds up RL on a second task."""

from agentrl_jax import load_config
from agentrl_jax.ablation import Higher, Reference, Study, Tune
from agentrl_jax.core.records import Episode


def true_progress(episode: Episode) -> list[float]:
  """This judge says whether each move shortened the way to the goal."""
  return [float(bool(turn.progressed)) for turn in episode.turns]


_RATES = {"optimizer.learning_rate": [1.5e-3, 3e-3, 6e-3]}
_TRUTH = {"prm.name": "atom_searcher", "prm.judge": true_progress, "prm.schedule": "constant"}


def get_study() -> Study:
  base = load_config("maze")
  base.rollout.call_seconds = 0.0  # No call can hang, and the timers are a tenth of the run.
  base.rollout.max_tokens = 32  # An episode then ends after seven moves.
  return Study(
    paper="RUDDER (Arjona-Medina et al. 2019)",
    claim="A neural PRM that learns online, from outcomes alone, beats GRPO in a maze.",
    base=base,
    arms={
      "GRPO": {},
      "RUDDER": {"prm.name": "rudder", "prm.weight": 2.0},
      "true progress": {**_TRUTH, "prm.credit": "normalized", "prm.weight": 2.0},
    },
    seeds=range(2000, 2014),
    score="area",
    threshold=0.5,
    margin=0.05,
    also=["success", "prm/progress_auc"],
    tune=Tune(
      {**_RATES, "learner.epochs": [1, 2, 4]},
      seeds=[100, 101, 102],
      by_arm={"RUDDER": _RATES},
      like={"RUDDER": "GRPO", "true progress": "RUDDER"},
    ),
    control=Higher("true progress", than="GRPO"),
    comparisons=[Higher("RUDDER", than="GRPO")],
    references=[Reference("random")],
    differences="A one-layer policy has the tokens for seven moves to reach the goal of `maze`, "
    "which is just enough from the farthest cell. The only reward is for arriving. Unlike in "
    "`locks`, a move decides the next state and can be undone, episodes differ in length, and the "
    "outcome has no noise. As there, the task was built so that a step's result shows its worth, "
    'by the word "warmer" or "colder" in every arm. The task, the number of steps and the weight '
    "of the PRM, which is half its default, were chosen in trials on the seeds 100 to 103. Three "
    "other tasks with such hints showed no steady gain there: `gridworld`, which has a new goal in "
    "each task, this maze with a chat message for each move, and a larger maze after a cold start "
    "with some expert moves. Nor did a bandit or a dark room, in short trials of a linear probe. "
    "RUDDER takes GRPO's tuned epochs. Later trials on those four seeds, with larger batches or "
    "more moves, showed no clear gain either.",
  )
