"""This study tests whether looking again helps, and what DeepEyes' bonus for looking changes."""

from agentrl_jax import load_config
from agentrl_jax.ablation import Higher, Study, Tune

_NEEDLESS = "info/needless_zoom"


def get_study() -> Study:
  base = load_config("zoom")
  base.steps = 30
  base.env.zoom.legible = 0.5
  base.eval.update(tasks=256, every=0)
  base.log.episodes_every = 0
  plain = {"method": "visual_tools"}
  return Study(
    paper="DeepEyes (Zheng et al. 2025)",
    claim="A policy that may zoom in ends higher than one that must answer at once. DeepEyes' "
    "bonus for a right answer after a look ends higher than no bonus, and than a bonus for any "
    "look. It also leads to more looks that were not needed.",
    base=base,
    arms={
      "no bonus": plain,
      "DeepEyes": {"method": "deepeyes"},
      "unconditional": {"method": "deepeyes", "reward.conditional_bonus": False},
      # A phase changes only RL and its evaluation, and not the demonstrations.
      "one turn": plain | {"phases": [{"rollout.max_turns": 1}]},
      "untrained": plain | {"steps": 0},
    },
    seeds=range(8),
    tune=Tune(
      {"optimizer.learning_rate": [2.5e-4, 5e-4, 1e-3]},
      by_arm={"untrained": {"optimizer.learning_rate": []}},
      widenings=1,
    ),
    margin=0.05,
    also=["info/zoomed", _NEEDLESS, "set/shuffled/success"],
    control=Higher("no bonus", than="untrained"),
    comparisons=[
      Higher("no bonus", than="one turn"),
      Higher("DeepEyes", than="no bonus"),
      Higher("DeepEyes", than="unconditional"),
      Higher("DeepEyes", than="no bonus", metric=_NEEDLESS),
    ],
    differences="The paper trains Qwen2.5-VL without a cold start, and that model seldom crops at "
    "first. Here a two-layer policy from scratch has a cold start in which 70% of the "
    "demonstrations zoom just when they need to, so it needs no bonus to find the tool. In half of "
    "the tasks the overview already shows the answer, and in the others it cannot, so that "
    "answering at once is limited to 62.5% by design. "
    "Every arm is also evaluated with shuffled images, where chance is 25%.",
  )
