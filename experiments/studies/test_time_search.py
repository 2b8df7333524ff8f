"""This study compares searches that a process reward model (PRM) guides with a majority vote."""

from agentrl_jax import load_config
from agentrl_jax.ablation import Higher, Study, Tune
from agentrl_jax.core.records import Episode
from agentrl_jax.envs.diagnostics.witnesses import RIGHT_APPROACH


def right_approaches(episode: Episode) -> list[float]:
  """This judge knows each witness's right approach. It sees only what any guide sees."""
  shown = [episode.prompt[-1].content, *(turn.feedback.observation for turn in episode.turns[:-1])]
  rights = (RIGHT_APPROACH.get(text.split()[-1]) for text in shown)
  return [float(t.text.strip() == right) for t, right in zip(episode.turns, rights, strict=True)]


_PRIME = {"prm.name": "prime", "prm.weight": 0.0, "prm.beta": 0.3}
_PRIME |= {"prm.updates": 2, "prm.learning_rate": 3e-3}
_TRUTH = {"prm.name": "atom_searcher", "prm.judge": right_approaches, "steps": 0}
_GUIDED = {"best-of-N": "best_of_n", "weighted vote": "weighted", "beam": "beam", "MCTS": "mcts"}


def get_study() -> Study:
  base = load_config("witnesses")
  base.cold_start.expert_rate = 0.04  # The policy's likeliest action is then often wrong.
  base.rollout.update(tasks=16, group_size=2, call_seconds=0.0)
  base.optimizer.learning_rate = 0.0  # The policy stays weak, and only the PRM learns.
  base.eval.every = 0
  base.eval.search.budgets = [4, 8, 12]
  return Study(
    paper="Math-Shepherd (Wang et al. 2024) and Rewarding Progress (Setlur et al. 2024)",
    claim="At equal sampled tokens, best-of-N, a weighted vote, beam search and MCTS each beat a "
    "majority vote when a PRM guides them.",
    base=base,
    arms={
      "majority vote": {"eval.search.method": "majority", "steps": 0},
      **{arm: {**_PRIME, "eval.search.method": method} for arm, method in _GUIDED.items()},
      "true best-of-N": {**_TRUTH, "eval.search.method": "best_of_n"},
    },
    seeds=range(3000, 3014),
    search_tokens=64,
    margin=0.05,
    tune=Tune(
      {"eval.temperature": [0.25, 0.5, 1.0]},
      like=dict.fromkeys(["weighted vote", "beam", "MCTS", "true best-of-N"], "best-of-N"),
      widenings=2,
    ),
    control=Higher("true best-of-N", than="majority vote"),
    comparisons=[Higher(arm, than="majority vote") for arm in _GUIDED],
    differences="As we recall them, the papers search for solutions to mathematics problems with "
    "pretrained models. Here a one-layer policy plays `witnesses` after its cold start, with no "
    "RL, and 64 tokens are eight episodes. PRIME's implicit PRM guides the search, after training "
    "on 768 episodes of that policy. The cost counts neither that training nor the PRM's forward "
    "passes, and the same episodes would improve the policy itself if they were spent on RL. The "
    "control's guide knows each witness's right approach. The task and the PRM's settings were "
    "chosen in trials on the seeds 100 to 102. So was the weak cold start, since after the "
    "config's own a majority vote at a low temperature was nearly always right on the one seed "
    "tried.",
  )
