"""These tests cover where an error is said to come from."""

from traceback import FrameSummary

from agentrl_jax.core.errors import place_of


def test_the_users_line_is_named_before_that_of_a_library_that_it_called():
  files = "/mine/run.py", "/mine/agent.py", "/venv/site-packages/a.py", "/venv/site-packages/b.py"
  frames = [FrameSummary(file, 7, "f") for file in files]
  assert place_of(frames) == " at /mine/agent.py:7"
  assert place_of(frames[2:]) == " at /venv/site-packages/b.py:7"
