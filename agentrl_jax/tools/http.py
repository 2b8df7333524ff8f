"""This module posts JSON over HTTP, and retries the requests that are safe to repeat."""

import contextlib
import json
import logging
import math
import os
import time
import urllib.parse
import urllib.request
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import urllib3

from agentrl_jax.core import deadlines
from agentrl_jax.core.errors import InputError, ToolUnavailableError
from agentrl_jax.core.settings import NUMBER, POSITIVE, TEXT, Setting
from agentrl_jax.text.thoughts import without_thoughts

MAX_RESPONSE_BYTES = 16 << 20
Result = TypeVar("Result")

JUDGE_KEY = "AGENTRL_JUDGE_API_KEY"  # This environment variable holds a judge's API key.
URL = Setting("", TEXT, "The server's address.", resumable=True)
TIMEOUT = Setting(60.0, POSITIVE, "Seconds to wait for the server's reply.", resumable=True)
TEMPERATURE = Setting(0.0, NUMBER, "That model's temperature. Below 0, none is sent, and no seed.")

_log = logging.getLogger(__name__)
_RETRY = urllib3.Retry(
  total=None,  # The limit is one of time.
  allowed_methods=None,
  status_forcelist={408, 429, 500, 502, 503, 504, *range(520, 525), 529},
  backoff_factor=0.5,
  backoff_max=30,
  backoff_jitter=0.5,
)
_TIMEOUTS_PER_OUTAGE = 4  # An outage is waited out for this many times a request's time limit.
_FIRST_CONTACT_SECONDS = 5.0  # A server that has never replied probably has a wrong address.
_MAX_INTERNAL_ERRORS = 6  # Status 500 is often caused by the request, and then never passes.
_SECONDS_BETWEEN_WARNINGS = 600
_TRIES_FOR_TEXT = 3


class _Reply(NamedTuple):
  """This is the outcome of one request. Its status is 0 if the server did not reply."""

  status: int
  body: bytes
  problem: str = ""
  retry_after: str = ""


class Server:
  """This is the client of one server. `key` names the setting of its URL, for messages.

  Set `retries` only if a request changes nothing on the server. `secret` is an API key.
  """

  def __init__(
    self, key: str, url: str, seconds: float, *, retries: bool = False, secret: str = ""
  ) -> None:
    parts = urllib.parse.urlsplit(url)
    if parts.scheme not in ("http", "https") or not parts.netloc:
      raise InputError(f"{key} must be the server's http:// or https:// address, not {url!r}.")
    self._key, self._url, self._seconds = key, url.rstrip("/"), seconds
    self._retries, self._secret, self._has_replied = retries, secret, False
    self._outage = -math.inf, -math.inf  # The times of its first and its latest failure.
    self._warned_at = -math.inf

  def post(self, route: str, body: Any, read: Callable[[Any], Result]) -> Result:
    """This posts `body` as JSON, and returns what `read` extracts from the response.

    It raises `ToolUnavailableError` if the request fails, and also if `read` does.
    """
    return self._request(route, json.dumps(body).encode(), read)

  def get(self, route: str, read: Callable[[Any], Result]) -> Result:
    """This is like `post`, for a request without a body."""
    return self._request(route, b"", read)

  def _request(self, route: str, data: bytes, read: Callable[[Any], Result]) -> Result:
    url = self._url.removesuffix(route) + route
    reply = self._send_until_served(url, data) if self._retries else self._send(url, data)
    if reply.problem:
      hint = "" if self._has_replied else f". Check {self._key}, and that the server is running."
      raise ToolUnavailableError(f"{url} failed: {reply.problem}{hint}")
    try:
      return read(json.loads(reply.body))
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
      excerpt = self._excerpt(reply.body)
      raise ToolUnavailableError(f"{url} gave an unexpected reply: {excerpt}") from None

  def _send_until_served(self, url: str, data: bytes) -> _Reply:
    """This repeats a request until it is served, or until the outage has lasted too long.

    All requests share the outage's clock, so that a dead server is not awaited by each in turn.
    """
    retry, started, limit = _RETRY, time.monotonic(), _TIMEOUTS_PER_OUTAGE * self._seconds
    while (reply := self._send(url, data)).problem:
      if reply.status and not retry.is_retry("POST", reply.status):
        return reply
      retry, now, (first, latest) = retry.increment("POST", url), time.monotonic(), self._outage
      first = started if now - latest > limit else first
      self._outage = first, now
      wait = retry.get_backoff_time()
      with contextlib.suppress(urllib3.exceptions.InvalidHeader):
        wait = max(wait, retry.parse_retry_after(reply.retry_after))
      patience = limit if self._has_replied else min(limit, _FIRST_CONTACT_SECONDS)
      left = min(min(first, started) + patience - now, deadlines.seconds_left() - 2)
      if wait > left or (reply.status == 500 and len(retry.history) >= _MAX_INTERNAL_ERRORS):
        return reply
      if now - self._warned_at > _SECONDS_BETWEEN_WARNINGS:
        self._warned_at = now
        _log.warning(f"{url} failed, and will be tried again: {reply.problem}")
      deadlines.pause(wait)
    self._outage = -math.inf, -math.inf
    return reply

  def _send(self, url: str, data: bytes) -> _Reply:
    """This makes one request, on a new connection, since a server may have closed an idle one.

    It follows no redirect, which would drop the request's body and could leak its API key.
    """
    headers = {"Content-Type": "application/json", "Connection": "close"}
    headers |= {"Authorization": f"Bearer {self._secret}"} if self._secret else {}
    left = deadlines.seconds_left()  # An outage must not be taken for the caller's own time-out.
    seconds = min(self._seconds, max(left - 1, left / 2, 0.01))
    options: Any = {"retries": False, "redirect": False, "preload_content": False}
    try:
      with (
        _pool(url) as pool,
        pool.urlopen(
          "POST" if data else "GET",
          url,
          body=data or None,
          headers=headers,
          timeout=seconds,
          **options,
        ) as response,
      ):
        self._has_replied, body = True, response.read(MAX_RESPONSE_BYTES)
    except urllib3.exceptions.HTTPError as error:
      return _Reply(0, b"", str(error))
    if 200 <= (status := response.status) < 300:
      return _Reply(status, body)
    after = response.headers.get("Retry-After", "")
    head = f"HTTP Error {status}" + f" with Retry-After {after}" * bool(after)
    return _Reply(status, body, f"{head}: {self._excerpt(body) or response.reason}", after)

  def _excerpt(self, body: bytes) -> str:
    """This returns the start of a body on one line, without the API key, which some repeat."""
    shown = body[:4096].decode(errors="replace")
    shown = shown.replace(self._secret, "***") if self._secret else shown
    return " ".join(shown.split())[:400]


