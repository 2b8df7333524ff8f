"""This module declares how many episodes a step samples, and within which limits."""

import math
from collections.abc import Iterator
from typing import Any

from agentrl_jax.core.parts import Part, nested
from agentrl_jax.core.sampling import Sampling
from agentrl_jax.core.settings import (
  FLAG,
  FRACTION,
  NON_NEGATIVE,
  POSITIVE,
  POSITIVE_FRACTION,
  TEXT,
  Scope,
  Setting,
  integer,
  setting,
)
from agentrl_jax.rollout.episode import Budgets

_RL, _METHOD = Scope.RL, Scope.METHOD

# These keys turn on parts elsewhere, and also change the number of episodes in a step.
OVERSAMPLE = Setting(
  1,
  integer(1),
  "Samples so many times the group, and keeps its failures and its tidiest successes.",
  "filter.oversample",
  _METHOD,
)
RETRIES = Setting(
  0,
  integer(0),
  "Guided episodes for a group without a success, or with `contrast` a mixed one.",
  "guidance.retries",
  _METHOD,
)
REPLAYED = Setting(
  0,
  integer(0),
  "Successes kept of each task. One of them joins a group that has none.",
  "replay.per_task",
  _METHOD,
)
REPLAYED_GROUPS = Setting(
  0,
  integer(0),
  "Groups of earlier steps that join each step's own, from a [buffer](critics.md#the-buffer).",
  "replay.groups",
  _METHOD,
)
EVERY_TURN = Setting(
  False,
  FLAG,
  "Each turn tries a group of actions in forks, and goes on from a verifier's best.",
  "branching.every_turn",
  _METHOD,
)
PROBES = Setting(
  0.0,
  FRACTION,
  "The most [probes](parts.md#sampling) that a step trains on, for each episode of its own.",
  "probes.share",
  _METHOD,
)
DEMONSTRATED = Setting(
  False, FLAG, "The oracle's episode joins each group.", "replay.demonstration", _METHOD
)
REPLAY_CAPACITY = Setting(2048, integer(1), "The most episodes in a buffer.", "replay.capacity")


class Partial(Part):
  """This keeps more groups in flight than a step takes, and carries the slowest to the next."""

  tasks: int = setting(
    0,
    integer(0),
    "Partial rollouts: further groups in flight. A step ends once `rollout.tasks` are whole.",
    "rollout.partial_tasks",
    scope=_RL,
    switch=True,
  )
  steps: int = setting(
    4,
    integer(1),
    "A group is trained on at most so many steps after it was drawn.",
    "rollout.partial_steps",
    scope=_RL,
  )

  def conflicts(self, parts: Any) -> Iterator[str]:
    rollout, labels = parts.rollout, getattr(parts.prm, "labelling", None)
    if self.tasks > self.steps * rollout.tasks:
      yield (
        f"rollout.partial_tasks={self.tasks} groups cannot all be trained on within "
        f"rollout.partial_steps={self.steps} steps of rollout.tasks={rollout.tasks}. Lower the "
        "first, or raise one of the others."
      )
    for choice, is_on, reason in (
      ("rollout.staleness", rollout.staleness, "a step would start before the last had paused"),
      ("rollout.wait_for_tools=false", not rollout.wait_for_tools, "timing would choose a batch"),
      ("branching", parts.plan.branching, "forks are not carried between steps"),
      ("prm.rollouts", labels, "forks are not carried between steps"),
      ("guidance.retries", rollout.retries, "retries wait for all of a step's groups"),
    ):
      if is_on:
        yield f"rollout.partial_tasks cannot be used with {choice}: {reason}. Choose one."


