"""This module defines the errors that an endpoint reports to its clients, in OpenAI's form."""

from typing import Any

from agentrl_jax.core.errors import InputError

_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


class ApiError(InputError):
  """This error refuses one request. It has an HTTP status, and may name the field at fault."""

  def __init__(
    self, message: str, status: int = 400, code: str | None = None, param: str | None = None
  ) -> None:
    super().__init__(message)
    self.status, self.code, self.param = status, code, param

  @property
  def body(self) -> dict[str, Any]:
    """This is the JSON object that the client gets."""
    kind = _TYPES.get(self.status, "invalid_request_error" if self.status < 500 else "server_error")
    return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}


def too_long(prompt_tokens: int, limit: int) -> ApiError:
  """This returns the error for a prompt that leaves no room for a reply.

  Agent frameworks recognize it by its code, or by its first words.
  """
  message = (
    f"This model's maximum context length is {limit} tokens, and the messages have "
    f"{prompt_tokens} or more, which leaves no room for a reply. Shorten them."
  )
  return ApiError(message, code="context_length_exceeded", param="messages")


def bad_key() -> ApiError:
  """This returns the error for an API key that is unknown or has been revoked."""
  message = "The API key is wrong, or is no longer valid. In training, use the episode's own key."
  return ApiError(message, 401, "invalid_api_key")
