"""This update hook trains a role by cross-entropy on the replies that its environment labels."""

import collections
import dataclasses
from collections.abc import Hashable, Iterator, Mapping, Sequence

import numpy as np

from agentrl_jax.algos.aggregation import seq_mean_token_sum
from agentrl_jax.algos.losses import Surrogate
from agentrl_jax.core.records import Episode, Feedback, Origin, Segment, StopReason, Task, Turn
from agentrl_jax.core.sampling import Sampling
from agentrl_jax.core.step import Step
from agentrl_jax.envs.teams.team import LABELS
from agentrl_jax.learner.gradients import Loss, LossInputs
from agentrl_jax.learner.hooks import UpdatePlan
from agentrl_jax.learner.update import Batch
from agentrl_jax.models.decoder import Params
from agentrl_jax.text.chat import ChatFormat

_FEWEST_ROWS = 64  # The batch's shape is a power of two from here up, so that few are compiled.


@dataclasses.dataclass(frozen=True)
class Labels:
  """This hook adds the loss -sum(w log p(reply | context)) / sum(w), over all labelled replies.

  The last `Feedback.info` of a match has, under "labels", a list for each labelled agent. That has
  a dict for each of the agent's turns, from replies to their weights w.
  """

  chat: ChatFormat
  stop_strings: tuple[str, ...]

  def __call__(self, plan: UpdatePlan, params: Params, step: Step) -> UpdatePlan:
    examples, weights = self.examples(plan.batch.episodes)
    if not examples:
      return plan
    step.metrics["imitation/labels"] = float(weights.sum())
    lengths = np.array([example.policy_tokens for example in examples])
    mask = np.arange(_power_of_two(lengths.max())) < lengths[:, None]
    # Without old log-probabilities the ratio is 1, so the advantages weight the cross-entropy.
    targets = LossInputs((mask * weights[:, None] / weights.mean()).astype(np.float32))
    learner = dataclasses.replace(
      plan.learner,
      loss=Loss(Surrogate()),
      aggregation=seq_mean_token_sum,
      sampling=Sampling(),
      batch_size=max(_power_of_two(len(examples)), _FEWEST_ROWS),
      max_policy_tokens=mask.shape[1],
      minibatches=1,
      replays_routing=False,
    )
    supervised = learner, Batch(examples, targets, mask)
    return dataclasses.replace(plan, auxiliary_losses=(*plan.auxiliary_losses, supervised))

  def examples(self, sides: Sequence[Episode]) -> tuple[list[Episode], np.ndarray]:
    """This returns a one-turn episode for each distinct context and reply, and the weights [E]."""
    weights = collections.defaultdict[tuple[Segment, str], float](float)
    contexts: dict[Hashable, Segment] = {}  # Equal ones are merged.
    for turn, replies in (labelled for side in sides for labelled in _labelled_turns(side)):
      assert turn.action.parent
      whole = _flattened(turn.action.parent)
      context = contexts.setdefault((whole.tokens, whole.media), whole)
      for reply, weight in replies.items():
        weights[context, reply] += weight
    kept = {key: weight for key, weight in weights.items() if weight > 0}
    return [self._example(*key) for key in kept], np.array([*kept.values()], np.float32)

  def _example(self, context: Segment, reply: str) -> Episode:
    tokens = self.chat.encode(self.chat.continuation(context.tokens, reply))
    tokens += [self.chat.end_token] * (not reply.rstrip().endswith(self.stop_strings))
    action = Segment(tuple(tokens), Origin.DEMONSTRATION, context)
    return Episode(Task(""), (), (Turn(action, reply, Feedback()),), StopReason.DONE)


def _flattened(context: Segment) -> Segment:
  tokens, media = list[int](), []
  for segment in context.path():
    media += [each._replace(start=len(tokens) + each.start) for each in segment.media]
    tokens += segment.tokens
  return Segment(tuple(tokens), Origin.PROMPT, media=tuple(media))


def _labelled_turns(side: Episode) -> Iterator[tuple[Turn, Mapping[str, float]]]:
  for each in (x for x in (side, *side.sides) if x.turns):
    labels = each.turns[-1].feedback.info.get(LABELS, {})
    yield from zip(side.turns, labels.get(side.agent, ()), strict=False)


def _power_of_two(least: int) -> int:
  return 1 << int(least - 1).bit_length()
