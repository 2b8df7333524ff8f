"""This module declares what a run does between its steps: evaluation, checkpoints and logs."""

from collections.abc import Iterator, Mapping
from typing import Any

from agentrl_jax.analysis import metrics
from agentrl_jax.core.parts import Needs, Part, Slot, nested
from agentrl_jax.core.sampling import Sampling
from agentrl_jax.core.settings import (
  FLAG,
  FRACTION,
  NON_NEGATIVE,
  OPTIONS,
  POSITIVE_FRACTION,
  TEXT,
  VARIANTS,
  Rule,
  Scope,
  integer,
  one_of,
  setting,
)

SEARCHES = ("majority", "best_of_n", "weighted", "beam", "mcts", "a_star")
_BUDGETS = Rule(
  list,
  "a list of positive integers, such as [1, 4, 16]",
  lambda budgets: bool(budgets) and all(type(each) is int and each > 0 for each in budgets),
)
_STEPS = Rule(
  list,
  "a list of steps, counted from 1, such as [3, 10]",
  lambda steps: all(type(each) is int and each > 0 for each in steps),
)


class Search(Part):
  """A test-time search samples more for each held-out task, and chooses one of the episodes."""

  section, resumable = "eval.search", True
  method: str = setting(
    "none", one_of("none", *SEARCHES), "A [search](search.md) to end the run with.", switch=True
  )
  budgets: list[int] = setting([1, 4, 16], _BUDGETS, "Episodes for a task, or as many steps.")
  guide: str = setting("prm", one_of("prm", "value"), "The PRM guides it, or the value head.")
  width: int = setting(4, integer(1), "Steps that are tried after each one that is kept.")
  exploration: float = setting(1.0, NON_NEGATIVE, "The constant of MCTS's UCT rule.")
  guide_weight: float = setting(0.5, FRACTION, "The guide's weight in A*'s cost of a step.")

  @property
  def grows_trees(self) -> bool:
    """This says whether the search goes back to earlier steps, or only plays whole episodes."""
    return self.method in ("beam", "mcts", "a_star")

  @property
  def needs(self) -> Needs:
    """A search that goes back to earlier steps must fork the environment."""
    otherwise = "use best_of_n, weighted or majority, which play whole episodes"
    return Needs(environment=("fork",) if self.grows_trees else (), otherwise=otherwise)


class Evaluation(Part):
  """An evaluation plays the first held-out tasks, once each."""

  section, scope = "eval", Scope.RL
  tasks: int = setting(512, integer(1), "How many held-out tasks are played.")
  every: int = setting(
    0, integer(0), "Steps between evaluations. 0 is only before and after RL.", resumable=True
  )
  temperature: float = setting(1.0, NON_NEGATIVE, "The temperature of evaluation. 0 is greedy.")
  top_k: int = setting(0, integer(0), "Top-k sampling in evaluation. 0 is off.")
  top_p: float = setting(1.0, POSITIVE_FRACTION, "Nucleus sampling in evaluation. 1 is off.")
  sets: Mapping[str, Mapping[str, Any]] = setting(
    {}, VARIANTS, "More [evaluation sets](mixtures.md#evaluation-sets) by name, each with its keys."
  )
  search: Search | None = nested(Search)

  @property
  def sampling(self) -> Sampling:
    """This is how held-out episodes are sampled."""
    return Sampling(self.temperature, self.top_k, self.top_p)


class Checkpointing(Part):
  """These settings say when a run saves, and which checkpoints it keeps."""

  section, resumable = "checkpoint", True
  every: int = setting(100, integer(0), "Steps between saves. 0 saves at the start and the end.")
  keep: int = setting(2, integer(1), "The newest checkpoints to keep, besides step 0 and the best.")
  best: str = setting(
    "success", TEXT, "The held-out metric whose highest checkpoint is also kept. Empty keeps none."
  )
  ahead_seconds: float = setting(
    10.0, NON_NEGATIVE, "After a signal, the save waits this long for batches being sampled ahead."
  )
  host_copy: bool = setting(
    False, FLAG, "Each step is copied to the host's memory, so a signal can save it in any update."
  )
  allow_changes: bool = setting(
    False, FLAG, "A resumed run may change its learning rates and evaluation, and records that."
  )

  def conflicts(self, parts: Any) -> Iterator[str]:
    metric, known = metrics.split_name(self.best).metric, [*metrics.names(), "custom/NAME"]
    families = "reward/", "custom/", "info/", "role/", "player/"
    if self.best and metric not in known and not metric.startswith(families):
      yield f"checkpoint.best={self.best} is not reward/PART or among {', '.join(known)}."
    if metric == metrics.GREEDY and parts.eval.temperature:
      yield f"checkpoint.best={self.best} needs it from every evaluation. Set eval.temperature=0."


class Logging(Part):
  """These settings say what a run prints and what it logs."""

  section, resumable = "log", True
  episodes_every: int = setting(10, integer(0), "Steps between saved transcripts. 0 saves none.")
  episodes: int = setting(16, integer(1), "Transcripts that are saved each time.")
  keep: int = setting(100, integer(1), "The newest files of transcripts kept, besides the first.")
  progress: bool = setting(True, FLAG, "The run prints progress bars and its final result.")
  wandb: str = setting("", TEXT, "A Weights & Biases `PROJECT` or `ENTITY/PROJECT` to log to.")
  profile_steps: list[int] = setting([], _STEPS, "RL steps to write a JAX trace of, in `profile/`.")
  metrics: Mapping[str, Part] = Slot(
    {}, OPTIONS, "Your functions of an `Episode`, whose means are only logged.", takes=("episode",)
  ).field()

  def conflicts(self, parts: Any) -> Iterator[str]:
    for name in (name for name in self.metrics if not isinstance(name, str) or not name):
      yield f"log.metrics: name each metric with text, not {name!r}."
    if (last := max(self.profile_steps, default=0)) > parts.steps:
      yield f"log.profile_steps has step {last}, but steps={parts.steps}. Choose an earlier one."
