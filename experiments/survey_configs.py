"""This study trains each method that needs a config of its own once, as `survey` does the others.

These are the methods with roles, those that learn in context, and those that need a warm-up or a
world of their own.
"""

from typing import Any, NamedTuple

from agentrl_jax import default_config
from agentrl_jax.ablation import Study
from experiments.config_settings import settings_of


class Trial(NamedTuple):
  """A trial is a bundled config, the held-out metric that shows learning, and further settings."""

  config: str
  metric: str = "success"
  settings: tuple[tuple[str, Any], ...] = ()


TRIALS = {
  "spiral": Trial("kuhn_poker", "exploitability"),
  "league": Trial("kuhn_poker", "pool_exploitability", (("league.every", 10),)),
  "ssp": Trial("ssp"),
  "comas": Trial("comas"),
  "cory": Trial("cory"),
  "coda": Trial("coda"),
  "mars2": Trial("mars2"),
  "mars_sql": Trial("mars_sql"),
  "read": Trial("read"),
  "mmoa_rag": Trial("mmoa_rag"),
  "cosearch": Trial("cosearch"),
  "search_planner": Trial("search_planner"),
  "chain_of_agents": Trial("chain_of_agents"),
  "relic": Trial("relic", "block/last"),
  "algorithm_distillation": Trial("bandit_histories", "reward"),
  "lhf": Trial("bandit_histories", "reward", (("histories.random_rate", 0.3),)),
  "t2mir": Trial("dark_histories", "reward"),
  "hindsight": Trial("advice"),
  "ssb": Trial("ssb"),
  "archer": Trial("archer"),
  "digi_q": Trial("digi_q"),
  "reward_model": Trial("reward_model"),
  "themis": Trial("themis"),
  "dr_irl": Trial("dr_irl"),
  "generative_judge": Trial("judging"),
  "urpo": Trial("urpo", "member/open/success"),
  "pixels": Trial("pixel_gridworld"),
  "visual_tools": Trial("visual_tools"),
  "deepeyes": Trial("zoom"),
  "vrag": Trial("pages"),
  "grpo_csv": Trial("frames"),
  "agile": Trial("jigsaw"),
  "caprl": Trial("captions"),
  "gui_r1": Trial("click", settings=(("env.click.actions", True),)),
  "gta1": Trial("click"),
  "gui_g1": Trial("boxes"),
  "dynamic_iou": Trial("boxes", settings=(("reward.iou_thresholds", [0.3, 0.5, 0.7]),)),
}


def get_study() -> Study:
  base = default_config()
  base.log.episodes_every = 0
  arms = {
    name: {**settings_of(trial.config), "method": name, **dict(trial.settings)}
    for name, trial in TRIALS.items()
  }
  return Study(base=base, arms=arms, seeds=[100])
