"""This study tests whether one model gains from imitating a team's flattened episodes."""

from agentrl_jax import load_config
from agentrl_jax.ablation import Higher, Study, Tune
from agentrl_jax.analysis.roles import tokens

_TEAM = {"env.name": "search_team", "cold_start.steps": 120, "cold_start.expert_rate": 1.0}


def get_study() -> Study:
  base = load_config("chain_of_agents")
  base.steps = 30
  base.log.metrics = {"tokens": tokens}
  base.log.episodes_every = 0
  rates = {"optimizer.learning_rate": [5e-4, 1e-3, 2e-3]}
  return Study(
    paper="Chain-of-Agents (Li et al. 2025)",
    claim="After RL, a cold start on a team's flattened episodes beats one on bare actions, and "
    "the one model needs fewer tokens than the team.",
    base=base,
    arms={
      "Chain-of-Agents": {},
      "bare actions": {"env.search_chain.tags": False},
      "untrained": {"steps": 0},
      "team": _TEAM | {"steps": 0},
    },
    seeds=range(20, 32),
    tune=Tune(
      {},
      seeds=[100, 101, 102],
      by_arm={"Chain-of-Agents": rates, "bare actions": rates},
      widenings=1,
    ),
    also=["custom/tokens"],
    margin=0.02,
    control=Higher("Chain-of-Agents", than="untrained"),
    comparisons=[
      Higher("Chain-of-Agents", than="bare actions"),
      Higher("team", than="Chain-of-Agents", metric="custom/tokens"),
    ],
    differences="The paper trains models of billions of parameters on real corpora. Here a "
    "one-layer policy answers six questions about new facts. The team is a clone of a scripted "
    "one, without RL, and its tokens are counted over its three contexts. Three in ten "
    "demonstrations of the chain are of random play, where the paper keeps only successes. A first "
    "try on other seeds tuned the learning rate on one seed, which chose a rate that broke the "
    "control, so this study tunes on three. The number of seeds was set by cost, and not by a "
    "pilot.",
  )
