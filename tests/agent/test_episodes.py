"""An agent's episode ends in a defined way, whatever the agent does, and leaves nothing behind."""

import asyncio
import contextlib
import math
import os
import shlex
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from agentrl_jax.core import deadlines
from agentrl_jax.core.errors import InputError
from agentrl_jax.envs.agent import session
from agentrl_jax.learner import batches
from agentrl_jax.tools import ToolUnavailableError
from tests.agent.support import RefusedError, ask, leaving, letters, roll, user
from tests.scripted import ScriptedEngine, random_tokens

HELLO = [user("hello")]


@pytest.fixture
def out_of_time(monkeypatch):
  """This takes a function that says when the time limit is reached, so that no test waits."""
  return lambda is_over: monkeypatch.setattr(
    deadlines, "seconds_left", lambda: 60 * (not is_over())
  )


def returning(task, url, key):
  ask(url, key, HELLO)
  return task["result"]


@pytest.mark.parametrize(
  ("result", "parts", "success"),
  [
    (1, {"env": 1}, True),
    (0.9, {"env": 0.9}, False),
    (True, {"env": 1}, True),
    ({"right": 0.7, "format": 0.3}, {"right": 0.7, "format": 0.3}, True),
    ({"score": 0.2, "success": True, "answer": "7"}, {"score": 0.2}, True),
    ({"score": 5, "success": False}, {"score": 5}, False),
    ({"success": True}, {"env": 1}, True),
  ],
)
def test_the_result_gives_the_reward_and_the_success(chatml, result, parts, success):
  [episode] = roll(chatml, returning, data=[{"result": result}])
  assert (episode.reward_parts, episode.success, episode.stop) == (parts, success, "done")


def faulty(task, url, key):
  if task["fault"] == "no call":
    return 1
  ask(url, key, HELLO)
  while task["fault"] == "hang":
    time.sleep(0.01)
  if isinstance(task["fault"], BaseException):
    raise task["fault"]
  return task["fault"]


FAULTS = {
  "KeyError: 'x' at": KeyError("x"),
  "SystemExit(3)": SystemExit(3),
  "InputError('its own')": InputError("its own"),
  "is None, not a finite number": None,
  "is 'good', not a finite number": "good",
  "is nan, not a finite number": math.nan,
  "which has no reward": {},
  "nor ended within rollout.call_seconds at " + __file__: "hang",
  "returned 1 without a call to the model": "no call",
  "ToolUnavailableError": ToolUnavailableError(),
}


def test_a_fault_costs_only_its_episode(chatml, caplog):
  data = [{"fault": fault} for fault in (1, *FAULTS.values())]
  good, *bad = roll(chatml, faulty, data=data, seconds=3)
  assert good.success and "set env.agent.error_reward" in caplog.text
  assert [e.stop for e in bad] == ["error"] * 7 + ["timeout", "error", "unavailable"]
  for episode, text in zip(bad, FAULTS, strict=True):
    assert text in episode.error


def test_with_an_error_reward_the_policy_answers_for_what_follows_its_reply(chatml, caplog):
  data = [{"fault": fault} for fault in FAULTS.values() if fault != "hang"]
  *scored, silent, outage = roll(chatml, faulty, data=data, error_reward=-1.0)
  assert {(e.failed, e.success, e.reward) for e in scored} == {(False, False, -1)}
  assert silent.failed and outage.failed
  assert caplog.text.count("An agent that fails gets a reward of -1. The first failure was") == 1


def talkative(task, url, key):
  history = [*HELLO]
  while True:
    try:
      history += [ask(url, key, history), user(task.get("text", "more"))]
    except RefusedError as error:
      assert error.args == (400, "episode_limit")
      if task["then"] == "raise":
        raise
      if task["then"] == "return":
        return {"partial": 0.5, "success": True}


@pytest.mark.parametrize(
  ("stop", "turns", "budgets"),
  [
    ("max_turns", 2, {"max_turns": 2}),
    ("max_tokens", 1, {"max_tokens": 60}),
    ("max_turn_tokens", 1, {"max_turn_tokens": 3}),
  ],
)
def test_at_a_limit_calls_are_refused_and_the_episode_is_still_scored(chatml, stop, turns, budgets):
  data = [{"then": then, "text": "more " * 20} for then in ("return", "raise", "persist")]
  episodes = roll(chatml, talkative, data=data, budgets=budgets)
  assert {(e.stop, len(e.turns)) for e in episodes} == {(stop, turns)}
  assert [(e.reward, e.success) for e in episodes] == [(0.5, True), (0, False), (0, False)]
  # A critic must add no value to the final reward.
  assert not batches.experience(episodes, [0] * 3, 32).truncated.any()


def test_an_agent_that_raises_on_a_cut_reply_is_scored(chatml):
  [episode] = roll(chatml, faulty, random_tokens(200), data=[{"fault": ValueError("not JSON")}])
  assert (episode.stop, episode.failed, episode.reward) == ("max_turn_tokens", False, 0)


