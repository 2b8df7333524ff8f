"""These methods learn a reward model or a judge. The reward models are declared here too."""

from collections.abc import Iterator
from typing import Any

from agentrl_jax.core.errors import InputError, naming
from agentrl_jax.core.parts import Needs, nested
from agentrl_jax.core.settings import FLAG, TEXT, setting
from agentrl_jax.envs.multi_agent import roles_of
from agentrl_jax.methods.recipe import on_grpo
from agentrl_jax.parts.prms import PRMS, Prm, PrmLearning
from agentrl_jax.parts.resources import LoopResources

_IN_PLACE_OF_THE_REWARD = {"prm.credit": "blend"}


@PRMS.register("reward_model")
class RewardModel(Prm):
  """This reward model learns from pairs of a task's episodes, and its score replaces the reward."""

  learning: PrmLearning = nested(PrmLearning)
  function, recipe = "prm.reward_models:RewardModel", _IN_PLACE_OF_THE_REWARD
  needs, is_reward_model = Needs(group_size=2), True


class _FromTheOracle(RewardModel):
  """Such a reward model learns from the oracle's episodes of the step's own tasks."""

  needs = Needs(group_size=2, environment=("oracle",), otherwise="choose reward_model")

  def conflicts(self, parts: Any) -> Iterator[str]:
    yield from super().conflicts(parts)
    if self.learning.data:
      yield "This reward model needs the tasks' oracle, which prm.data lacks. Train it in RL."

  def build(self, resources: LoopResources) -> Any:
    if resources.expert and roles_of(resources.env):
      raise InputError("This reward model is for one agent. With roles, choose reward_model.")
    return super().build(resources)


@PRMS.register("themis")
class Themis(_FromTheOracle):
  """This reward model calls the task's tools before it scores a solution."""

  function, plays_tasks = "prm.reward_models:ToolAugmented", True


@PRMS.register("dr_irl")
class DrIrl(_FromTheOracle):
  """This reward model learns from demonstrations alone, without any outcome."""

  scaling: bool = setting(
    True,
    FLAG,
    "Each advantage is scaled by how far its sample is from the demonstration.",
    "prm.dr_irl.scaling",
  )
  function = "prm.reward_models:InverseReward"

  def own_hooks(self, resources: LoopResources) -> list[Any]:
    from agentrl_jax.prm.difficulty import DifficultyScaling

    scaling = DifficultyScaling(self.build(resources), resources.expert)
    return [*[scaling] * self.scaling, *super().own_hooks(resources)]


@PRMS.register("classifier")
class Classifier(Prm):
  """This reward model is a frozen Hugging Face sequence classifier."""

  classifier: str = setting(
    "", TEXT, "A Hugging Face sequence classifier with one label, by name or folder.", strict=True
  )
  function, recipe = "prm.reward_models:Classifier", _IN_PLACE_OF_THE_REWARD
  is_reward_model = True

  def conflicts(self, parts: Any) -> Iterator[str]:
    yield from super().conflicts(parts)
    if not self.classifier:
      yield "prm.name=classifier needs prm.classifier, a Hugging Face name or folder."

  def build(self, resources: LoopResources) -> Any:
    with naming("prm.classifier"):
      return self.load()(*resources.load_classifier(self.classifier))


METHODS = {
  "reward_model": on_grpo(
    "Learning to summarize from human feedback (Stiennon et al. 2020)", {"prm.name": "reward_model"}
  ),
  "themis": on_grpo("Tool-Augmented Reward Modeling (Li et al. 2024)", {"prm.name": "themis"}),
  "dr_irl": on_grpo(
    "Inverse Reinforcement Learning with Dynamic Reward Scaling (Cheng et al. 2025)",
    {"prm.name": "dr_irl"},
  ),
  "generative_judge": on_grpo("Think Twice (Jiao et al. 2025); CoSineVerifier (Feng et al. 2025)"),
  "urpo": on_grpo("URPO (Lu et al. 2025)", {"reward.self_ranked": ["open"]}),
}