def proxy_for(url: str) -> str:
  """This returns the proxy that `http_proxy`, `https_proxy` and `no_proxy` choose, or else ""."""
  parts = urllib.parse.urlsplit(url)
  address = urllib.request.getproxies().get(parts.scheme)
  return "" if not address or urllib.request.proxy_bypass(parts.netloc) else address


def _pool(url: str) -> urllib3.PoolManager:
  if not (address := proxy_for(url)):
    return urllib3.PoolManager()
  proxy = urllib3.util.parse_url(address if "://" in address else f"http://{address}")
  login = urllib3.make_headers(proxy_basic_auth=proxy.auth and urllib.parse.unquote(proxy.auth))
  return urllib3.ProxyManager(proxy._replace(auth=None).url, proxy_headers=login)


def api_key(variable: str) -> str:
  """This returns the API key in an environment variable, or "" if it has none."""
  secret = os.environ.get(variable, "").strip()
  if not (secret.isascii() and secret.isprintable()):
    raise InputError(f"{variable} has characters that an API key cannot have. Copy it again.")
  return secret


class ChatEndpoint:
  """This is the client of an OpenAI-compatible server, with any API key taken from `variable`.

  That is the name of an environment variable.
  """

  def __init__(
    self, key: str, url: str, model: str, seconds: float, variable: str, temperature: float = 0.0
  ) -> None:
    self._server = Server(key, url, seconds, retries=True, secret=api_key(variable))
    self._key, self._model, self._variable, self._temperature = key, model, variable, temperature

  def reply(self, messages: Sequence[tuple[str, str]], seed: int = 0) -> str:
    """This returns the model's reply, without its thoughts, to a list of (role, content) pairs.

    If the reply is empty or cut off, this asks again with another seed.
    """
    chat = [{"role": role, "content": content} for role, content in messages]
    for attempt in range(_TRIES_FOR_TEXT):
      sampling = {"temperature": self._temperature, "seed": seed ^ attempt}
      body = {
        "model": self._model,
        "messages": chat,
        **(sampling if self._temperature >= 0 else {}),
      }
      try:
        said, reason = self._server.post("/chat/completions", body, _completion)
      except ToolUnavailableError as error:
        raise ToolUnavailableError(f"{error}{self._hint(str(error))}") from None
      if said:
        return said
    raise ToolUnavailableError(
      f"The model at {self._key} gave no whole reply in {_TRIES_FOR_TEXT} tries ({reason}). If it "
      "runs out of tokens, raise the server's limit or turn its thinking off."
    )

  def _hint(self, error: str) -> str:
    if "HTTP Error 401" in error:
      return f". Put its key in {self._variable}."
    if "HTTP Error 4" in error and ("temperature" in error.lower() or "seed" in error):
      return f". Set {self._key.removesuffix('url')}temperature, to -1 for the server's default."
    return ""


def _completion(reply: Any) -> tuple[str, str]:
  """This returns a chat completion's text, or "" if it is not whole, and why the model stopped."""
  message, reason = reply["choices"][0]["message"], reply["choices"][0].get("finish_reason")
  # The template may have opened the thought, so one that is cut off need not have any tag.
  said = "" if reason in ("length", "content_filter") else content_of(message)
  return without_thoughts(said).strip(), message.get("refusal") or f"finish_reason: {reason}"


def content_of(message: Any) -> str:
  """This returns the text of a chat completion's message, which may be null or in parts."""
  if isinstance(content := message.get("content") or "", list):
    content = "".join(part["text"] for part in content if part["type"] == "text")
  return text(content)


def text(value: Any) -> str:
  """This returns a value of a response, or raises so that `Server.post` reports it as not text."""
  if not isinstance(value, str):
    raise TypeError(value)
  return value
