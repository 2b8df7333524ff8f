"""Loads `agentrl serve` with concurrent clients, of which some leave or send malformed requests.

It prints the server's memory after each round, and its throughput against that of one client. It
exits with 1 if a checked reply differs from what `load_policy` gives for that request alone.
"""

import argparse
import contextlib
import functools
import itertools
import json
import os
import re
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import urllib3

import agentrl_jax

_MALFORMED = (b'{"messages": [', b'{"messages": [{"role": "robot"}]}', b"[" * 100_000)
_TOPICS = "a lighthouse, a chess match, a lost dog, a desert, a robot, a storm, a bakery".split(
  ", "
)
_PROGRAM = "import sys; from agentrl_jax.cli import main; sys.exit(main())"


class Answer(NamedTuple):
  """This is what a client received for a prompt. One that left has only the start of a reply."""

  prompt: int
  text: str
  tokens: int  # It is 0 if the client left.


def messages_of(prompt: int) -> list[dict[str, str]]:
  """This returns a numbered prompt. Each is sent once, so only the system message is cached."""
  text = f"Story {prompt}: write a long story about {_TOPICS[prompt % len(_TOPICS)]}."
  return [{"role": "user", "content": text}]


def post(url: str, body: bytes) -> Any:
  """This sends a request on a connection of its own, and returns the unread response."""
  pool = urllib3.PoolManager(retries=False)
  return pool.request("POST", f"{url}/chat/completions", body=body, preload_content=False)


def ask(url: str, prompt: int, tokens: int, *, stream: bool, leaves: bool = False) -> Answer:
  """This gets a greedy reply. A client that `leaves` hangs up after the first piece of a stream."""
  # Its reply would go on for long, so a server that did not drop it would lose throughput.
  body = {"messages": messages_of(prompt), "max_tokens": tokens * 8 if leaves else tokens}
  options = {"temperature": 0, "stream": stream, "stream_options": {"include_usage": True}}
  with post(url, json.dumps(body | options).encode()) as response:
    if response.status != 200:
      sys.exit(f"A good request got the status {response.status}: {response.read()}")
    if not stream:
      reply = json.loads(response.read())
      content = reply["choices"][0]["message"]["content"]
      return Answer(prompt, content, reply["usage"]["completion_tokens"])
    text = ""
    for line in filter(bytes.strip, response):
      chunk = json.loads(line.removeprefix(b"data: "))
      if not chunk["choices"]:
        return Answer(prompt, text, chunk["usage"]["completion_tokens"])
      if (text := text + chunk["choices"][0]["delta"].get("content", "")) and leaves:
        return Answer(prompt, text, 0)
  sys.exit("A stream ended early.")


def client(url: str, tokens: int, number: int) -> list[Answer]:
  """Each client gets one whole reply. One in eight first leaves another, and one first errs."""
  answers = []
  if number % 8 == 1:
    answers.append(ask(url, 2 * number + 1, tokens, stream=True, leaves=True))
  if number % 8 == 2:
    with post(url, _MALFORMED[number // 8 % len(_MALFORMED)]) as response:
      if response.status != 400 or "error" not in json.loads(response.read()):
        sys.exit(f"A malformed request got the status {response.status}.")
  return [*answers, ask(url, 2 * number, tokens, stream=number % 2 == 1)]


@contextlib.contextmanager
def serving(model: str) -> Iterator[tuple[str, int]]:
  """This runs the server in another process, and yields its URL and that process's id."""
  command = [sys.executable, "-c", _PROGRAM, "serve", model, "--port=0"]
  variables = os.environ | {"AGENTRL_API_KEY": ""}
  with subprocess.Popen(command, env=variables, stdout=subprocess.PIPE, text=True) as server:
    try:
      if not (url := server.stdout and re.search(r"http://\S+/v1", server.stdout.readline())):
        sys.exit("The server did not start.")
      yield url[0], server.pid
    finally:
      server.terminate()


def main() -> int:
  parser = argparse.ArgumentParser(description=__doc__)
  parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
  parser.add_argument("--clients", type=int, default=64)
  parser.add_argument("--tokens", type=int, default=64, help="in a reply, at most")
  parser.add_argument("--rounds", type=int, default=5, help="timed, after two that compile")
  parser.add_argument("--alone", type=int, default=8, help="requests that time one client")
  args, numbers = parser.parse_args(), itertools.count()

  with serving(args.model) as (url, pid), ThreadPoolExecutor(args.clients) as pool:
    rates, sizes = [], []
    for index in range(args.rounds + 2):
      started, mine = time.perf_counter(), itertools.islice(numbers, args.clients)
      answers = [
        x for own in pool.map(functools.partial(client, url, args.tokens), mine) for x in own
      ]
      rates.append(sum(answer.tokens for answer in answers) / (time.perf_counter() - started))
      sizes.append(int(subprocess.check_output(["ps", "-o", "rss=", "-p", str(pid)])) / 1024)
      name = f"Round {index - 1}" if index > 1 else "Warm-up"
      print(f"{name}: {rates[-1]:.1f} tokens/s, {sizes[-1]:.0f} MiB", flush=True)
    alone = []
    for number in itertools.islice(numbers, args.alone + 1):
      started = time.perf_counter()
      answers.append(ask(url, 2 * number, args.tokens, stream=False))
      alone.append(answers[-1].tokens / (time.perf_counter() - started))

  many, one = statistics.median(rates[2:]), statistics.median(alone[1:])
  print(f"Median tokens/s: {many:.1f} for {args.clients} clients and {one:.1f} for one.")
  print(f"That is {many / one:.1f} times as many.")
  print(f"Memory changed by {sizes[-1] / sizes[1] - 1:+.1%} over the timed rounds.", flush=True)
  policy, right = agentrl_jax.load_policy(args.model), 0
  for answer in answers:
    expected = policy.chat(messages_of(answer.prompt), max_tokens=args.tokens).content
    common = None if answer.tokens else min(len(answer.text), len(expected))
    right += answer.text[:common] == expected[:common]
  print(f"{right} of the {len(answers)} replies of the last round and the one client are right.")
  return int(right < len(answers))


if __name__ == "__main__":
  sys.exit(main())
