"""This study tests whether a PRM that learns online, from outcomes alone, speeds up RL."""

from agentrl_jax import load_config
from agentrl_jax.ablation import Faster, Higher, NoHigher, Study, Tune

# All arms have the same settings here, so that any harm is the PRM's.
_NO_CLICKS = {"env.locks.clicks": False, "optimizer.learning_rate": 4e-3, "learner.minibatches": 1}
_GRIDWORLD = {
  "steps": 32,
  "env.name": "gridworld",
  "env.gridworld.size": 5,
  "env.gridworld.walls": 0,
  "env.gridworld.hints": True,
  "model.width": 64,
  "cold_start.steps": 300,
  "cold_start.expert_rate": 0.3,
  "cold_start.learning_rate": 3e-3,
  "optimizer.warmup_steps": 5,
  "rollout.tasks": 16,
  "rollout.group_size": 4,
  "rollout.max_turns": 10,
  "rollout.max_tokens": 128,
  "rollout.max_turn_tokens": 2,
}


def get_study() -> Study:
  base = load_config("locks")
  base.steps = 40
  base.eval.tasks = 128
  base.eval.every = 4
  return Study(
    paper="RUDDER (Arjona-Medina et al. 2019)",
    claim="A neural PRM that learns to score each step's result beats GRPO on `locks`, with half "
    "the episodes to 50% success, and on a gridworld. It does no harm if the results say nothing.",
    base=base,
    arms={"GRPO": {}, "RUDDER": {"prm.name": "rudder"}, "ridge": {"prm.name": "ridge"}},
    tasks={"locks": {}, "no clicks": _NO_CLICKS, "gridworld": _GRIDWORLD},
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
      Higher("RUDDER", than="GRPO", task="gridworld"),
      NoHigher("GRPO", than="RUDDER", task="no clicks"),
    ],
    differences="The paper splits the return with an LSTM, in games without text. Here a copy of "
    "the two-layer policy splits it, and its rewards are added to GRPO's advantage. Both "
    "PRMs have their default settings. These tasks were built so that a step's result shows its "
    'worth: a lock says "click" or "thud", and the gridworld "warmer" or "colder". The policy '
    "sees those words in every arm, and only the outcome says what they mean. The gridworld was "
    "chosen on the tuning seeds from three tasks. In short trials on the other two, a bandit and a "
    "dark room with the same hints, a linear probe gained nothing.",
  )
