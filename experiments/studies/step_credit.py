"""This study tests whether a PRM that learns online, from outcomes alone, speeds up RL."""

from agentrl_jax import load_config
from agentrl_jax.ablation import Faster, Higher, NoHigher, Study, Tune

# All arms have the same settings here, so that any harm is the PRM's.
_NO_CLICKS = {"env.locks.clicks": False, "optimizer.learning_rate": 4e-3, "learner.minibatches": 1}


def get_study() -> Study:
  base = load_config("locks")
  base.steps = 40
  base.eval.tasks = 128
  base.eval.every = 4
  return Study(
    paper="RUDDER (Arjona-Medina et al. 2019)",
    claim="A neural PRM that learns to score each step's result beats GRPO on `locks`, with half "
    "the episodes to 50% success. It does no harm if the results say nothing.",
    base=base,
    arms={"GRPO": {}, "RUDDER": {"prm.name": "rudder"}, "ridge": {"prm.name": "ridge"}},
    tasks={"locks": {}, "no clicks": _NO_CLICKS},
    seeds=range(12),
    score="area",
    threshold=0.5,
    margin=0.05,
    also=["success", "prm/progress_auc"],
    tune=Tune(
      {"optimizer.learning_rate": [1e-3, 2e-3, 4e-3], "learner.minibatches": [1, 2, 4]},
      like={"ridge": "RUDDER"},
    ),
    control=Higher("ridge", than="GRPO", task="locks"),
    comparisons=[
      Higher("RUDDER", than="GRPO", task="locks"),
      Faster("RUDDER", than="GRPO", task="locks", factor=2),
      NoHigher("GRPO", than="RUDDER", task="no clicks"),
    ],
    differences="The paper splits the return with an LSTM, in games without text. Here a copy of "
    "the two-layer policy splits it, and its rewards are added to GRPO's advantage. Both "
    "PRMs have their default settings. The task was built so that a step's result shows its worth: "
    'a lock says "click" or "thud". The policy sees those words in every arm, and only the outcome '
    "says what they mean.",
  )
