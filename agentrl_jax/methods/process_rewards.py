"""These methods add a process reward model (PRM), which is declared here too."""

from collections.abc import Iterator
from typing import Any

from agentrl_jax.core.parts import Needs, nested
from agentrl_jax.core.settings import NON_NEGATIVE, POSITIVE, integer, one_of, setting
from agentrl_jax.methods.recipe import GRPO, PPO, RLOO, Method
from agentrl_jax.parts.prms import PRMS, Judge, Labelling, Prm, PrmLearning


class _Learned(Prm):
  """This is a PRM with weights of its own."""

  learning: PrmLearning = nested(PrmLearning)
  gate_floor = 0.02  # A paper's method never quite becomes its baseline.


class _Implicit(_Learned):
  """An implicit PRM is a language model, whose log-ratio to another model is the reward."""

  beta: float = setting(0.05, POSITIVE, "The scale of an implicit PRM's log-ratio.")


@PRMS.register("oprl")
class Oprl(_Implicit):
  """This implicit PRM learns from pairs of a task's episodes, against the current policy."""

  function, recipe = "prm.implicit:Oprl", {"prm.credit": "normalized"}
  needs, compares_with_sampler = Needs(group_size=2), True


@PRMS.register("prime")
class Prime(_Implicit):
  """This implicit PRM learns from outcomes, against the policy before RL."""

  function, recipe = "prm.implicit:Prime", {"prm.credit": "token_returns"}
  needs = Needs(models=("reference",))


@PRMS.register("spa_rl")
class SpaRl(_Learned):
  """This PRM splits an episode's return among its turns."""

  valid_bonus: float = setting(0.5, NON_NEGATIVE, "The reward for an action that was understood.")
  function, recipe = "prm.heads:ProgressEstimator", {"prm.credit": "blend"}


@PRMS.register("math_shepherd")
class MathShepherd(_Learned):
  """This PRM predicts the chance of success at each step, from Monte Carlo labels."""

  labelling: Labelling | None = nested(Labelling)
  best_of: int = setting(1, integer(1), "Progress is that of a prover with so many tries.")
  aggregate: str = setting(
    "last", one_of("last", "min", "product"), "How an episode's score follows from its steps'."
  )
  function = "prm.heads:StepValues"
  recipe = {"prm.rollouts": 8, "prm.hard_labels": True, "prm.aggregate": "min"}


@PRMS.register("pav")
class Pav(MathShepherd):
  """This is the same PRM with soft labels, and a prover that takes the best of several tries."""

  recipe = {"prm.rollouts": 4, "prm.best_of": 4, "prm.weight": 4.0}


@PRMS.register("igpo")
class Igpo(Prm):
  """This PRM rewards a turn for raising the policy's probability of the right answer."""

  function, recipe = "prm.gold:InformationGain", {"prm.credit": "accumulated"}
  needs = Needs(environment=("gold",))


@PRMS.register("ppr")
class Ppr(Prm):
  """This PRM takes a judge's scores, and shifts them by the episode's outcome."""

  judge: Judge = nested(Judge)
  function, recipe = "prm.judges:ReNormed", {"prm.credit": "reward"}


@PRMS.register("atom_searcher")
class AtomSearcher(Ppr):
  """This PRM blends a judge's mean score into the reward, less and less as RL goes on."""

  function = "prm.judges:Judged"
  recipe = {"prm.credit": "blend", "prm.weight": 0.5, "prm.schedule": "linear"}


@PRMS.register("agent_evolver")
class AgentEvolver(Ppr):
  """This PRM marks each turn good or bad, by a judge's score."""

  function = "prm.judges:Marked"
  recipe = {"prm.credit": "accumulated_by_episode", "prm.weight": 0.1}


class _Critic(Judge):
  """This judge quotes the good and the poor spans of an episode."""

  function = "prm.critiques:model_critic"


@PRMS.register("text2grad")
class Text2Grad(Prm):
  """This PRM pays the tokens that a judge quotes as good, and charges those it quotes as poor."""

  judge: Judge = nested(_Critic)
  function, recipe = "prm.critiques:SpanRewards", {"prm.credit": "reward"}


@PRMS.register("promed")
class ProMed(Prm):
  """This PRM rewards a turn by the Shapley values of the facts that it obtains."""

  function, recipe = "prm.shapley:ShapleyGain", {"prm.credit": "normalized"}
  needs = Needs(environment=("gold", "oracle"))


@PRMS.register("cooper")
class Cooper(_Learned):
  """This PRM learns to say whether an episode agrees with the right answer."""

  function, recipe = "prm.gold:Verifier", {"prm.credit": "blend"}
  needs = Needs(environment=("gold",))

  def conflicts(self, parts: Any) -> Iterator[str]:
    yield from super().conflicts(parts)
    if parts.rollout.tasks < 2:
      yield "rollout.tasks must be 2 or more: Cooper takes its wrong answers from the other tasks."


@PRMS.register("rudder")
class Rudder(_Learned):
  """This PRM splits an episode's return among its turns, by what each turn observes."""

  function, recipe = "prm.heads:Redistribution", {"prm.credit": "normalized", "prm.weight": 4.0}
  gate_floor = 0.0


@PRMS.register("ridge")
class Ridge(Prm):
  """This PRM regresses the return on the words of each step's result."""

  penalty: float = setting(1000.0, POSITIVE, "The L2 penalty of a linear PRM's regression.")
  function, recipe = "prm.linear:WordCounts", {"prm.credit": "normalized", "prm.weight": 4.0}
  gate_floor = 0.0


@PRMS.register("linear_probe")
class LinearProbe(Ridge):
  """This PRM regresses the return on a frozen model's hidden states of each step's result."""

  function = "prm.linear:LinearProbe"
  needs = Needs(models=("reference",))


METHODS = {
  name: Method(paper, {**base, "prm.name": name})
  for name, base, paper in (
    ("oprl", GRPO, "Online Process Reward Learning (Liu et al. 2025)"),
    ("prime", RLOO, "Process Reinforcement through Implicit Rewards (Cui et al. 2025)"),
    ("spa_rl", PPO, "Stepwise Progress Attribution (Wang et al. 2025)"),
    ("math_shepherd", GRPO, "Math-Shepherd (Wang et al. 2024)"),
    ("pav", RLOO, "Rewarding Progress (Setlur et al. 2024)"),
    ("igpo", GRPO, "Information Gain-based Policy Optimization (Wang et al. 2025)"),
    ("ppr", PPO, "Principle Process Reward (Xu et al. 2025)"),
    ("atom_searcher", GRPO, "Atom-Searcher (Deng et al. 2025)"),
    ("agent_evolver", GRPO, "AgentEvolver (Zhai et al. 2025)"),
    (
      "text2grad",
      {**PPO, "advantage.lam": 0.95, "loss.kl_coef": 0.05},
      "Text2Grad (Wang et al. 2025)",
    ),
    ("promed", GRPO, "ProMed (Ding et al. 2025)"),
    ("cooper", GRPO, "Cooper (Hong et al. 2025)"),
  )
}
