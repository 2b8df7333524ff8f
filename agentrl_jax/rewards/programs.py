"""Runs unit tests against submitted code, in the sandbox."""

import contextlib
import functools
import json
import secrets
from typing import Any

from agentrl_jax.text.calls import unfenced
from agentrl_jax.tools.python import Python

# The tests' own functions and classes are run, since merely defining them would always pass.
_RUNNER = """
def _run(tests, submitted):
  import builtins, unittest
  scope = {name: item for name, item in submitted.items() if name not in vars(builtins)}
  scope["__name__"] = "tests"
  exec(compile(tests, "<tests>", "exec"), scope)
  result = unittest.TestResult()
  for name, item in list(scope.items()):
    if getattr(item, "__module__", None) != "tests":
      continue
    if isinstance(item, type) and issubclass(item, unittest.TestCase):
      unittest.TestLoader().loadTestsFromTestCase(item).run(result)
    elif isinstance(item, type) and name.startswith("Test"):
      [getattr(item(), method)() for method in dir(item) if method.startswith("test")]
    elif callable(item) and name.startswith("test"):
      item()
  assert result.wasSuccessful()
"""


def passes_tests(answer: str | None, tests: str, python: Python) -> bool:
  """`tests` is Python that raises on a failure, or JSON with a program's inputs and outputs.

  Raises ValueError for tests that an empty program passes too.
  """
  if not answer or not answer.strip() or not _passes(unfenced(answer), tests, python):
    return False
  if _check_nothing(tests, python):
    raise ValueError(f"An empty program passes these tests, so they check nothing: {tests!r:.80}")
  return True


@functools.lru_cache(maxsize=1024)
def _check_nothing(tests: str, python: Python) -> bool:
  return _passes("", tests, python)


def _passes(code: str, tests: str, python: Python) -> bool:
  if (cases := _cases(tests)) is not None:
    return all(_prints(python, code, stdin, expected) for stdin, expected in cases)
  proof = secrets.token_hex()  # That the tests ran to their end.
  checks = f"{_RUNNER}_run({tests!r}, submitted)\nprint({proof!r})"
  with contextlib.closing(python.session()) as session:
    if session.run(f"__name__ = 'submitted'; exec({code!r})").status != "ok":
      return False
    scope = "{'submitted': _builtins.globals()}"
    outcome = session.run(f"import builtins as _builtins; _builtins.exec({checks!r}, {scope})")
  return proof in outcome.output


def _cases(tests: str) -> list[tuple[Any, Any]] | None:
  """From a list of {"input", "output"}, or from APPS's {"inputs", "outputs"}."""
  try:
    cases = json.loads(tests)
  except ValueError:
    return None
  if isinstance(cases, dict):
    return list(zip(cases["inputs"], cases["outputs"], strict=True))
  return [(case["input"], case["output"]) for case in cases]


def _prints(python: Python, code: str, stdin: Any, expected: Any) -> bool:
  with contextlib.closing(python.session()) as session:
    outcome = session.run(code, str(stdin))
  return outcome.status == "ok" and _lines(outcome.output) == _lines(str(expected))


def _lines(text: str) -> list[str]:
  return [line.rstrip() for line in text.rstrip().splitlines()]
