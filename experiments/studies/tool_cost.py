"""This study tests whether OTC's reward saves needless tool calls without a loss of accuracy."""

from agentrl_jax import load_config
from agentrl_jax.ablation import Higher, NoHigher, Study, Tune

_RATE = "optimizer.learning_rate"


def get_study() -> Study:
  base = load_config("trivia")
  base.steps = 20
  base.env.trivia.famous = 6
  base.model.layers = 1
  base.model.width = 32
  base.model.mlp_width = 64
  base.cold_start.steps = 400
  base.cold_start.learning_rate = 1e-2
  base.cold_start.expert_rate = 1.0
  # The cold start draws from every level, and at the first one the oracle looks everyone up.
  base.curriculum.levels = {"famous": [0, 6, 6]}
  base.curriculum.schedule = "hardest"
  base.rollout.max_turns = 3
  base.rollout.max_tokens = 48
  base.learner.micro_batch_tokens = 256
  base.eval.every = 10
  return Study(
    paper="Optimal Tool Calls (Wang et al. 2025)",
    claim="GRPO ends up making more tool calls than OTC, and is no more accurate.",
    base=base,
    arms={
      "GRPO": {"method": "grpo"},
      "OTC": {"method": "otc"},
      "oracle's clone": {"curriculum.levels": {"famous": [6, 6]}, "steps": 0},
    },
    seeds=range(2000, 2012),
    tune=Tune(
      {_RATE: [5e-4, 1e-3, 2e-3]},
      by_arm={"oracle's clone": {_RATE: []}},
      like={"OTC": "GRPO"},
      metric="success",
    ),
    metric="tool_calls",
    also=["success"],
    margin=0.05,
    control=Higher("GRPO", than="oracle's clone"),
    comparisons=[Higher("GRPO", than="OTC"), NoHigher("GRPO", than="OTC", metric="success")],
    differences="The paper reports up to 73% fewer calls at similar accuracy, with models of "
    "billions of parameters that use search and code. Here a one-layer policy answers the one-hop "
    "questions of `trivia`. It can memorise the facts about 6 of the 16 people, and any other "
    "question needs one call. Its cold start shows both ways, since a third of the demonstrations "
    "look everyone up. The control imitates only the oracle that makes no needless call, and has "
    "no RL, so it tests that GRPO makes such calls. The learning rate is tuned for GRPO's "
    "success, and OTC takes the same one.",
  )
