"""This package speaks OpenAI's chat completions protocol, for serving and for training agents.

It knows nothing of models. A `Server` passes each request to the `Backend` that its key names.
"""

from agentrl_jax.endpoint.backend import Backend, Call
from agentrl_jax.endpoint.errors import ApiError, too_long
from agentrl_jax.endpoint.rendering import Renderer
from agentrl_jax.endpoint.replies import Completion, Reply
from agentrl_jax.endpoint.requests import ChatRequest, parse_request
from agentrl_jax.endpoint.server import Server

__all__ = [
  "ApiError",
  "Backend",
  "Call",
  "ChatRequest",
  "Completion",
  "Renderer",
  "Reply",
  "Server",
  "parse_request",
  "too_long",
]
