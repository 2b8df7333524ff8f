"""Cuts the middle out of long text, which keeps opening and closing delimiters."""

from agentrl_jax.text.tokenizer import Tokenizer

MARKER = " [...] "
_MAX_CHARACTERS_PER_TOKEN = 64  # Bounds the work on a huge text before it is tokenized.


def to_characters(text: str, limit: int) -> str:
  if len(text) <= limit:
    return text
  keep = max(limit - len(MARKER), 2) // 2
  return text[:keep] + MARKER + text[-keep:]


def to_tokens(text: str, limit: int, tokenizer: Tokenizer) -> str:
  text = to_characters(text, limit * _MAX_CHARACTERS_PER_TOKEN)
  tokens = tokenizer.encode(text)
  if len(tokens) <= limit:
    return text
  for keep in range((limit - len(tokenizer.encode(MARKER))) // 2, 0, -1):
    short = tokenizer.decode(tokens[:keep]) + MARKER + tokenizer.decode(tokens[-keep:])
    if len(tokenizer.encode(short)) <= limit:  # The joins can tokenize differently.
      return short
  return MARKER
