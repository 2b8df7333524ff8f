"""This module asks an OpenAI-compatible server for one reply."""

import logging
import re
import urllib.parse
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from agentrl_jax.core.errors import InputError, ToolUnavailableError
from agentrl_jax.core.sampling import Sampling
from agentrl_jax.tools import http

Json = dict[str, Any]

_log = logging.getLogger(__name__)
# OpenAI has a code for this error. vLLM, SGLang and llama.cpp only name the limit.
_TOO_LONG = re.compile(r"HTTP Error 4\d\d.*context[ _](length|size|window)", re.IGNORECASE)

_KEY_NAME = "--key-variable (roles.key_variable in a config)"


class Completion(NamedTuple):
  """A completion is the server's reply to one request."""

  message: Json  # It is as the server gave it, to be sent back with the next request.
  content: str
  reasoning: str
  calls: tuple[tuple[str, str], ...]  # Each has a name, and the JSON text of its arguments.
  tokens: int  # The server counted these, reasoning included. It is 0 if it gave no count.
  is_whole: bool  # It is false if the reply ran out of tokens.


class RemoteModel:
  """A remote model has a name on the server at `url`. A request may take `seconds`.

  The environment variable `key_variable`, if one is named, holds the API key. `extra_body` changes
  the fields of every request, and removes those that it sets to None.
  """

  def __init__(
    self, url: str, name: str, seconds: float, key_variable: str, extra_body: Mapping[str, Any]
  ) -> None:
    if re.search(r"^[^/]*//[^/]*@|[?#]", url):  # The address is printed, so it holds no secret.
      raise InputError(f"The address must have no password and no query. Use {_KEY_NAME}.")
    try:
      scheme = urllib.parse.urlsplit(url).scheme
    except ValueError as error:
      raise InputError(f"The address {url!r} is not a URL: {error}.") from None
    secret = http.api_key(key_variable) if key_variable else ""
    if key_variable and not secret:  # The message leaves out the name, which may be the key itself.
      raise InputError(f"{_KEY_NAME} must name an environment variable that holds the API key.")
    if secret and scheme == "http" and http.proxy_for(url):
      raise InputError(
        f"The proxy in http_proxy would read the API key for {url}. Add that host to no_proxy, or "
        "use an https:// address."
      )
    self._server = http.Server("the address", url, seconds, retries=True, secret=secret)
    self._name, self._extra_body, self._has_warned = name, extra_body, False

  def complete(
    self,
    messages: Sequence[Json],
    tools: Sequence[Json],
    budget: int,
    seed: int,
    how: Sampling,
    continues: bool,
  ) -> Completion:
    """This returns a reply, or raises `ToolUnavailableError`. Any thread may call it.

    If it `continues`, the reply goes on from the last message, by vLLM's fields for that.
    A conversation that is too long for the server gets an empty reply that ran out of tokens. As an
    outage it would be left out, and so raise the score of a model that takes too many turns.
    """
    body = {
      "model": self._name,
      "messages": messages,
      "tools": tools or None,
      "max_completion_tokens": budget,
      "seed": seed % (1 << 31),
      "temperature": how.temperature,
      "top_k": how.top_k or None,
      "top_p": how.top_p if how.top_p < 1 else None,
      **({"continue_final_message": True, "add_generation_prompt": False} if continues else {}),
      **self._extra_body,
    }
    fields = {name: value for name, value in body.items() if value is not None}
    try:
      return self._server.post("/chat/completions", fields, _read)
    except ToolUnavailableError as error:
      if not _TOO_LONG.search(str(error)):
        raise ToolUnavailableError(f"{error}{_hint(str(error))}") from None
      if not self._has_warned:
        self._has_warned = True
        _log.warning(f"An episode ran out of tokens on the server, and others may too: {error}")
      return Completion({"role": "assistant", "content": ""}, "", "", (), 0, False)


def _read(reply: Any) -> Completion:
  message, reason = reply["choices"][0]["message"], reply["choices"][0].get("finish_reason")
  if reason in ("error", "abort"):
    raise ValueError(reason)
  content = http.content_of(message) or http.text(message.get("refusal") or "")
  reasoning = http.text(message.get("reasoning_content") or message.get("reasoning") or "")
  functions = (call["function"] for call in message.get("tool_calls") or ())
  calls = tuple((http.text(f["name"]), http.text(f.get("arguments") or "{}")) for f in functions)
  tokens = (reply.get("usage") or {}).get("completion_tokens")
  tokens = max(tokens, 0) if isinstance(tokens, int) else 0
  kept = {name: value for name, value in message.items() if value}
  kept |= {"role": "assistant", "content": content}
  return Completion(kept, content, reasoning, calls, tokens, reason != "length")


def _hint(error: str) -> str:
  if re.search("HTTP Error 40[13]", error):
    return f". Put the API key in an environment variable, and name that with {_KEY_NAME}."
  if "HTTP Error 404" in error:
    return ". Check --model, and the address, which often ends in /v1."
  if re.search("HTTP Error 4(00|22)", error):
    return """. To leave out a field that the server refuses, add --extra-body='{"FIELD": null}'."""
  return ""
