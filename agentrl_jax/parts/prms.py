"""This module declares what all process reward models (PRMs) share, and wraps a user's own.

Each built-in PRM is declared beside its paper's recipe, in `methods/process_rewards.py`.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, ClassVar

from agentrl_jax.core.errors import InputError
from agentrl_jax.core.parts import Chooser, Needs, Part, Slot, nested
from agentrl_jax.core.records import Episode
from agentrl_jax.core.settings import (
  FLAG,
  NON_NEGATIVE,
  PART,
  POSITIVE,
  TEXT,
  integer,
  one_of,
  setting,
)
from agentrl_jax.parts.filters import Successes
from agentrl_jax.parts.resources import LoopResources
from agentrl_jax.rollout import threads
from agentrl_jax.tools.http import JUDGE_KEY, TEMPERATURE, ChatEndpoint

CREDITS = Slot(
  "direct",
  PART,
  "How the PRM's step rewards [join the outcome's](prms.md#credit).",
  "prm.credit",
  takes=("estimator", "weight", "experience"),
).with_functions(
  "algos.step_credit",
  *("direct", "normalized", "accumulated", "accumulated_by_episode", "token_returns"),
  *("reward", "blend"),
)


class PrmLearning(Part):
  """These settings say how a PRM with weights of its own is trained, and what it starts from."""

  section = "prm"
  learning_rate: float = setting(
    None,
    NON_NEGATIVE,
    "The PRM's constant rate. 0 freezes it. Unset, it is `optimizer.learning_rate`.",
    derive=lambda values: (
      values["optimizer.learning_rate"] if values["prm.name"] != "none" else None
    ),
  )
  updates: int = setting(1, integer(1), "The PRM's updates on each step's episodes.")
  warmup: int = setting(0, integer(0), "Only the PRM learns in so many first steps.", strict=True)
  freeze: bool = setting(
    False, FLAG, "The PRM learns only from `prm.data` and in that warm-up.", strict=True
  )
  source: str = setting(
    "", TEXT, "A run or an exported PRM to start from, in place of the policy.", strict=True
  )
  data: str = setting(
    "", TEXT, "A run, or a file of episodes, pairs or labelled steps, to learn from.", strict=True
  )
  offline_steps: int = setting(0, integer(0), "Updates on that data, before RL.", strict=True)

  @property
  def learns_in_rl(self) -> bool:
    """This says whether RL steps update the PRM."""
    return bool(self.learning_rate and (self.warmup or not self.freeze))

  def conflicts(self, parts: Any) -> Iterator[str]:
    if bool(self.data) != bool(self.offline_steps):
      yield "prm.data and prm.offline_steps go together. Set both, or neither."
    if self.offline_steps and not self.learning_rate:
      yield "prm.learning_rate=0 learns nothing from prm.data. Set prm.freeze=true in its place."
    if self.freeze and not (self.data or self.source or self.warmup):
      yield "prm.freeze would keep an untrained PRM. Set prm.warmup, prm.data or prm.source."
    if self.data and parts.prm.reads_gold:
      yield "This PRM needs the tasks' answers, which prm.data lacks. Train it in RL."


class Labelling(Part):
  """This labels each step with the success of rollouts that are forked from it."""

  section = "prm"
  rollouts: int = setting(
    0,
    integer(0),
    "Forks that label a step. With 0, the episode's own outcome labels all its steps.",
    switch=True,
    strict=True,
  )
  forked_episodes: int = setting(0, integer(0), "Episodes of a group that are forked. 0 is all.")
  hard_labels: bool = setting(False, FLAG, "A label is the best fork's outcome, not their mean.")
  prover: str = setting(
    "current", one_of("current", "start"), "The policy plays the forks as it is now, or before RL."
  )

  @property
  def needs(self) -> Needs:
    """Labelling forks the environment, and may play with the reference policy."""
    models, otherwise = ("reference",) * (self.prover == "start"), "set prm.rollouts=0"
    return Needs(environment=("fork",), models=models, otherwise=otherwise)

  def conflicts(self, parts: Any) -> Iterator[str]:
    if self.forked_episodes > parts.rollout.group_size:
      yield "prm.forked_episodes is more than rollout.group_size. Lower it; 0 forks them all."


class TrueProgress(Part):
  """This judge scores a turn 1 if it raised the environment's `progress`, and otherwise 0."""

  needs = Needs(environment=("progress",), otherwise="give your own prm.judge")

  def build(self, resources: Any) -> Any:
    return lambda episode: [float(bool(turn.progressed)) for turn in episode.turns]


