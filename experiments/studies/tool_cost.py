"""Does OTC's reward save tool calls without costing accuracy?"""

from agentrl_jax import load_config
from agentrl_jax.ablation import Higher, Study


def get_study() -> Study:
  base = load_config("trivia")
  base.eval.every = 10
  return Study(
    paper="Optimal Tool Calls (Wang et al. 2025)",
    claim="GRPO ends up making more tool calls than OTC.",
    base=base,
    arms={"GRPO": {"method": "grpo"}, "OTC": {"method": "otc"}},
    metric="tool_calls",
    also=["success"],
    margin=0.05,
    comparisons=[Higher("GRPO", than="OTC")],
    differences="The paper reports up to 73% fewer calls at like accuracy, with models of billions "
    "of parameters on search and code. Here a two-layer policy from scratch answers one-hop "
    "questions. Over half of the held-out ones are about people whose facts it can learn, and each "
    "of the others needs one call. Both arms have the `trivia` config's settings, and neither was "
    "tuned. The verdict is on calls; accuracy is shown and not tested.",
  )
