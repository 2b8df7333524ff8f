"""This module relates the turns of an episode, which form a tree if it has `Feedback.follows`."""

import itertools
from collections.abc import Sequence

from agentrl_jax.core.records import Episode, Message


def successors(episode: Episode) -> dict[int, int]:
  """This maps the index of each turn whose result the policy saw to the first turn that saw it.

  That is the first turn that continues it, or else the next if that starts a new context. Another
  reply to the same prompt is neither.
  """
  continued, rewritten = dict[int, int](), dict[int, int]()
  for n, (turn, following) in enumerate(itertools.pairwise(episode.turns)):
    feedback, contexts = turn.feedback, (turn.action.parent, following.action.parent)
    if not feedback.rewrites_context:
      continued.setdefault(n - (feedback.follows or 0), n + 1)
    elif feedback.observation or len({x and (x.tokens, x.media) for x in contexts}) > 1:
      rewritten[n] = n + 1
  return rewritten | continued


def last_observations(context: Sequence[Message]) -> list[Message]:
  """This returns the user's messages and the tools' results with which a context ends."""
  latest = itertools.takewhile(lambda each: each.role in ("tool", "user"), reversed(context))
  return list(latest)[::-1]
