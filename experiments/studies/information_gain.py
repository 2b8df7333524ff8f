"""This study tests IGPO on a task in which each right step is evidence for the answer."""

from agentrl_jax import load_config
from agentrl_jax.ablation import Higher, Study, Tune
from agentrl_jax.core.records import Episode


def true_progress(episode: Episode) -> list[float]:
  """This judge says whether each witness was approached in the right way."""
  return [float(bool(turn.progressed)) for turn in episode.turns]


_TRUTH = {"prm.name": "atom_searcher", "prm.judge": true_progress, "prm.schedule": "constant"}


def get_study() -> Study:
  base = load_config("witnesses")
  base.rollout.call_seconds = 0.0
  return Study(
    paper="IGPO (Wang et al. 2025)",
    claim="A reward for each rise in the policy's belief in the right answer makes GRPO learn "
    "faster.",
    base=base,
    arms={
      "GRPO": {},
      "IGPO": {"method": "igpo"},
      "true progress": {**_TRUTH, "prm.credit": "normalized", "prm.weight": 1.0},
    },
    seeds=range(3000, 3012),
    score="area",
    margin=0.05,
    also=["success", "prm/progress_auc"],
    tune=Tune(
      {"optimizer.learning_rate": [3e-3, 6e-3, 1.2e-2], "learner.epochs": [1, 2, 4]},
      like={"IGPO": "GRPO", "true progress": "GRPO"},
    ),
    control=Higher("true progress", than="GRPO"),
    comparisons=[Higher("IGPO", than="GRPO")],
    differences="The paper trains pretrained models to search. Here a one-layer policy plays "
    "`witnesses`, with 32 episodes a step. The task was built so that each right step adds "
    "evidence for the answer, and its cold start teaches the policy to weigh that evidence. "
    "IGPO has its default settings and GRPO's tuned values, and had one trial on seed 100.",
  )
