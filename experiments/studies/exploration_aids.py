"""This study tests guides, lookahead trees and probes, where early successes are rare."""

from agentrl_jax import default_config
from agentrl_jax.ablation import Higher, Study, Tune
from agentrl_jax.ablation.config_settings import settings_of

_RATE = "optimizer.learning_rate"


def get_study() -> Study:
  base = default_config()
  base.log.episodes_every = 0
  corridor = {key: value for key, value in settings_of("corridor").items() if key != _RATE}
  corridor |= {"env.corridor.length": 7, "env.corridor.traps": 0.8, "rollout.max_turns": 10}
  corridor |= {"cold_start.steps": 160, "cold_start.batch_size": 32, "cold_start.expert_rate": 0.03}
  methods = {"PPO": "ppo", "PPO++": "ppo_pp", "snapshots": "snapshot", "AggreVaTeD": "aggrevated"}
  methods |= {"GRPO": "grpo", "LATR": "latr", "RED": "red"}
  search = settings_of("trivia") | {"env.trivia.answers": 2, "env.trivia.famous": 0, "steps": 30}
  search |= {"eval.every": 10, "eval.tasks": 128}
  probes = search | {"method": "rex_rag", "probes.hints": ["<search>"], "loss.kl_coef": 0.0}
  return Study(
    paper="Learning to Generate Better Than Your LLM (Chang et al. 2023), Snapshot Reinforcement "
    "Learning (Zhao et al. 2024), LATR (Xing et al. 2025) and REX-RAG (Jiang et al. 2025)",
    claim="PPO learns faster if a guide starts its episodes, throughout or only early in the run, "
    "or finishes them. GRPO learns faster with groups that are lookahead trees, and with probes "
    "that go on after a wrong answer. Probes need their corrected ratios.",
    base=base,
    arms={
      **{name: corridor | {"method": method} for name, method in methods.items()},
      "GRPO, search": search,
      "REX-RAG": probes,
      "uncorrected": probes | {"probes.corrected": False},
    },
    seeds=range(1000, 1032),
    tune=Tune(
      {_RATE: [1.5e-3, 3e-3, 6e-3]},
      by_arm={name: {_RATE: [5e-4, 1e-3, 2e-3]} for name in ("GRPO, search", "REX-RAG")},
      like={"uncorrected": "REX-RAG"},
    ),
    score="area",
    margin=0.05,
    also=["success"],
    control=Higher("RED", than="GRPO"),
    comparisons=[
      Higher("PPO++", than="PPO"),
      Higher("snapshots", than="PPO"),
      Higher("AggreVaTeD", than="PPO"),
      Higher("LATR", than="GRPO"),
      Higher("REX-RAG", than="GRPO, search"),
      Higher("REX-RAG", than="uncorrected"),
    ],
    differences="The papers train pretrained models, or agents in MuJoCo. Here a one-layer policy "
    "crosses a `corridor` with traps, and the oracle is the guide. The control adds the oracle's "
    "episode to each group, which shows that rare successes hold GRPO back. An action there is one "
    "token, so LATR never prunes a branch. Probes need an answer to replace, so their three arms "
    "answer `trivia` questions that take two searches, and the only hint is `<search>`. Arms have "
    "equal steps, so probes and the guide's turns come on top of the baseline's episodes. A "
    "first run had a shorter corridor, where GRPO soon succeeded, and by mistake did not tune the "
    "corridor's arms. It left three comparisons unresolved, so this one has new seeds.",
  )
