"""This module holds the commands `agentrl serve` and `agentrl chat`."""

import contextlib
import gc
import os
import random
from argparse import Namespace
from collections.abc import Sequence
from typing import TYPE_CHECKING

from agentrl_jax.cli.playing import person
from agentrl_jax.core.errors import InputError
from agentrl_jax.core.records import Message
from agentrl_jax.text.terminal import printable

if TYPE_CHECKING:
  from agentrl_jax.endpoint import Reply
  from agentrl_jax.serving.backend import EngineBackend


def serve(args: Namespace) -> None:
  """This answers OpenAI's chat requests with a policy, until Ctrl-C or SIGTERM."""
  from agentrl_jax.endpoint import Server
  from agentrl_jax.endpoint.keys import is_loopback

  key = (args.api_key or os.environ.get("AGENTRL_API_KEY", "")).strip()
  if not key and not is_loopback(args.host):
    raise InputError(
      f"--host={args.host} lets other machines connect, so it needs a key. Set AGENTRL_API_KEY, or "
      "give --api-key."
    )
  with Server(args.host, args.port) as server:  # A port that is taken fails before the slow load.
    from agentrl_jax.distributed import interrupts

    backend = _load(args, slots=args.slots)
    gc.set_threshold(700)  # With the rare collections of training, refused requests would pile up.
    with interrupts.deferred_signals("\nStopping.") as check:
      server.add(backend, key)
      print(
        f"Serving {args.model} at {server.url}, with a context of {backend.max_tokens} tokens and "
        f"the call syntax {backend.renderer.syntax}.",
        flush=True,
      )
      with contextlib.suppress(interrupts.Interrupted):
        while True:
          backend.step(timeout=0.2)
          check()


def chat(args: Namespace) -> None:
  """This prints a policy's reply to each message from the terminal, until the input ends."""
  from agentrl_jax.endpoint import ApiError, Call, parse_request
  from agentrl_jax.endpoint.replies import message_object

  messages = [Message("system", args.system)] if args.system else []
  options = {key: vars(args)[key] for key in ("temperature", "max_tokens", "seed")}
  parse_request({"messages": [{"role": "user", "content": ""}], **options})  # Before the slow load.
  backend = _load(args, slots=1)
  with contextlib.suppress(EOFError):
    while True:
      asked = [*messages, Message("user", person(None, random.Random()))]
      body = {"messages": list(map(message_object, asked)), "stream": True, **options}
      try:
        [reply] = backend.complete(Call(parse_request(body), on_progress=_Printer())).replies
        messages = [*asked, reply.message]
      except ApiError as error:  # The conversation goes on without that message.
        print(f"{'note':>8} | {error}")
  print()


def _load(args: Namespace, slots: int) -> "EngineBackend":
  from agentrl_jax.serving.loading import load_backend

  settings = {key: vars(args).get(key) for key in ("context_tokens", "syntax", "dtype")}
  return load_backend(args.model, slots=slots, **settings)


class _Printer:
  """This prints a reply as it grows, with the margin of a transcript."""

  def __init__(self) -> None:
    self._shown = ""

  def __call__(self, replies: Sequence["Reply"]) -> None:
    [reply] = replies
    text = f"{'agent':>8} | " + printable(reply.text).replace("\n", f"\n{'':>8} | ")
    if reply.finish_reason == "length":
      text += f"\n{'note':>8} | The reply was cut at {reply.tokens} tokens."
    print(text[len(self._shown) :], end="\n" if reply.finish_reason else "", flush=True)
    self._shown = text
