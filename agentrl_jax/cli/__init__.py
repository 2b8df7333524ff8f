"""This package is the `agentrl` command line."""

import logging
import os
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

from agentrl_jax.cli import arguments, commands, comparing, fitting, serving
from agentrl_jax.core import garbage
from agentrl_jax.core.errors import InputError, StoppedError
from agentrl_jax.core.gcs import OutageError

# Each takes the parsed arguments, and may return an exit status.
_COMMANDS: dict[str, Callable[..., int | None]] = {
  "launch": commands.launch,
  "ablate": comparing.ablate,
  "report": comparing.write_report,
  "eval": commands.evaluate,
  "fit": fitting.fit,
  "export": commands.export,
  "merge": commands.merge,
  "serve": serving.serve,
  "chat": serving.chat,
  "play": commands.play,
  "check": commands.check,
  "doctor": commands.doctor,
  "list": commands.list_names,
  "describe": commands.describe,
  "data": commands.print_tasks,
}


def main(argv: Sequence[str] | None = None) -> int:
  """This runs a command, and returns its exit status.

  That is 2 for bad input, 3 for a stopped run, and 75 after a bucket's outage.
  """
  args = arguments.parse(sys.argv[1:] if argv is None else argv)
  logging.basicConfig(format="%(levelname)s: %(message)s")
  sys.path.append(str(Path.cwd()))  # For module:attribute names, as under `python -m`.
  try:
    arguments.refuse_urls(args)
    with garbage.rare_collections():  # This covers the imports too.
      return _COMMANDS[args.command](args) or 0
  except StoppedError as error:
    after = "Once that is mended, the same command goes on. Most changes of a key start a new run."
    print(f"error: {error}\n{after}", file=sys.stderr)
    return 3
  except InputError as error:
    print(f"error: {error}", file=sys.stderr)
    return os.EX_TEMPFAIL if _is_an_outage(error) else 2
  except KeyboardInterrupt as interrupt:
    saved = hasattr(interrupt, "exit_code")
    print("Saved. The same command resumes it." if saved else "Stopped.", file=sys.stderr)
    return getattr(interrupt, "exit_code", 130)


def _is_an_outage(error: BaseException | None) -> bool:
  """Code on the way up may have raised an error of its own from it, to name a key."""
  return isinstance(error, OutageError) or bool(error and _is_an_outage(error.__cause__))
