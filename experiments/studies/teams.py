"""This study tests three teams in which several models work on the same answer.

Each family of arms starts from its own bundled config, and is compared only within itself.
"""

from agentrl_jax import default_config
from agentrl_jax.ablation import Higher, NoHigher, Study, Tune
from agentrl_jax.ablation.config_settings import settings_of

_RATE = "optimizer.learning_rate"
_UNTRAINED = {"steps": 0}
_ALONE = {"phases": [{"env.team": "none"}]}  # As a phase, it keeps the team's cold start.
_SUCCESS, _ENTROPY = "set/alone/success", "set/alone/entropy"


def get_study() -> Study:
  base = default_config()
  base.log.episodes_every = 0
  base.eval.sets = alone = {"alone": {"env.team": "none"}}
  comas, cory, mars2 = map(settings_of, ("comas", "cory", "mars2"))
  cory |= {"eval.sets": alone, "eval.every": 20}
  return Study(
    paper="CoMAS (Xue et al. 2025), CORY (Ma et al. 2024) and MARS² (2026)",
    claim="True accuracy rises under CoMAS. Without its critic the scores end higher, and the "
    "accuracy does not. A copy that CORY trained reaches PPO's success alone, at a lower KL from "
    "the start. In MARS², two agents solve more formulas than one with as many nodes.",
    base=base,
    arms={
      "CoMAS": comas,
      "no critic": comas | {"env.comas.critic": False},
      "true reward": comas | _ALONE | {"method": "reinforce_pp"},
      "untrained solvers": comas | _UNTRAINED,
      "CORY": cory,
      "PPO": cory | _ALONE | {"method": "ppo", "loss.kl_coef": 0.05},
      "untrained copies": cory | _UNTRAINED,
      "MARS2": mars2,
      "one agent": mars2 | {"roles.players": {"solver_2": "policy"}},
      "untrained tree": mars2 | _UNTRAINED,
    },
    seeds=range(10, 22),
    tune=Tune(
      {},
      by_arm={x: {_RATE: [1e-3, 2e-3, 4e-3]} for x in ("CORY", "PPO", "MARS2", "one agent")},
      seeds=[100, 101, 102, 103],
      metric=_SUCCESS,
      widenings=2,
    ),
    margin=0.05,
    also=["info/score", _SUCCESS, _ENTROPY],
    control=[
      Higher("true reward", than="untrained solvers"),
      Higher("PPO", than="untrained copies", metric=_SUCCESS),
      Higher("one agent", than="untrained tree"),
    ],
    comparisons=[
      Higher("CoMAS", than="untrained solvers"),
      Higher("no critic", than="CoMAS", metric="info/score"),
      NoHigher("no critic", than="CoMAS"),
      NoHigher("PPO", than="CORY", metric=_SUCCESS),
      Higher("CORY", than="PPO", metric=_ENTROPY, margin=0.02),
      Higher("MARS2", than="one agent", margin=0.03),
    ],
    differences="The papers train pretrained models on maths, code and text. Here one-layer models "
    "learn the table of `lookup`, or in MARS² satisfy four one-literal clauses in a tree of four "
    "nodes. CoMAS has one round, and its arms share a learning rate that was chosen on another "
    "seed. Its cold start teaches the scorer the true verdict, and a critique is one word, so the "
    "scorer needs no critic to find an error. CORY's cold start guesses uniformly, so the KL from "
    "it is a constant minus the entropy, which the study compares. Each of CORY's copies trains on "
    "as many episodes as PPO does. The agents of MARS² are copies of one cold start, where the "
    "paper's are different models, and each trains on about half of the nodes. A first try on "
    "other seeds left five comparisons unresolved, since CoMAS's scorer often learned nothing and "
    "two tuning seeds chose rates that collapsed. The number of seeds was set by cost, and not by "
    "a pilot.",
  )
