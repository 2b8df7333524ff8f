"""This study trains each method that needs a config of its own once, as `survey` does the others.

These are the methods with roles, those that learn in context, and those that need a warm-up or a
world of their own.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

from agentrl_jax import default_config
from agentrl_jax.ablation import Study
from agentrl_jax.ablation.config_settings import settings_of


class Trial(NamedTuple):
  """A trial is a bundled config, the held-out metric that shows learning, and further settings."""

  config: str
  metric: str = "success"
  settings: Mapping[str, Any] = {}


_JUDGE = {"prm.judge": "progress"}
_TRIVIA = {"env.trivia.failure_rate": 0.3}
_NOTES = {"memory.writer": "successes"}
_PREDICTING = {
  "cold_start.hint_rate": 0.4,
  "cold_start.hints": "predictions",
  "cold_start.steps": 80,
  "rollout.group_size": 16,
  "rollout.max_tokens": 96,
  "steps": 64,
  "rollout.max_turn_tokens": 8,
}

TRIALS = {
  "vpo": Trial("recommend", "info/coverage"),
  "rank_grpo": Trial("recommend", "info/ndcg"),
  "dw_grpo": Trial("recommend", "info/ndcg"),
  "text2grad": Trial("text2grad", "info/ndcg"),
  "promed": Trial("two_hops"),
  "agent_evolver": Trial("two_hops", settings=_JUDGE),
  "masa": Trial("lookup", settings=_PREDICTING),
  "fun_rl": Trial("two_hops"),
  "chat_r1": Trial("two_hops"),
  "reseek": Trial(
    "trivia",
    settings={**_TRIVIA, "env.verdicts": True, "rollout.max_turns": 7, "rollout.max_tokens": 96},
  ),
  "duration_aware": Trial(
    "passwords",
    settings={
      "env.passwords.base": 4,
      "env.passwords.guest_reward": 0.1,
      "env.passwords.seconds": 3.0,
      "rollout.group_size": 16,
      "rollout.max_turn_tokens": 6,
    },
  ),
  "latr": Trial("two_hops", settings={"lookahead.window": 2, "lookahead.gap": 0.3}),
  "rex_rag": Trial("trivia", settings={"probes.hints": ["<search>"]}),
  "snapshot": Trial("corridor"),
  "ppo_pp": Trial("corridor"),
  "aggrevated": Trial("corridor", settings={"env.corridor.traps": 0.5, "env.corridor.length": 3}),
  "ur2": Trial("trivia", settings={"guidance.closed_book_text": "", "curriculum.pool": 64}),
  "hard_focus": Trial("two_hops", settings={"curriculum.repeats": 2}),
  "cloze": Trial("cloze"),
  "c3po": Trial("two_hops", settings={"loss.token_budget": 512}),
  "red": Trial("two_hops"),
  "muon_clip": Trial("two_hops", settings={"optimizer.name": "muon", "optimizer.max_logit": 10.0}),
  "rank_reward": Trial("rewrite"),
  "erank": Trial("rerank"),
  "toolgen": Trial("toolgen"),
  "toolbox": Trial("many_tools"),
  "case_memory": Trial("text_memory"),
  "training_free_grpo": Trial("text_memory", settings={**_NOTES, "rollout.group_size": 5}),
  "playbook": Trial("text_memory", settings=_NOTES),
  "spiral": Trial("kuhn_poker", "exploitability"),
  "league": Trial("kuhn_poker", "pool_exploitability", {"league.every": 10}),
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
  "lhf": Trial("bandit_histories", "reward", {"histories.random_rate": 0.3}),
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
  "gui_r1": Trial("click", settings={"env.click.actions": True}),
  "gta1": Trial("click"),
  "gui_g1": Trial("boxes"),
  "dynamic_iou": Trial("boxes", settings={"reward.iou_thresholds": [0.3, 0.5, 0.7]}),
}


def get_study() -> Study:
  base = default_config()
  base.log.episodes_every = 0
  arms = {
    name: {**settings_of(trial.config), "method": name, **trial.settings}
    for name, trial in TRIALS.items()
  }
  return Study(base=base, arms=arms, seeds=[100])
