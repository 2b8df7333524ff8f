"""This study tests three teams in which each role has a different job.

Each family of arms starts from its own bundled config, and is compared only within itself.
"""

from agentrl_jax import default_config
from agentrl_jax.ablation import Higher, Study, Tune
from agentrl_jax.ablation.config_settings import settings_of

_UNTRAINED = {"steps": 0}
_STEPS = "info/environment_steps"


def get_study() -> Study:
  base = default_config()
  base.log.episodes_every = 0
  coda, sql, read = map(settings_of, ("coda", "mars_sql", "read"))
  sql |= {"eval.tasks": 128, "eval.every": 40}
  vote, alone = sql | {"env.mars_sql.choice": "vote"}, read | _UNTRAINED | {"env.read.retries": 0}
  return Study(
    paper="CODA (Sun et al. 2025), MARS-SQL (Yang et al. 2025) and ReAd (Zhang et al. 2024)",
    claim="For the same episodes, a planner that three specialists taught beats one that RL "
    "trained on all three games. A validator picks the right query more often than a vote. A "
    "planner needs more environment steps if it tries each action and sees, or has an untrained "
    "critic, than with ReAd's critic.",
    base=base,
    arms={
      "CODA": coda,
      "one run": coda | {"phases": [{"env.coda.stage": "plan"}]},
      "untrained planner": coda | _UNTRAINED,
      "validator": sql,
      "vote": vote,
      "untrained vote": vote | _UNTRAINED,
      "ReAd": read,
      "try and see": alone,
      "untrained critic": read | _UNTRAINED,
      "expert planner": alone | {"cold_start.expert_rate": 1.0},
    },
    seeds=range(8),
    tune=Tune(
      {},
      seeds=[100],
      by_arm={x: {"optimizer.learning_rate": [1e-3, 2e-3, 4e-3]} for x in ("CODA", "one run")},
      widenings=1,
    ),
    margin=0.05,
    also=[_STEPS, "info/generator_success"],
    control=[
      Higher("one run", than="untrained planner"),
      Higher("vote", than="untrained vote"),
      Higher("try and see", than="expert planner", metric=_STEPS),
    ],
    comparisons=[
      Higher("CODA", than="one run"),
      Higher("validator", than="vote", margin=0.03),
      Higher("try and see", than="ReAd", metric=_STEPS, margin=0.3),
      Higher("untrained critic", than="ReAd", metric=_STEPS, margin=0.3),
    ],
    differences="The papers use pretrained models on desktop applications, BIRD and robot arms. "
    "Here the models have one or two layers. CODA's planner plays three small grid games, the "
    "oracle supplies the episodes, and a plan is one word, which the executor repeats. Each step "
    "has 96 matches in both of its arms. MARS-SQL chooses among four one-turn queries, and its two "
    "arms train alike and differ only in that choice. ReAd's planner mostly moves at random in "
    "`door`. It does not understand a score, and only tries another action. A failure counts as "
    "the limit of six steps, and the steps that train the critic are not counted. The number of "
    "seeds was set by cost, and not by a pilot.",
  )
