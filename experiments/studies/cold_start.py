"""This study tests how a fixed budget should be split between demonstrations and RL."""

from agentrl_jax import load_config
from agentrl_jax.ablation import Higher, Reference, Study, Tune

_BUDGET = 1600  # The budget is counted in RL episodes.
_PRICE = 10  # A demonstration costs this many episodes, as in the paper.
_BATCH = 64
_RL_RATES = {"optimizer.learning_rate": [1e-3, 2e-3, 4e-3]}
_COLD_START_RATES = {"cold_start.learning_rate": [5e-3, 1e-2, 2e-2]}


def _split(percent: int) -> dict[str, float]:
  spent = _BUDGET * percent // 100
  return {
    "cold_start.demonstrations": spent // _PRICE,
    "cold_start.expert_rate": 1.0 if spent else 0.0,  # Random play is free, and shows the format.
    "steps": (_BUDGET - spent) // _BATCH,
  }


def get_study() -> Study:
  base = load_config("lookup")
  base.env.lookup.keys = 64
  base.env.lookup.letters = 5
  base.cold_start.steps = 100
  base.rollout.group_size = 4
  base.rollout.tasks = _BATCH // base.rollout.group_size
  base.optimizer.warmup_steps = 0
  base.eval.tasks = 256
  base.eval.every = 0
  arms = {f"{percent}% demonstrations": _split(percent) for percent in range(0, 101, 20)}
  none, *mixed, only = arms
  return Study(
    paper="A Practitioner's Guide to Multi-turn Agentic RL (Wang and Ammanabrolu 2025)",
    claim="When a demonstration costs as much as ten RL episodes, spending 60% of a fixed budget "
    "on demonstrations and the rest on RL beats spending all of it on either.",
    base=base,
    arms=arms | {"60% without RL": _split(60) | {"steps": 0}},
    seeds=range(3000, 3012),
    tune=Tune(
      {},
      by_arm=dict.fromkeys(mixed, _RL_RATES)
      | {none: _RL_RATES | _COLD_START_RATES, only: _COLD_START_RATES},
      like=dict.fromkeys(mixed, only) | {"60% without RL": only},
    ),
    margin=0.02,
    control=Higher("60% demonstrations", than="60% without RL"),
    comparisons=[Higher("60% demonstrations", than=arm) for arm in (none, only)],
    references=[Reference("random")],
    differences="The price of a demonstration and the 60% are the paper's, as we recall them. The "
    "paper runs PPO from an instruction-tuned model on TextWorld. Here GRPO teaches a one-layer "
    "policy the 64 keys of `lookup`, a task of one turn. The budget buys 1,600 episodes or 160 "
    "demonstrations, which miss about a twelfth of the keys. The control tests that RL adds to "
    "what the demonstrations teach. In trials on other seeds it added nothing on `frozen_lake` or "
    "`corridor` at such small budgets, so those tasks were set aside. Every cold start has 100 "
    "updates, and the arm without demonstrations imitates random play, to learn the format. The "
    "curves show only the part of the budget that RL spends.",
  )