def test_a_key_serves_only_its_episode(chatml):
  keys = []

  def agent(task, url, key):
    keys.append((url, key))
    return {"success": True, "answer": ask(url, key, [user(task["text"])])["content"]}

  episodes = roll(chatml, agent, data=[{"text": text} for text in "xyz"], size=2)
  assert [e.prompt[0].content for e in episodes] == list("xxyyzz")
  assert [e.answer for e in episodes] == [e.turns[0].text for e in episodes]
  assert len(set(keys)) == 6 and keys[0][0].startswith("http://127.0.0.1:")
  for url, key in keys:
    with pytest.raises(RefusedError, match="401"):
      ask(url, key, HELLO)


def test_agents_work_at_the_same_time_and_their_speed_decides_no_batch(chatml):
  def decoded_with(delays):
    together, decoded = threading.Barrier(len(delays)), []
    engine = ScriptedEngine(random_tokens(1, 40), capacity=len(delays))
    step = engine.step
    engine.step = lambda waiting: decoded.append(sorted(engine.left.values())) or step(waiting)

    def agent(task, url, key):
      together.wait(30)
      for turn in range(3):
        time.sleep(task["delay"])
        ask(url, key, [user(f"turn {turn}")])
      return 1

    episodes = roll(chatml, agent, data=[{"delay": x} for x in delays], engine=engine)
    assert all(episode.success for episode in episodes)
    return decoded

  delays = [n / 400 for n in range(12)]
  assert decoded_with(delays) == decoded_with(delays[::-1])


def test_the_engine_decodes_while_an_agent_works(chatml):
  steps, engine = threading.Semaphore(0), ScriptedEngine(None)
  engine.script = lambda context, rng: [5] * len(context.tokens)  # Replies end one by one.
  step = engine.step
  engine.step = lambda waiting: step(waiting) or steps.release()

  def agent(task, url, key):
    ask(url, key, [user("x " * task.seed)])
    return task.seed > 0 or (steps.acquire(timeout=10) and steps.acquire(timeout=10))

  assert all(e.success for e in roll(chatml, agent, data=[{}] * 4, engine=engine))


def test_async_agents_share_a_loop_that_one_cannot_end(chatml):
  loops = set()

  async def agent(task, url, key):
    loops.add(asyncio.get_running_loop())
    await asyncio.to_thread(ask, url, key, HELLO)
    return task.seed > 0 or sys.exit()

  exited, *others = roll(chatml, agent, data=[{}] * 40)
  assert (exited.stop, len(loops)) == ("error", 1) and all(e.success for e in others)


@pytest.mark.parametrize("blocks", [False, True])
def test_an_async_agent_that_hangs_is_cancelled_and_found(chatml, out_of_time, blocks):
  hangs, released, cancelled = threading.Event(), threading.Event(), threading.Event()
  out_of_time(hangs.is_set)

  async def agent(task, url, key):
    try:
      hangs.set()
      released.wait(30 * blocks)
      await asyncio.sleep(600)
    finally:
      cancelled.set()

  [episode] = roll(chatml, agent)
  released.set()
  assert episode.stop == "timeout" and __file__ in episode.error and cancelled.wait(10)
  assert "event loop of all async agents is blocked" in episode.error or not blocks


PROGRAM = """
import http.client, json, os, subprocess, sys, time
task, (_, _, host, path) = json.load(sys.stdin), os.environ["OPENAI_BASE_URL"].split("/")
with open(f"{task['then']}.pid", "w") as file:
  print(os.getpid(), subprocess.Popen(["sleep", "600"]).pid, file=file)
body = json.dumps({"messages": [{"role": "user", "content": task["then"]}]})
headers = {"Authorization": "Bearer " + os.environ["OPENAI_API_KEY"]}
server = http.client.HTTPConnection(host)
server.request("POST", f"/{path}/chat/completions", body, headers)
answer = json.load(server.getresponse())["choices"][0]["message"]["content"]
print("noise " * 500_000)
if task["then"] == "fail":
  sys.exit("it went wrong")
if task["then"] == "hang":
  open("hangs", "w").close()
  time.sleep(600)
print(json.dumps({"reward": 2, "answer": answer}) if task["then"] == "win" else "done")
"""


def is_running(pid):
  state = subprocess.run(["ps", "-o", "stat=", "-p", pid], capture_output=True, text=True).stdout
  return state.strip()[:1] not in ("", "Z")


def test_a_command_is_an_agent_whose_processes_end_with_its_episode(chatml, tmp_path, out_of_time):
  (tmp_path / "program.py").write_text(PROGRAM)
  out_of_time((tmp_path / "hangs").exists)
  options = {"command": f"{shlex.quote(sys.executable)} -S program.py", "directory": str(tmp_path)}
  data = [{"then": case} for case in ("win", "fail", "talk", "hang")]
  won, failed, talked = roll(chatml, data=data[:3], **options)
  [hung] = roll(chatml, data=data[3:], **options)
  assert (won.reward, won.answer, won.prompt[0].content) == (2, won.turns[0].text, "win")
  assert "status 1, after writing 'it went wrong'" in failed.error
  assert hung.stop == "timeout" and "is 'done', not a finite number" in talked.error
  pids = [pid for file in tmp_path.glob("*.pid") for pid in file.read_text().split()]
  assert len(pids) == 8 and not any(map(is_running, pids))


