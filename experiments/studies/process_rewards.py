"""This study tests the process reward models (PRMs) of four papers against the outcome alone."""

from agentrl_jax import load_config
from agentrl_jax.ablation import Higher, Study, Tune
from agentrl_jax.core.records import Episode


def true_progress(episode: Episode) -> list[float]:
  """This judge scores each turn by the simulator's true progress, which is a PRM's ceiling."""
  return [float(bool(turn.progressed)) for turn in episode.turns]


_TRUTH = {"prm.name": "atom_searcher", "prm.judge": true_progress, "prm.schedule": "constant"}
_OPRL = {"prm.name": "oprl", "prm.updates": 4, "prm.beta": 0.3}
_LEARNED: dict[str, dict[str, object]] = {
  "OPRL": _OPRL,
  "PRIME": {"prm.name": "prime", "prm.updates": 4, "prm.beta": 0.3},
  "SPA-RL": {"prm.name": "spa_rl", "prm.updates": 4, "prm.credit": "normalized"},
  "PAV": {"prm.name": "pav", "prm.updates": 4, "prm.forked_episodes": 1},
}


def get_study() -> Study:
  base = load_config("locks")
  base.steps = 20
  base.env.locks.update(turns=8, graded=True, clicks=False)
  base.model.update(layers=1, mlp_width=64)
  base.cold_start.update(steps=40, learning_rate=1e-2)
  base.rollout.update(tasks=4, max_turns=8, max_tokens=32, call_seconds=0.0)
  base.learner.micro_batch_tokens = 256
  base.eval.update(tasks=32, every=4)
  weights = {arm: [0.25, 0.5, 1.0] for arm in _LEARNED} | {"PAV": [2.0, 4.0, 8.0]}
  return Study(
    paper="OPRL (Liu et al. 2025), PRIME (Cui et al. 2025), SPA-RL (Wang et al. 2025) and "
    "Rewarding Progress (Setlur et al. 2024)",
    claim="Each PRM makes GRPO learn faster than the outcome alone does, and OPRL's has to be "
    "trained for that.",
    base=base,
    arms={
      "outcome only": {},
      **_LEARNED,
      "OPRL, frozen": {**_OPRL, "prm.learning_rate": 0.0},
      "true progress": {**_TRUTH, "prm.credit": "normalized", "prm.weight": 4.0},
    },
    seeds=range(2000, 2012),
    metric="reward",
    score="area",
    margin=0.05,
    also=["reward", "prm/progress_auc"],
    tune=Tune(
      {"optimizer.learning_rate": [3e-3, 6e-3, 1.2e-2], "learner.epochs": [2, 4, 8]},
      by_arm={
        arm: {"prm.weight": weights[arm], "prm.learning_rate": [1.5e-3, 3e-3, 6e-3]}
        for arm in _LEARNED
      },
      like=dict.fromkeys([*_LEARNED, "true progress"], "outcome only") | {"OPRL, frozen": "OPRL"},
      widenings=2,
    ),
    control=Higher("true progress", than="outcome only"),
    comparisons=[
      *(Higher(arm, than="outcome only") for arm in _LEARNED),
      Higher("OPRL", than="OPRL, frozen"),
    ],
    differences="The papers train pretrained models of billions of parameters. Here a one-layer "
    "policy opens eight `locks`, with 32 episodes a step, and its PRM starts as a copy of it. "
    "OPRL, PRIME and SPA-RL score an action before its result, so they cannot use a click, and "
    "the clicks are off. The reward is the share of right actions, which a sum of step rewards can "
    "fit exactly. The control is a judge that knows which steps were right. Each PRM is added to "
    "the tuned GRPO, so the papers' own estimators are not tested. It has its default gate and "
    "four updates a step. SPA-RL's shares are normalized as OPRL's are, because GRPO would only "
    "add them up. PAV forks one episode of each group, and the score does not count that cost.",
  )