class Rollout(Part):
  """These settings fix the size of a step, the budgets of an episode, and how it is sampled."""

  section = "rollout"
  tasks: int = setting(32, integer(1), "Tasks in a step.", scope=_RL)
  group_size: int = setting(8, integer(1), "Episodes for each task.", scope=_RL)
  slots: int = setting(
    0, integer(0), "Episodes that a host decodes at once. 0 is all of a step's.", resumable=True
  )
  cache_tokens: int = setting(
    0,
    integer(0),
    "The most tokens in a host's KV cache, beyond which episodes take turns. 0 is automatic.",
    resumable=True,
  )
  workers: int = setting(
    0, integer(0), "Threads that call the environment. 0 uses the loop's own.", resumable=True
  )
  wait_for_tools: bool = setting(
    True, FLAG, "False decodes on during calls, so timing can change the result.", resumable=True
  )
  call_seconds: float = setting(
    600.0,
    NON_NEGATIVE,
    "The time limit of a call to an environment, with its tools, or to a reward. 0 is none.",
    resumable=True,
  )
  staleness: int = setting(0, integer(0), "Steps that sampling runs ahead of updates.", scope=_RL)
  partial: Partial | None = nested(Partial)
  max_turns: int = setting(8, integer(1), "The most actions in an episode.")
  max_tokens: int = setting(256, integer(2), "The most tokens in a context, observations included.")
  max_sampled_tokens: int = setting(
    0, integer(0), "The most tokens in all actions, if the context is rewritten. 0 is `max_tokens`."
  )
  max_turn_tokens: int = setting(32, integer(1), "The most tokens in one action.")
  max_thinking_tokens: int = setting(
    0, integer(0), "A thought that is still open at so many tokens of a turn is closed. 0 is off."
  )
  max_observation_tokens: int = setting(128, integer(16), "A longer observation loses its middle.")
  temperature: float = setting(
    1.0, POSITIVE, "The sampling temperature, in the learner too.", scope=_RL
  )
  top_k: int = setting(0, integer(0), "Top-k sampling, in the learner too. 0 is off.", scope=_RL)
  top_p: float = setting(
    1.0, POSITIVE_FRACTION, "Nucleus sampling, in the learner too. 1 is off.", scope=_RL
  )
  endpoint: str = setting(
    "",
    TEXT,
    "The model `http://HOST/v1#MODEL` [plays for the policy](text_memory.md#a-model-on-a-server).",
  )
  oversample: int = OVERSAMPLE.field()
  probes: float = PROBES.field()
  demonstrated: bool = DEMONSTRATED.field()
  retries: int = RETRIES.field()
  replayed: int = REPLAYED.field()
  replayed_groups: int = REPLAYED_GROUPS.field()
  every_turn: bool = EVERY_TURN.field()
  agents: int = 1  # An episode has at most so many sides. The environment decides this.

  @property
  def budgets(self) -> Budgets:
    """These are the limits on one episode."""
    limits = self.max_turn_tokens, self.max_observation_tokens, self.max_sampled_tokens
    return Budgets(
      self.max_turns, self.max_tokens, *limits, max_thinking_tokens=self.max_thinking_tokens
    )

  @property
  def sampling(self) -> Sampling:
    """This is how training episodes are sampled."""
    return Sampling(self.temperature, self.top_k, self.top_p)

  @property
  def sampled_group_size(self) -> int:
    """This is the number of episodes that are sampled for a task, before any is filtered out."""
    return self.group_size * self.oversample

  @property
  def tasks_in_flight(self) -> int:
    """This is the number of groups that a step samples from."""
    return self.tasks + (self.partial.tasks if self.partial else 0)

  @property
  def batch_size(self) -> int:
    """This is the most episodes that a step trains on, with retries and replayed ones."""
    groups = self.tasks * (self.max_turns if self.every_turn else 1) + self.replayed_groups
    added = self.retries + bool(self.replayed) + self.demonstrated
    added += math.ceil(self.probes * (self.sampled_group_size + added))
    return groups * self.agents * (self.group_size + added)

  def conflicts(self, parts: Any) -> Iterator[str]:
    if self.max_thinking_tokens >= min(self.max_turn_tokens, self.max_tokens):
      yield (
        f"rollout.max_thinking_tokens={self.max_thinking_tokens} leaves no room to act. Keep it "
        "well below rollout.max_turn_tokens and rollout.max_tokens."
      )
    if not self.wait_for_tools and not self.workers:
      yield "rollout.wait_for_tools=false needs threads to make the calls on. Set rollout.workers."
