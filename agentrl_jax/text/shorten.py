"""This module shortens text by cutting out its middle, so opening and closing delimiters stay."""

import dataclasses
from collections.abc import Callable, Sequence, Sized

from agentrl_jax.core.images import IMAGE_MARK
from agentrl_jax.core.records import Feedback, Message, replaced
from agentrl_jax.text.tokenizer import Tokenizer

MARKER = " [...] "
MAX_RESULT_CHARACTERS = 16_000  # This limits the result of a tool call.
MAX_CHARACTERS_PER_TOKEN = 64  # Bounds the work on a huge text before it is tokenized.


def to_characters(text: str, limit: int) -> str:
  """This shortens a text to `limit` characters, keeping at least one from each end and `MARKER`."""
  if len(text) <= limit:
    return text
  keep = max(limit - len(MARKER), 2) // 2
  return text[:keep] + MARKER + text[-keep:]


def to_tokens(text: str, limit: int, tokenizer: Tokenizer) -> str:
  """This shortens a text to at most `limit` tokens, or to `MARKER` alone if no more fits."""
  text = to_characters(text, limit * MAX_CHARACTERS_PER_TOKEN)
  tokens = tokenizer.encode(text)
  if len(tokens) <= limit:
    return text
  for keep in range((limit - len(tokenizer.encode(MARKER))) // 2, 0, -1):
    short = tokenizer.decode(tokens[:keep]) + MARKER + tokenizer.decode(tokens[-keep:])
    if len(tokenizer.encode(short)) <= limit:  # The joins can tokenize differently.
      return short
  return MARKER


def around_images(text: str, images: Sized, cut: Callable[[str], str]) -> str:
  """This applies `cut` to a text, or to its parts between the marks of any images."""
  if (short := cut(text)) == text or not images:
    return short
  return IMAGE_MARK.join(map(cut, text.split(IMAGE_MARK, len(images))))


def tool_result(text: str, images: Sized) -> str:
  """This shortens what a tool returned to `MAX_RESULT_CHARACTERS`, around any images."""
  return around_images(text, images, lambda part: to_characters(part, MAX_RESULT_CHARACTERS))


def observations(context: Sequence[Message], cut: Callable[[str], str]) -> tuple[Message, ...]:
  """This applies `cut` to a context's observations, which are the messages after a reply."""
  return tuple(
    dataclasses.replace(m, content=around_images(m.content, m.images, cut))
    if n and context[n - 1].role == "assistant"
    else m
    for n, m in enumerate(context)
  )


def feedback(whole: Feedback, cut: Callable[[str], str]) -> Feedback:
  """This applies `cut` to the feedback's observation, and to those of a rewritten context."""
  context = whole.context and observations(whole.context, cut)
  observation = around_images(whole.observation, whole.images, cut)
  if observation == whole.observation and context is None:
    return whole
  return replaced(whole, observation=observation, context=context)
