"""This module defines what every stage of a run is told about the run as a whole."""

import dataclasses
from collections.abc import Callable

from agentrl_jax.config.identity import Identity
from agentrl_jax.core.store import RunStore
from agentrl_jax.parts.monitoring import Checkpointing, Logging


@dataclasses.dataclass(frozen=True)
class RunContext:
  """A run context says where a run writes, how often it saves, and when it must stop."""

  store: RunStore
  identity: Identity
  checkpoint: Checkpointing
  log: Logging
  check_signals: Callable[[], None]  # It raises `Interrupted` after Ctrl-C or SIGTERM.
  scores_only: bool = False  # The run writes no report, and saves only so that it can resume.
