"""These methods learn without a policy gradient, from successes or from pairs of episodes."""

import functools
from collections.abc import Iterator
from typing import Any

from agentrl_jax.core.errors import InputError
from agentrl_jax.core.parts import Needs
from agentrl_jax.core.records import Episode
from agentrl_jax.core.settings import FRACTION, NON_NEGATIVE, POSITIVE, setting
from agentrl_jax.envs.multi_agent import roles_of
from agentrl_jax.methods.recipe import Method, terms
from agentrl_jax.parts.losses import BATCH_LOSSES, OBJECTIVES, BatchLoss, LogitObjective
from agentrl_jax.parts.resources import LoopResources
from agentrl_jax.rollout.episode import as_hinted


@BATCH_LOSSES.register("dpo")
class Dpo(BatchLoss):
  """This raises a pair's better episode above its worse one, relative to the reference model."""

  beta: float = setting(0.1, POSITIVE, "The scale of DPO's log-ratios.", "loss.dpo.beta")
  function = "algos.batch_losses:Dpo"
  needs = Needs(group_size=2, models=("reference",))


@BATCH_LOSSES.register("orpo")
class Orpo(BatchLoss):
  """This imitates a pair's better episode, and raises its odds above the worse one's."""

  weight: float = setting(0.1, NON_NEGATIVE, "The weight of the odds ratio.", "loss.orpo.weight")
  function = "algos.batch_losses:Orpo"
  needs = Needs(group_size=2)


@OBJECTIVES.register("iq_learn")
class IqLearn(LogitObjective):
  """This is the likelihood loss, with a penalty on the rewards that the logits imply."""

  weight: float = setting(0.01, NON_NEGATIVE, "The weight of the squared implied rewards.")
  gamma: float = setting(1.0, FRACTION, "The discount for each token in those rewards.")
  function = "algos.logit_losses:IqLearn"


@OBJECTIVES.register("ssb")
class Ssb(LogitObjective):
  """This is the exact KL from the reference model, which also sees each episode's hint."""

  temperature: float = setting(2.0, POSITIVE, "The temperature of both sides of the KL.")
  function = "algos.logit_losses:SoftTargets"
  needs = Needs(models=("reference",))

  def conflicts(self, parts: Any) -> Iterator[str]:
    yield from super().conflicts(parts)
    if not parts.plan.gives_hints:
      yield "loss.objective=ssb distills what hints teach. Set guidance.retries, or method=ssb."

  def own_hooks(self, resources: LoopResources) -> list[Any]:
    from agentrl_jax.learner.teachers import hinted_teacher

    if roles_of(env := resources.env):
      raise InputError("loss.objective=ssb is for one agent, and this environment has roles.")

    def with_hint(episode: Episode) -> Episode:
      return as_hinted(env.context_format(episode.task, resources.chat), episode)

    return [functools.partial(hinted_teacher, with_hint)]


_IMITATION = {"advantage.name": "none", "filter.successes": True}
_IMITATION |= {"loss.objective": "likelihood", "loss.aggregation": "seq-mean-token-sum"}
_PAIRS = {"advantage.name": "none", "filter.extremes": True}

METHODS = {
  "rft": Method(
    "Scaling Relationship on Learning Mathematical Reasoning (Yuan et al. 2023)",
    {**_IMITATION, "rollout.from_reference": True},
  ),
  "expert_iteration": Method("Thinking Fast and Slow (Anthony et al. 2017)", _IMITATION),
  "dpo": Method(
    "Direct Preference Optimization (Rafailov et al. 2023)", {**_PAIRS, "loss.batch": "dpo"}
  ),
  "orpo": Method("ORPO (Hong et al. 2024)", {**_PAIRS, "loss.batch": "orpo"}),
  "hindsight": Method(
    "RLHS: Mitigating Misalignment in RLHF with Hindsight Simulation (Liang et al. 2025)",
    {
      **{**_PAIRS, "loss.batch": "dpo", **terms(spo=1.0)},
      **{"reward.preference": "rating", "reward.hindsight": "observation"},
    },
  ),
  "step_dpo": Method(
    "Iterative Tool Usage Exploration via Step-wise Preference Tuning (Li et al. 2025)",
    {"advantage.name": "none", "loss.batch": "dpo", "branching.every_turn": True},
  ),
  "iq_learn": Method(
    "Imitating Language via Scalable Inverse Reinforcement Learning (Wulfmeier et al. 2024)",
    {
      **{"advantage.name": "none", "loss.objective": "iq_learn"},
      **{"filter.successes": True, "rollout.from_reference": True},
    },
  ),
  "ssb": Method(
    "Semantic Soft Bootstrapping (Mitra and Ulukus 2025)",
    {
      **{"advantage.name": "none", "loss.objective": "ssb", "rollout.from_reference": True},
      **{"guidance.retries": 1, "guidance.teacher": "contrast", "filter.guided": True},
    },
  ),
}