def test_an_abandoned_rollout_ends_its_agents_and_nothing_piles_up(chatml):
  ended = []

  def agent(task, url, key):
    with contextlib.suppress(RefusedError):
      ask(url, key, HELLO)
    ended.append(task.id)
    return 1

  def broken(context, rng):
    raise MemoryError

  def held():
    return threading.active_count(), len(os.listdir("/dev/fd"))  # noqa: PTH208

  roll(chatml, agent, size=8)
  before = held()
  with pytest.raises(MemoryError):
    roll(chatml, agent, broken, size=40)
  assert len(ended) == 8 + 40
  roll(chatml, agent, letters(chatml), size=40)
  deadline = time.monotonic() + 10
  while (left := max(now - then for now, then in zip(held(), before, strict=True))) > 32:
    assert time.monotonic() < deadline, left  # The server keeps up to 32 threads of its own.
    time.sleep(0.05)


def test_an_agent_that_hangs_before_its_first_call_is_ended(chatml):
  ended, released = threading.Event(), threading.Event()

  def agent(task, url, key):
    try:
      while not released.is_set():
        time.sleep(0.01)
    finally:
      ended.set()

  session._shared_server()  # Its start must not use up the time.
  [episode] = roll(chatml, agent, seconds=1)
  has_ended = ended.wait(5)
  released.set()
  assert episode.stop == "timeout" and has_ended


@pytest.mark.parametrize("catches", [False, True])
def test_the_policy_does_not_answer_for_a_client_that_stopped_waiting(chatml, catches):
  sampling, gave_up = threading.Event(), threading.Event()

  def slow(context, rng):
    sampling.set()
    assert gave_up.wait(30)
    return letters(chatml)(context, rng)

  def agent(task, url, key):
    with leaving(url, key, HELLO):
      assert sampling.wait(30)
    gave_up.set()
    if not catches:
      raise TimeoutError
    return 0

  [episode] = roll(chatml, agent, slow, error_reward=-1.0)
  assert episode.stop == "unavailable" and "Raise its timeout" in episode.error


def test_an_agent_may_take_the_first_of_two_replies(chatml, monkeypatch):
  events = {name: threading.Event() for name in ("first", "sent", "second", "left")}
  submit = session.Session.submit

  def noting(self, call):
    submit(self, call)
    if call.request.messages[0].content == "another":
      events["sent"].set()

  monkeypatch.setattr(session.Session, "submit", noting)

  def script(context, rng):
    begun, awaited = ("second", "left") if events["first"].is_set() else ("first", "sent")
    events[begun].set()
    assert events[awaited].wait(30)
    return letters(chatml)(context, rng)

  def agent(task, url, key):
    with ThreadPoolExecutor(1) as pool:
      first = pool.submit(ask, url, key, HELLO)
      assert events["first"].wait(30)
      with leaving(url, key, [user("another")]):
        assert first.result() and events["second"].wait(30)
    events["left"].set()
    return 1

  [episode] = roll(chatml, agent, script)
  assert episode.success and len(episode.turns) == 2


def test_an_async_agent_is_not_punished_when_another_blocks_the_loop(chatml, out_of_time):
  answered, blocks, released = asyncio.Event(), threading.Event(), threading.Event()
  out_of_time(blocks.is_set)

  async def agent(task, url, key):
    await asyncio.to_thread(ask, url, key, HELLO)
    if task.seed:
      answered.set()
      await asyncio.sleep(600)
    await answered.wait()
    blocks.set()
    released.wait(30)

  episodes = roll(chatml, agent, data=[{}] * 2, error_reward=-1.0)
  released.set()
  assert [episode.stop for episode in episodes] == ["timeout"] * 2


@pytest.mark.parametrize(("exempt", "warns"), [("", True), ("127.0.0.1", False)])
def test_a_proxy_that_would_get_the_calls_draws_a_warning(monkeypatch, caplog, exempt, warns):
  monkeypatch.setenv("http_proxy", "http://127.0.0.1:9")  # Nothing is sent.
  monkeypatch.setenv("no_proxy", exempt)
  session._shared_server.__wrapped__().close()
  assert ("Add 127.0.0.1 to no_proxy" in caplog.text) == warns


@pytest.mark.parametrize("second", ["small", "judge"])
def test_an_agent_that_names_two_models_draws_a_warning(chatml, caplog, second):
  def agent(task, url, key):
    return len([ask(url, key, HELLO, model=name) for name in ("small", second)])

  assert roll(chatml, agent)[0].success
  assert ("names two models: 'small' and 'judge'" in caplog.text) == (second == "judge")
