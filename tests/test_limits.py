"""Past a stated limit, the refusal fits in 400 MB and five seconds of processor time."""

import json
import subprocess
import sys

import pytest

from agentrl_jax.data.questions import read_questions
from agentrl_jax.envs import Environment, Feedback, Task, checked
from agentrl_jax.text import nesting, shorten
from tests import support

CAPPED = """
import resource, sys
resource.setrlimit(resource.RLIMIT_DATA, (400 << 20,) * 2)
resource.setrlimit(resource.RLIMIT_CPU, (5, 5))
from agentrl_jax import cli
sys.exit(cli.main(["data", sys.argv[1]]))
"""


def sparse(start, size):
  def write(path):
    with path.open("wb") as file:
      file.write(start)
      file.truncate(size)

  return write


def nested(depth):
  return '{"question": "q", "answer": 1, "more": ' + "[" * (depth - 1) + "]" * (depth - 1) + "}"


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's limits and /dev/zero")
@pytest.mark.parametrize(
  ("write", "message"),
  [
    (sparse(b"", (2 << 30) + 1), "larger than 2 GiB"),
    (sparse(b"question,answer\nq,", 1 << 30), "line 2: over 64 MiB"),
    (lambda path: path.symlink_to("/dev/zero"), "line 1: over 64 MiB"),
    (sparse(b"question,answer\nq,", 17 << 20), "line 2: field larger than"),
    (lambda path: path.write_text(nested(65)), "line 1: nested over 64"),
    (lambda path: path.write_text(nested(10**7)), "line 1: nested over 64"),
    (lambda path: path.write_text("a," * 500_000), "no question among"),
  ],
)
def test_a_file_past_a_limit(write, message, tmp_path):
  write(tmp_path / "rows")
  command = [sys.executable, "-c", CAPPED, tmp_path / "rows"]
  done = subprocess.run(command, capture_output=True, text=True, timeout=60)
  assert done.returncode == 2 and message in done.stderr


def test_a_file_at_the_limits(tmp_path):
  (tmp_path / "deep").write_text(nested(nesting.MAX_DEPTH))
  rows = [{"question": "q" * (1 << 20), "answer": n} for n in range(70)]
  (tmp_path / "one line.json").write_text(json.dumps(rows))
  assert [len(read_questions(str(path))) for path in sorted(tmp_path.iterdir())] == [1, 70]


def test_only_the_ends_of_a_huge_observation_are_tokenized(monkeypatch):
  tokenizer, lengths = support.byte_level_tokenizer(), []
  encode = tokenizer.encode
  monkeypatch.setattr(tokenizer, "encode", lambda text: lengths.append(len(text)) or encode(text))
  short = shorten.to_tokens(f"<a>{'x' * 10**8}</a>", 32, tokenizer)
  assert short.startswith("<a>x") and short.endswith("x</a>") and sum(lengths) < 10**4


def test_a_huge_prompt_or_context_is_a_fault():
  class Wordy(Environment):
    def reset(self, task):
      return None, "x" * task.seed

    def step(self, state, action, rng):
      return state, Feedback(context=checked.reset(self, Task("", 1 << 22))[1] * 2)

  for call in (checked.reset, Task("", (1 << 22) + 1)), (checked.step, None, "", None):
    with pytest.raises(ValueError, match="may have 4,194,304"):
      call[0](Wordy(), *call[1:])