class Judge(Part):
  """A judge scores each turn of an episode. It is a function, or a model behind an endpoint."""

  section, function = "prm", "prm.judges:model_judge"
  judge: Part | None = Slot(
    "",
    PART,
    "Your [function](prms.md#judges) of an `Episode`, or the environment's `progress`.",
    strict=True,
    takes=("episode",),
    parts={"": None, "progress": TrueProgress},
  ).field()
  judge_url: str = setting(
    "", TEXT, "A judge's OpenAI-compatible endpoint, up to `/v1`.", resumable=True, strict=True
  )
  judge_model: str = setting("", TEXT, "The judge's model at that endpoint.")
  judge_temperature: float = TEMPERATURE.field()
  judge_seconds: float = setting(
    60.0, POSITIVE, "The time limit of a request to a judge.", resumable=True
  )

  def conflicts(self, parts: Any) -> Iterator[str]:
    if bool(self.judge) == bool(self.judge_url) and not isinstance(parts.prm, OwnPrm):
      yield "This PRM needs one judge: a function in prm.judge, or an endpoint in prm.judge_url."
    if self.judge_url and not self.judge_model:
      yield "prm.judge_url needs prm.judge_model, the name of the model to ask there."

  def build(self, resources: LoopResources) -> Any:
    if self.judge_url:
      place = self.judge_url, self.judge_model, self.judge_seconds, JUDGE_KEY
      return self.load()(ChatEndpoint("prm.judge_url", *place, self.judge_temperature))
    return self.judge and resources.limited(self.judge.build(resources))


class Prm(Part):
  """A PRM's `function` is a subclass of `prm.ProcessReward`, whose fields are filled by name.

  A subclass of this part nests `learning`, `labelling` or a `judge` if its PRM has them.
  """

  section = "prm"
  recipe: ClassVar[Mapping[str, Any]] = {}  # It fills these keys if the user and method do not.
  credit: Part = CREDITS.field()
  weight: float = setting(1.0, NON_NEGATIVE, "The weight of that credit. At 0 the PRM only learns.")
  schedule: str = setting(
    "constant", one_of("constant", "linear"), "`linear` takes the weight to 0 as RL goes on."
  )
  gate: str = setting(
    "auto",
    one_of("auto", "on", "off"),
    "The weight [follows the PRM's held-out accuracy](prms.md#the-gate). `auto` is by the PRM.",
  )
  eval: str = setting(
    "", TEXT, "Held-out preference pairs, which each evaluation has it rank.", strict=True
  )
  gate_floor: ClassVar[float] = 1.0  # Under `auto`, the gate's factor is at least this.
  is_reward_model: ClassVar[bool] = False  # It gives a whole episode one score.
  plays_tasks: ClassVar[bool] = False  # It runs the environment, and so works only in training.
  learning: PrmLearning | None = None
  labelling: Labelling | None = None
  judge: Judge | None = None

  @property
  def reads_gold(self) -> bool:
    """This says whether the PRM reads a task's right answer, and so may not guide a search."""
    return "gold" in self.needs.environment

  @property
  def adds_advantages(self) -> bool:
    """This says whether the PRM adds to the advantages, or only to the rewards behind them."""
    return self.credit not in (CREDITS.parts["reward"](), CREDITS.parts["blend"]())

  @property
  def pays_first(self) -> bool:
    """This says whether its score joins an episode's reward before the filters read that."""
    return self.is_reward_model and not self.adds_advantages

  def conflicts(self, parts: Any) -> Iterator[str]:
    if self.eval and (self.reads_gold or self.plays_tasks):
      yield "This PRM needs each episode's task, which prm.eval lacks. Unset it."
    if self.eval and self.learning and self.eval == self.learning.data:
      yield "prm.eval must hold other pairs than prm.data. Split the file, or unset it."
    by_success = parts.plan.rounds or any(isinstance(x, Successes) for x in parts.filters)
    if self.pays_first and (by_success or parts.rollout.oversample > 1):
      yield (
        "filter.successes, filter.rounds and filter.oversample select by true success, and not by "
        "a reward model. Use a method without them, such as grpo or dpo."
      )
    if self.pays_first and (
      parts.reward.self_ranking or any(term.replaces_reward for term in parts.reward.built_in)
    ):
      yield "The reward model and a term of `reward` each replace the reward. Choose one."
    if self.credit == CREDITS.parts["blend"]() and self.weight > 1:
      yield "prm.weight must be 1 or less with prm.credit=blend, where it is the PRM's share."

  def own_hooks(self, resources: LoopResources) -> list[Any]:
    from agentrl_jax.learner.hooks import wait

    steps = self.learning.warmup if self.learning else 0
    return [functools.partial(wait, resources.starts.prm + steps)] if steps else []

  def labeller(self, group_size: int) -> Any:
    """This returns the `Labeller` for groups of this size, unless no labels would be read."""
    from agentrl_jax.prm.labelling import Labeller

    if not (own := self.labelling) or (self.learning and not self.learning.learns_in_rl):
      return None
    episodes = own.forked_episodes or group_size
    return Labeller(own.rollouts, episodes, own.hard_labels, own.prover == "start")

  def trainer(self, resources: LoopResources, last_step: int) -> Any:
    """This returns the `PrmTrainer`, for a run whose schedules end at `last_step`."""
    from agentrl_jax.prm import gate, trainer

    floor = {"auto": self.gate_floor, "on": 0.0, "off": 1.0}[self.gate]
    opening = functools.partial(gate.opening, floor=floor, is_reward=not self.adds_advantages)
    fades, learning = self.schedule == "linear", self.learning or PrmLearning(0.0)
    return trainer.PrmTrainer(
      self.build(resources),
      resources.learner,
      self.credit.build(resources),
      lambda step: self.weight * max(1 - fades * step / last_step, 0),
      learning.learning_rate,
      learning.updates,
      opening if floor < 1 else None,
      resources.starts.prm + learning.warmup if learning.freeze else None,
      float(self.credit == CREDITS.parts["blend"]()) if self.pays_first else None,
    )

  def build(self, resources: LoopResources) -> Any:
    """This returns the `ProcessReward`."""
    return self._create(self.load(), vars(self), resources)

  def _create(self, kind: Any, values: Any, resources: LoopResources, **options: Any) -> Any:
    from agentrl_jax.distributed import hosts

    def spread(work: Callable[[Episode], Any], episodes: Sequence[Episode]) -> list[Any]:
      own = [episodes[index] for index in hosts.own(len(episodes))]
      with threads.executor(resources.rollout.workers, "judge") as pool:
        return hosts.joined(lambda: list(pool.map(work, own)))

    known = {"reader": resources.scorer, "chat": resources.chat, "gold": resources.env.gold}
    known |= {"judge": self.judge and self.judge.build(resources), "spread": spread}
    known |= {"expert": resources.expert, "play": resources.play}
    known = {**values, **known, **options}
    if unknown := [name for name in _required(kind) if name not in known]:
      raise InputError(
        f"{kind.__name__}.{unknown[0]} is not a `prm` key. Give it a default, or set "
        f"prm.options.{unknown[0]}."
      )
    return kind(**{name: known[name] for name in _required(kind)} | options)


