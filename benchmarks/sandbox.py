"""Trivial calls a second into the Python sandbox, each in a session of its own."""

import time
from concurrent.futures import ThreadPoolExecutor

from agentrl_jax.tools import Python

_CALLS = 1000


def main() -> None:
  python = Python()
  for threads in (1, 8):
    with ThreadPoolExecutor(threads) as pool:
      started = time.perf_counter()
      results = list(pool.map(python, (f"print({n} + 1)" for n in range(_CALLS))))
      seconds = time.perf_counter() - started
    if results != [str(n + 1) for n in range(_CALLS)]:
      raise SystemExit("A call gave a wrong result.")
    print(f"{threads} thread(s): {_CALLS / seconds:.0f} calls a second")


if __name__ == "__main__":
  main()
