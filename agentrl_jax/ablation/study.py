"""This module defines `Study` and the other records and functions that a study file uses."""

import dataclasses
import itertools
import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Annotated, Any, Literal

import pydantic
from ml_collections import ConfigDict

from agentrl_jax.ablation.grids import Tune
from agentrl_jax.analysis.metrics import GREEDY, split_name
from agentrl_jax.config.fingerprints import describe_part
from agentrl_jax.core.errors import InputError

Settings = Mapping[str, Any]  # Values by dotted config key.
Cost = Literal["steps", "episodes", "tokens", "tool_calls"]
Margin = Annotated[pydantic.FiniteFloat, pydantic.Field(ge=0)]


@dataclasses.dataclass(frozen=True)
class Higher:
  """This states that one arm scores higher than another, on one task or by default over all."""

  arm: str
  than: str
  task: str = ""
  metric: str = ""  # By default it is the study's. Another is scored in the same way, unscaled.
  margin: Margin | None = None  # By default it is the study's.


@dataclasses.dataclass(frozen=True)
class NoHigher(Higher):
  """This states that one arm's gain on another, if it has any, is less than the margin.

  A method does no harm if the baseline is no higher than it. The margin must be above 0.
  """


@dataclasses.dataclass(frozen=True)
class Faster:
  """This states that one arm reaches a threshold more than `factor` times as cheaply as another."""

  arm: str
  than: str
  task: str = ""
  factor: Annotated[pydantic.FiniteFloat, pydantic.Field(ge=1)] = 1.0
  cost: Cost = "episodes"  # It includes the rollouts that label steps for a PRM.
  threshold: pydantic.FiniteFloat | None = None  # By default it is the study's.


Comparison = Higher | Faster


@dataclasses.dataclass(frozen=True)
class Reference:
  """A reference is a scripted policy whose held-out score is drawn as a horizontal line."""

  player: str  # "random", "oracle" or one of the environment's `baselines`.
  task: str = ""  # By default it is scored on every task.
  settings: Settings = dataclasses.field(default_factory=dict)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Study:
  """A study describes an experiment: its arms, seeds and tasks, and the claim that it tests.

  An arm is one variant to compare, and is trained once for each task and seed. A run's config is
  `base`, overridden by its task's settings, then its arm's, then the command line's.
  """

  base: ConfigDict
  arms: Mapping[str, Settings]
  seeds: Sequence[pydantic.NonNegativeInt] = range(5)
  tasks: Mapping[str, Settings] = dataclasses.field(default_factory=dict)
  metric: str = "success"  # A key of evaluations.jsonl.
  score: Literal["final", "area"] = "final"  # "area" is the mean over RL steps, and rewards speed.
  threshold: pydantic.FiniteFloat | None = None  # Reports the episodes needed to reach this score.
  search_tokens: pydantic.PositiveInt | None = None  # Scores `eval.search` at this cost, instead.
  # Cuts each run's curve at this total cost before scoring it.
  budget: tuple[Cost, pydantic.PositiveInt] | None = None
  also: Sequence[str] = ()  # Further metrics, whose final values are shown beside the score.
  claim: str = ""
  comparisons: Sequence[Comparison] = ()
  control: Comparison | Sequence[Comparison] = ()  # The study is uninformative unless these hold.
  margin: Margin = 0.0  # The least useful gain.
  references: Sequence[Reference] = ()
  scale: tuple[str, str] | None = None  # The references whose scores become 0 and 1.
  tune: Tune | None = None  # Each arm is first tuned on other seeds.
  paper: str = ""
  differences: str = ""  # How the study differs from the paper's set-up.

  def __post_init__(self) -> None:
    if problems := list(_wrong_types(self)) or list(self._conflicts()):
      raise InputError("\n".join(f"The study's {problem}" for problem in problems))

  @property
  def _controls(self) -> Sequence[Comparison]:
    return [self.control] if isinstance(self.control, Comparison) else self.control

  def _conflicts(self) -> Iterator[str]:
    if not self.arms or not self.seeds or len(set(self.seeds)) < len(self.seeds):
      yield "arms and seeds must not be empty, and no seed may come twice."
    if any("seed" in settings for settings in (*self.arms.values(), *self.tasks.values())):
      yield "arms and tasks cannot set `seed`. Give `seeds`."
    for each in (stated := [*self._controls, *self.comparisons]):
      problems = list(_wrong_types(each)) or self._conflicts_of(each)
      yield from (f"{each}: {problem}" for problem in problems)
    for task in {each.task for each in stated} | {each.task for each in self.references}:
      if task and task not in self.tasks:
        yield f"tasks have no {task!r}. They are: {', '.join(self.tasks) or 'none'}."
    yield from self.tune.conflicts(self) if self.tune else ()
    plain = (self.metric, self.score, self.threshold) == ("success", "final", None)
    if self.search_tokens and (self.budget or not plain):
      yield "search_tokens scores a search. Leave out metric, score, threshold and budget."
    if self.references and self.metric not in ("success", "reward"):
      yield f"references can be scored on success or reward, but not on {self.metric}."

  def _conflicts_of(self, each: Comparison) -> Iterator[str]:
    if each.arm == each.than or not {each.arm, each.than} <= set(self.arms):
      yield f"it must name two of its arms: {', '.join(self.arms)}."
    stored = _stored(each, self)
    if isinstance(each, NoHigher) and not stored.get("margin", self.margin):
      yield "give it or the study a margin above 0, since no test can show a gain of exactly 0."
    if isinstance(each, Faster) and self.search_tokens:
      yield "it compares costs of training, but search_tokens scores a search. Use Higher."
    elif isinstance(each, Faster) and stored["threshold"] is None:
      yield "give it or the study a threshold."


