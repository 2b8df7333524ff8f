"""JSON schemas, for tools' arguments and for structured answers."""

import functools
import json
from typing import Any

from agentrl_jax.errors import InputError


@functools.lru_cache(maxsize=256)
def validator(schema: str) -> Any:
  """It follows references within the schema, and fetches none."""
  import jsonschema  # Slow to import.
  import referencing

  try:
    parsed = json.loads(schema)
    kind = jsonschema.validators.validator_for(parsed)
    kind.check_schema(parsed)
  except (ValueError, TypeError, jsonschema.SchemaError) as error:
    reason = getattr(error, "message", error)
    raise InputError(f"{schema!r:.80} is not a JSON schema: {reason}") from None
  return kind(parsed, registry=referencing.Registry())
