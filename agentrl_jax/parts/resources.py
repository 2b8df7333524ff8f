"""This module defines what a run offers to the parts that it builds."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

from agentrl_jax.core.deadlines import limited
from agentrl_jax.core.records import Group
from agentrl_jax.core.step import Step
from agentrl_jax.envs import Environment
from agentrl_jax.text.chat import ChatFormat


@dataclasses.dataclass(frozen=True)
class Resources:
  """A part's `build` method receives these. A run calls it for each phase, before it trains.

  `load_model` takes a run, RUN@STEP, or a Hugging Face name or folder, whose tokenizer must be the
  policy's. It returns a `prm.ModelScorer` for that model, and the weights to pass to the scorer.
  """

  env: Environment[Any]
  chat: ChatFormat  # It holds the policy's `tokenizer` and chat template.
  load_model: Callable[[str], tuple[Any, Any]]


class Starts(NamedTuple):
  """Each of these began to learn after so many steps, in this phase or an earlier one."""

  prm: int = 0
  critic: int = 0
  objective: int = 0


AT_STEP_0 = Starts()


@dataclasses.dataclass(frozen=True)
class LoopResources(Resources):
  """Built-in parts receive these as well. The last five exist once the learner has been built."""

  rollout: Any  # This is the run's `parts.rollout.Rollout`.
  scorer: Any  # This `ModelScorer` has the policy's architecture.
  # It gives a Hugging Face sequence classifier's `ModelScorer`, weights and chat format.
  load_classifier: Any = None
  starts: Starts = AT_STEP_0  # A warm-up counts from these.
  learner: Any = None
  expert: Any = None  # It gives the oracle's episode of a task, with any hint in its prompt.
  imitation: Any = None  # It returns a supervised learner and a source of demonstration batches.
  play: Any = None  # Given weights and pairs of a task and a hint, it gives their greedy episodes.
  reply: Any = None  # Given a limit on tokens, prompts and the step, it gives the policy's texts.

  def limited(self, function: Callable[..., Any]) -> Callable[..., Any]:
    """This returns the user's function under the time limit `rollout.call_seconds`."""
    return limited(self.rollout.call_seconds, function)

  def on_first_host(self, function: Callable[..., Any]) -> Callable[..., Any]:
    """This returns a function that only the first host runs, and whose result all hosts get.

    The user's code may ask a model or fail by chance, so the hosts could otherwise disagree. The
    first host's `Step.memory` is also the one that is saved.
    """
    import jax

    from agentrl_jax.distributed import hosts

    def call(*args: Any) -> Any:
      # All hosts have these tasks, so their data need not be sent.
      groups = [x for arg in args for x in (arg if isinstance(arg, list | tuple) else [arg])]
      tasks = [group.task for group in groups if isinstance(group, Group)]
      if jax.process_count() > 1:  # One host cannot run a model that is sharded over all.
        args = tuple(dataclasses.replace(x, models={}) if isinstance(x, Step) else x for x in args)
      return hosts.on_first(lambda: self.limited(function)(*args), tasks)

    return call