def stored_comparisons(study: Study) -> dict[str, list[dict[str, Any]]]:
  """This returns a study's comparisons, and its controls if it has any, for study.json."""
  stored = {"comparisons": [_stored(each, study) for each in study.comparisons]}
  controls = [_stored(each, study) for each in study._controls]
  return stored | ({"controls": controls} if controls else {})


def metrics_of(study: Study) -> list[str]:
  """This lists every metric that a study scores or shows."""
  own = [each.metric for each in (*study._controls, *study.comparisons) if isinstance(each, Higher)]
  own += [study.tune.metric] if study.tune else []
  return list(dict.fromkeys([study.metric, *study.also, *filter(None, own)]))


def needs_greedy_curve(study: Study) -> bool:
  """This says whether a study reads `greedy_success` between a run's first step and its last."""
  stated = *study._controls, *study.comparisons
  scored = {study.metric, *(getattr(each, "metric", "") for each in (*stated, study.tune))}
  has_threshold = study.threshold is not None or any(isinstance(x, Faster) for x in stated)
  greedy = {name for name in scored if split_name(name).metric == GREEDY}
  reads_all = bool(greedy) and (study.score == "area" or bool(study.budget))
  return reads_all or (study.metric in greedy and has_threshold)


def _stored(each: Comparison, study: Study) -> dict[str, Any]:
  fields = dataclasses.asdict(each)
  if isinstance(each, Faster):
    threshold = study.threshold if each.threshold is None else each.threshold
    return fields | {"kind": "Faster", "threshold": threshold}
  if each.metric in ("", study.metric):
    del fields["metric"]
  if each.margin is None:
    del fields["margin"]
  return fields | ({"kind": "NoHigher"} if isinstance(each, NoHigher) else {})


def _wrong_types(record: Any) -> Iterator[str]:
  rules = pydantic.ConfigDict(arbitrary_types_allowed=True, strict=True)
  for field in dataclasses.fields(record):
    kind: Any = field.type
    value = getattr(record, field.name)
    value = list(value) if isinstance(value, range) else value
    try:
      pydantic.TypeAdapter(kind, config=rules).validate_python(value)
    except pydantic.ValidationError as error:
      first = error.errors()[0]
      # Pydantic names the member of a union that it tried, which is no place in the value.
      place = "".join(f"[{part!r}]" for part in first["loc"] if part != "Higher")
      hint = ", such as range(5)" * (field.name == "seeds" and not place)
      yield f"{field.name}{place} is {first['input']!r:.60}. {first['msg']}{hint}."


def tuning(study: Study, values: Mapping[str, Sequence[Any]], seeds: Sequence[int]) -> Study:
  """This returns a study that tunes hyperparameters: every arm at every point of a grid.

  It makes no claim, and its `seeds` must differ from those that the original study reports.
  """
  if set(seeds) & set(study.seeds):
    raise InputError(f"tuning: the study reports the seeds {list(study.seeds)}. Tune on others.")
  study = dataclasses.replace(study, tune=None)
  arms = {
    f"{arm}, {point}": {**settings, **changes}
    for arm, settings in study.arms.items()
    for point, changes in grid(values).items()
  }
  return dataclasses.replace(study, arms=arms, seeds=seeds, claim="", comparisons=(), control=())


def grid(values: Mapping[str, Sequence[Any]]) -> dict[str, Settings]:
  """This returns an arm for each combination of the keys' values.

  The arms have names such as "method=ppo, lam=0.9".
  """
  for key, choices in values.items():
    if isinstance(choices, str) or not hasattr(choices, "__len__"):
      raise InputError(f"grid: give {key} a list of values, not {choices!r}.")
  names = [key.rpartition(".")[2] for key in values]
  names = names if len(set(names)) == len(names) else list(values)
  arms: dict[str, Settings] = {}
  for row in itertools.product(*values.values()):
    # Not `str`, which can hold an address that differs from process to process.
    shown = (json.dumps(x, default=describe_part, ensure_ascii=False).replace('"', "") for x in row)
    name = ", ".join(f"{key}={value}" for key, value in zip(names, shown, strict=True))
    if name in arms:
      raise InputError(f"grid: two arms would be called {name!r}. Write these arms out by name.")
    arms[name] = dict(zip(values, row, strict=True))
  return arms