class OwnPrm(Prm):
  """This wraps a user's subclass of `ProcessReward`."""

  learning: PrmLearning | None = nested(PrmLearning)
  labelling: Labelling | None = nested(Labelling)
  judge: Judge | None = nested(Judge)
  kind: Any = None
  reads: tuple[str, ...] = ()
  values: Any = None  # The `prm` keys that the class's fields without a default are named after.
  options: Any = None

  @property
  def needs(self) -> Needs:
    """These follow from the class's fields and its `reads`, and from any `needs` that it has."""
    own = self.kind.needs if isinstance(getattr(self.kind, "needs", 0), Needs) else Needs()
    methods = own.environment + ("gold",) * self.kind.reads_gold()
    return dataclasses.replace(own, environment=methods, models=(*own.models, *self.reads))

  def build(self, resources: LoopResources) -> Any:
    return self._create(self.kind, self.values, resources, **self.options)


def _required(kind: Any) -> list[str]:
  missing = dataclasses.MISSING
  return [f.name for f in dataclasses.fields(kind) if f.default is f.default_factory is missing]


def _own_prm(chooser: Chooser, slot: Slot, key: str, kind: Any) -> Part:
  from agentrl_jax.prm.protocol import Learned, ProcessReward, models_read

  if not (isinstance(kind, type) and issubclass(kind, ProcessReward)):
    raise InputError(f"prm.name: {kind!r} is not a subclass of agentrl_jax.prm.ProcessReward.")
  names = _required(kind)
  values = {name: chooser.values[key] for name in names if (key := f"prm.{name}") in chooser.values}
  absent = ["learning"] * (not issubclass(kind, Learned)) + ["judge"] * ("judge" not in names)
  fields = chooser.fields(OwnPrm, without=absent)
  options = chooser.options_for("prm", kind)
  return OwnPrm(**fields, kind=kind, reads=tuple(models_read(kind)), values=values, options=options)


PRMS = Slot(
  "none",
  PART,
  "A [process reward model](prms.md). It fills unset keys.",
  "prm.name",
  parts={"none": None},
  own=_own_prm,
)
