"""This study tests three ways to split a search among roles.

Each family of arms starts from its own bundled config, and is compared only within itself.
"""

from agentrl_jax import default_config
from agentrl_jax.ablation import Higher, Study, Tune
from agentrl_jax.ablation.config_settings import settings_of
from agentrl_jax.analysis.roles import tokens

_ROLES = "rewriter", "selector", "generator"
_UNTRAINED = {"steps": 0}
_OTHER = {"eval.players": {"generator": "last_passage"}}


def get_study() -> Study:
  base = default_config()
  base.log.metrics = {"tokens": tokens}
  base.log.episodes_every = 0
  pipeline, cosearch, planner = map(settings_of, ("mmoa_rag", "cosearch", "search_planner"))
  planner |= {"roles.players": {"generator": "majority"}, "cold_start.steps": 120}
  rates = {"optimizer.learning_rate": [1e-3, 2e-3, 4e-3]}
  return Study(
    paper="MMOA-RAG (Chen et al. 2025), CoSearch (2026) and AI-SearchPlanner (Mei et al. 2025)",
    claim="Training all three roles of a pipeline beats training any two. CoSearch beats a frozen "
    "ranker. A planner's alpha trades accuracy for calls, and the planner also helps another "
    "answerer.",
    base=base,
    arms={
      "MMOA-RAG": pipeline,
      **{f"frozen {x}": pipeline | {"roles.players": {x: "reference"}} for x in _ROLES},
      "untrained pipeline": pipeline | _UNTRAINED,
      "CoSearch": cosearch,
      "frozen ranker": cosearch | {"roles.players": {"ranker": "reference"}},
      "untrained reasoner": cosearch | _UNTRAINED,
      "planner": planner,
      "planner, alpha 0.25": planner | {"env.search_planning.alpha": 0.25},
      "untrained planner": planner | _UNTRAINED,
      "planner, other answerer": planner | _OTHER,
      "untrained, other answerer": planner | _OTHER | _UNTRAINED,
    },
    seeds=range(10, 18),
    tune=Tune({}, seeds=[100], by_arm={"CoSearch": rates, "frozen ranker": rates}, widenings=1),
    also=["tool_calls", "custom/tokens"],
    margin=0.02,
    control=[
      Higher("MMOA-RAG", than="untrained pipeline"),
      Higher("frozen ranker", than="untrained reasoner"),
      Higher("planner", than="untrained planner"),
    ],
    comparisons=[
      *(Higher("MMOA-RAG", than=f"frozen {role}") for role in _ROLES),
      Higher("CoSearch", than="frozen ranker"),
      Higher("planner", than="planner, alpha 0.25", metric="tool_calls"),
      Higher("planner", than="planner, alpha 0.25"),
      Higher("planner, other answerer", than="untrained, other answerer"),
    ],
    differences="The papers train models of billions of parameters on real corpora. Here a "
    "one-layer policy answers six questions about new facts, and must learn a keyword and a source "
    "for each. Its cold start mixes the oracle with random play, so RL mostly sharpens what it has "
    "seen. A frozen role is the policy after the cold start, and its calls are not counted. The "
    "planner's generator is a script that takes the commonest answer in the passages, and the "
    "other answerer takes the last. The pipeline's arms share a learning rate that was chosen on "
    "other seeds, and so do the planner's. The number of seeds was set by cost, and not by a "
    "pilot. The arms of `chain_of_agents` were split off after these runs, because their control "
    "had failed. That changed no outcome here.",
  )
