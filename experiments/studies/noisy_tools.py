"""This study tests whether filtering episodes helps when tools fail and turns are malformed."""

from agentrl_jax import load_config
from agentrl_jax.ablation import Higher, Study, Tune


def get_study() -> Study:
  base = load_config("trivia")
  base.steps = 24
  base.env.trivia.famous = 0
  base.env.trivia.failure_rate = 0.3
  base.model.layers = 1
  base.model.width = 32
  base.model.mlp_width = 64
  base.cold_start.steps = 250
  base.cold_start.learning_rate = 5e-3
  base.cold_start.expert_rate = 0.5
  base.rollout.max_tokens = 48
  base.rollout.temperature = 1.6
  base.learner.micro_batch_tokens = 256
  base.eval.tasks = 128
  base.eval.every = 6
  return Study(
    paper="SimpleTIR (Xue et al. 2025) and rStar2-Agent (Shang et al. 2025)",
    claim="For the same episodes, SimpleTIR and GRPO-RoC each learn faster than GRPO, and fewer of "
    "GRPO-RoC's calls fail.",
    base=base,
    arms={
      "GRPO": {"method": "grpo"},
      "SimpleTIR": {"method": "simpletir"},
      "GRPO-RoC": {"method": "grpo_roc", "steps": 12, "eval.every": 3},
      "temperature 1": {"method": "grpo", "rollout.temperature": 1.0},
    },
    seeds=range(2000, 2012),
    tune=Tune({"optimizer.learning_rate": [2e-3, 4e-3, 8e-3]}),
    score="area",
    budget=("episodes", 24 * 64),
    margin=0.05,
    also=["success", "tool_calls/failed"],
    control=Higher("temperature 1", than="GRPO"),
    comparisons=[
      Higher("SimpleTIR", than="GRPO"),
      Higher("GRPO-RoC", than="GRPO"),
      Higher("GRPO", than="GRPO-RoC", metric="tool_calls/failed"),
    ],
    differences="The papers train large models with a Python tool. There SimpleTIR prevents "
    "training from collapsing, and GRPO-RoC lowers the rate of tool errors. Here a one-layer "
    "policy looks up one fact in `trivia`, and one of its two tools fails 30% of the time. "
    "Training samples at temperature 1.6, which produces void turns: turns with neither a "
    "complete call nor an answer. The control samples at temperature 1, as every evaluation does, "
    "to test that this noise holds GRPO back. GRPO-RoC samples twice as many episodes in a step, "
    "so it has half the steps. The runs are short, so they test the speed of learning and not a "
    "late collapse.",
  )
