"""This module declares the further models that a part can ask a run to keep."""

import collections
import dataclasses
import re
from collections.abc import Iterator, Sequence

from agentrl_jax.core.records import POLICY
from agentrl_jax.core.roles import OWN

CRITIC = "critic"  # PPO's separate critic has this name.
_TAKEN = POLICY, "reference", "prm"


@dataclasses.dataclass(frozen=True)
class ModelCopy:
  """A model copy is a further model with the policy's architecture, such as a critic.

  It starts with the policy's weights, and is sharded and checkpointed like the policy. With LoRA it
  is a further set of adapters. Parts reach it as `Step.models[name]`. It has an optimizer state of
  its own, unless it is `frozen` or `follows` another model.
  """

  name: str
  follows: str = ""  # A slow copy moves toward this model after each of that one's updates,
  rate: float = 0.0  # by this share of the way. It may follow "policy" or a trained copy.
  frozen: bool = False
  source: str = ""  # It starts from this run or RUN@STEP, in place of the policy.

  @property
  def is_trained(self) -> bool:
    """This says whether gradients update it."""
    return not self.frozen and not self.follows


def twin_names(count: int) -> list[tuple[str, str]]:
  """This names so many off-policy critics, each with its slow copy."""
  return [(f"{CRITIC}_{n}", f"slow_{CRITIC}_{n}") for n in range(1, count + 1)]


def conflicts(copies: Sequence[ModelCopy]) -> Iterator[str]:
  """This yields the reasons why a run cannot keep these distinct copies."""
  leaders = [POLICY, *(each.name for each in copies if each.is_trained)]
  for name, count in collections.Counter(each.name for each in copies).items():
    if count > 1:
      yield f"Two parts declare different models called {name!r}. Rename one."
    if not re.fullmatch("[a-z][a-z0-9_]*", name) or name in _TAKEN or name.startswith(OWN):
      yield (
        f"ModelCopy({name!r}) needs a name of small letters, digits and _. It may not be "
        f"{' or '.join(_TAKEN)}, or start with {OWN}."
      )
  for each in (each for each in copies if each.follows):
    if each.follows not in leaders:
      yield f"ModelCopy({each.name!r}) follows {each.follows!r}. Choose from {', '.join(leaders)}."
    if not 0 < each.rate <= 1 or each.frozen or each.source:
      yield f"ModelCopy({each.name!r}) needs a rate above 0 and up to 1, and no frozen or source."
