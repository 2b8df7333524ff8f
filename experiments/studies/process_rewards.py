"""This study tests whether a process reward model (PRM) saves episodes on a sparse-reward task."""

from agentrl_jax import load_config
from agentrl_jax.ablation import Higher, Study
from agentrl_jax.core.records import Episode

# Each arm has the settings that did best in experiments/tuning/process_rewards.py.
_BASELINE = {"method": "grpo", "optimizer.learning_rate": 2.5e-4, "learner.epochs": 6}
_POLICY = {"optimizer.learning_rate": 5e-4, "learner.epochs": 3}
_LEARNED = {**_POLICY, "prm.gate": "off", "prm.updates": 3, "prm.learning_rate": 3e-4}
_OPRL = {"method": "oprl", **_LEARNED, "prm.beta": 0.3, "prm.weight": 0.1}
_SPA = {"prm.learning_rate": 1e-3, "prm.valid_bonus": 0.0, "prm.weight": 0.3}


def true_progress(episode: Episode) -> list[float]:
  """This judge scores each turn by the simulator's true progress, which is a PRM's ceiling."""
  return [float(bool(turn.progressed)) for turn in episode.turns]


TRUTH = {"prm.name": "atom_searcher", "prm.judge": true_progress, "prm.schedule": "constant"}


def get_study() -> Study:
  with_prm = {
    "OPRL": _OPRL,
    "PRIME": {"method": "prime", **_LEARNED, "prm.beta": 0.3, "prm.weight": 0.2},
    "SPA-RL": {"method": "spa_rl", **_LEARNED, **_SPA},
    "PAV": {"method": "pav", **_LEARNED, "prm.forked_episodes": 1, "prm.weight": 1.0},
    "IGPO": {"method": "igpo", **_POLICY, "prm.weight": 0.03},
  }
  return Study(
    paper="OPRL (Liu et al. 2025), PRIME (Cui et al. 2025), SPA-RL and IGPO (both Wang et al. "
    "2025) and Rewarding Progress (Setlur et al. 2024)",
    claim="Each PRM learns faster than the outcome alone, and OPRL's has to be trained for that.",
    base=load_config("four_hops"),
    arms={
      "outcome only": _BASELINE,
      **with_prm,
      "OPRL, frozen": {**_OPRL, "prm.learning_rate": 0.0},
      "true progress": {**_BASELINE, **TRUTH, "prm.credit": "normalized", "prm.weight": 1.0},
    },
    score="area",
    threshold=0.7,
    margin=0.02,
    comparisons=[
      *(Higher(arm, than="outcome only") for arm in with_prm),
      Higher("OPRL", than="OPRL, frozen"),
    ],
    differences="The papers train pretrained models of billions of parameters, and PRIME and PAV "
    "report 2.5 to 6 times the sample efficiency. Here a two-layer policy is trained from scratch "
    "to answer four-hop questions, with 64 episodes a step, and its PRM starts as a copy of it. "
    "PAV forks one episode of each group to label its steps. The settings were tuned on two other "
    "seeds (`--study=experiments/tuning/process_rewards.py`). The outcome-only arm is the best of "
    "15 settings of GRPO, RLOO and PPO. Each PRM's arm is the best of four settings, in all of "
    "which the policy's learning rate and epochs are those of the baseline's second-best setting. "
    "Every PRM did best at the lowest weight tried, which is below its paper's weight. The last "
    "arm was added afterwards, as a ceiling for any PRM. It is the baseline plus a judge that "
    "knows which steps make progress, at the better of two weights.",
  )
