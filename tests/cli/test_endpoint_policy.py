"""These tests run `agentrl eval` against a stand-in for a chat endpoint, on loopback."""

import json
import random
import re
import subprocess
import sys
import threading
from http import HTTPStatus

import pytest

import agentrl_jax
from agentrl_jax import cli
from agentrl_jax.core.records import Feedback, Message
from agentrl_jax.data.conversations import read_conversations
from agentrl_jax.envs import Environment
from agentrl_jax.inference.remote.format import RemoteFormat, spread
from agentrl_jax.rollout.demonstrations import demonstrate
from agentrl_jax.text.calls import SYNTAXES
from agentrl_jax.text.native_calls import syntax_named
from agentrl_jax.tools.http import Server
from tests import support

KEY = "sk-not-a-real-key"
SETTINGS = "log.progress=false env.instructions=true rollout.max_tokens=999"


def completion(content, tokens=5, reason="stop", **fields):
  choice = {"message": {"role": "assistant", "content": content, **fields}, "finish_reason": reason}
  return {"choices": [choice], "usage": {"completion_tokens": tokens} if tokens else None}


def next_move(body):
  """This returns the query or the answer that solves a question of one hop."""
  question, *later = (m["content"] for m in body["messages"] if m["role"] in ("user", "tool"))
  relation, name = re.match(r"who is the (\w+) of (\w+)", question).groups()
  found = later and re.sub(r"<.*?>|```(output)?", "", later[-1]).strip()
  return f"{name} {relation}", found and f"<answer> {found} </answer>"


def teacher(syntax="tags", after=""):
  def answer(route, body):
    query, final = next_move(body)
    if final or "tools" not in body:
      return completion(final or SYNTAXES[syntax].write_call("search", {"query": query}) + after)
    function = {"name": "search", "arguments": json.dumps({"query": query})}
    calls = [{"id": "id_7", "type": "function", "function": function, "signature": "abc"}]
    return completion(None, reason="tool_calls", tool_calls=calls)

  return answer


@pytest.fixture
def play(serve, capsys, monkeypatch):
  """This evaluates a stand-in, and returns the summary or the error. It records the `bodies`."""
  monkeypatch.setenv("JAX_PLATFORMS", "cpu")

  def run(answer, *flags, settings="", tasks=2, samples=1):
    run.bodies = []
    url = serve(lambda route, body: run.bodies.append(body) or answer(route, body))
    overrides = [f"--config.{each}" for each in f"{SETTINGS} {settings}".split()]
    sizes = [f"--tasks={tasks}", f"--samples={samples}", "--json"]
    status = cli.main(
      ["eval", f"{url}/v1", "--config=smoke", "--model=m", *sizes, *overrides, *flags]
    )
    out, err = capsys.readouterr()
    assert KEY not in out + err
    return err if status else json.loads(out)

  return run


def test_a_servers_model_plays_several_episodes_at_once_and_gets_the_usual_statistics(play):
  together, routes = threading.Barrier(3, timeout=30), set()

  def answer(route, body):
    routes.add(route)
    together.wait()
    return teacher()(route, body)

  flags = "--concurrency=3", "--top-p=0.5", '--extra-body={"temperature": null, "effort": "low"}'
  summary = play(answer, *flags, tasks=3, samples=2)
  expected = {"success": 1, "episodes": 6, "turns": 2, "tool_calls": 1, "sampled_tokens": 10}
  assert summary == summary | expected | {"model": "m"} and routes == {"/v1/chat/completions"}
  assert len({body.pop("seed") for body in play.bodies}) == 12
  messages = play.bodies[-1].pop("messages")
  assert [message["role"] for message in messages] == ["system", "user", "assistant", "user"]
  assert re.fullmatch(r" <result> \w+ </result>", messages[-1]["content"])
  assert play.bodies[-1] == {
    "model": "m",
    "max_completion_tokens": 32,
    "top_p": 0.5,
    "effort": "low",
  }


def test_an_inline_result_continues_a_reply_that_the_model_has_not_ended(play, caplog):
  def answer(route, body):
    return completion(["<search> x </search>", "Hm.", "<answer> x </answer>"][len(play.bodies) - 1])

  play(answer, "--inline", tasks=1)
  assert [body.get("continue_final_message") for body in play.bodies] == [None, True, None]
  *_, reply, complaint = play.bodies[2]["messages"]
  assert re.fullmatch(r"<search> x </search> <result> .* </result>Hm\.", reply["content"])
  assert complaint["role"] == "user" and "--inline" not in caplog.text
  play(answer, tasks=1)
  assert "add --inline" in caplog.text


@pytest.mark.parametrize(
  "shape",
  [
    lambda thought, text: completion(text, 30, "length", reasoning_content=thought),
    lambda thought, text: completion(f"<think>{thought}</think>{text}", 30),
    lambda thought, text: completion([{"type": "text", "text": f"{thought}</think>{text}"}], 0),
  ],
  ids=["in a field", "in tags", "opened by the template"],
)
def test_a_reply_is_cut_after_the_first_stop_string_outside_its_thought(play, shape):
  def answer(route, body):
    query, final = next_move(body)
    invented = f"<search> {query} </search> <result> é </result> <answer> nobody </answer>"
    return shape("Is it <answer> x </answer>?", final or invented)

  summary = play(answer, tasks=1)
  assert (summary["success"], summary["tool_calls"]) == (1, 1) and summary["sampled_tokens"] < 60
  assert play.bodies[1]["messages"][2]["content"].endswith("</search>")


def test_the_servers_own_tool_calls_are_run_and_sent_back_as_they_came(play):
  assert play(teacher(), settings="env.syntax=auto", tasks=1)["success"] == 1
  [tool], (system, _, reply, result) = play.bodies[1]["tools"], play.bodies[1]["messages"]
  assert tool["function"]["name"] == "search" and "search" not in system["content"]
  assert reply["tool_calls"][0]["signature"] == "abc"
  assert (result["role"], result["tool_call_id"]) == ("tool", "id_7")


def test_a_malformed_call_is_the_models_mistake_and_goes_back_as_text(play):
  call = {"id": "1", "function": {"name": "search", "arguments": '{"query": '}}
  settings = "env.syntax=auto rollout.max_turns=2"
  summary = play(lambda *_: completion("", tool_calls=[call]), settings=settings, tasks=1)
  assert (summary["success"], summary["failed_episodes"]) == (0, 0)
  *_, reply, result = play.bodies[1]["messages"]
  assert "tool_calls" not in reply and '{"query": ' in reply["content"]
  assert result["role"] == "user" and "invalid JSON" in result["content"]


@pytest.mark.parametrize(
  ("reply", "tokens"),
  [
    (completion("Let me see", 32, "length"), 32),
    (completion("So, " * 99 + "<answer> x </answer>", 10**12), 32),
    ((400, {}, {"error": {"code": "context_length_exceeded"}}), 1),
  ],
  ids=["cut by the server", "over the budget", "too long for the server"],
)
def test_running_out_of_tokens_counts_against_the_model(play, caplog, reply, tokens):
  summary = play(lambda *_: reply)
  assert summary == summary | {"episodes": 2, "success": 0, "turns": 1, "sampled_tokens": tokens}
  assert summary["majority_vote"] is None and "2 of 2 episodes ran out" in caplog.text


def test_an_outage_is_retried_and_then_left_out_of_the_score(play):
  failures = [HTTPStatus.SERVICE_UNAVAILABLE] * 2

  def answer(route, body):
    if len(play.bodies) > 6:
      return {"choices": []}
    return failures.pop() if failures else teacher()(route, body)

  summary = play(answer, "--concurrency=1", tasks=3)
  assert summary == summary | {"success": 1, "episodes": 2, "failed_episodes": 1}


def test_a_key_goes_only_where_it_is_named_for_and_is_never_shown(play, serve, monkeypatch, caplog):
  monkeypatch.setenv("OPENAI_API_KEY", KEY)
  flag = "--key-variable=OPENAI_API_KEY"
  assert play(teacher())["success"] == 1 and "Authorization" not in serve.headers
  error = play(lambda *_: (401, {}, f"{KEY} is wrong"), flag, "--concurrency=2", tasks=99)
  assert serve.headers["Authorization"] == f"Bearer {KEY}" and len(play.bodies) < 12
  assert "*** is wrong" in error and "--key-variable" in error
  strays = []
  elsewhere = serve(lambda *request: strays.append(request))
  assert "307" in play(lambda *_: (307, {"Location": elsewhere}, b""), flag)
  assert "must name" in play(teacher(), f"--key-variable={KEY}")
  monkeypatch.setenv("http_proxy", elsewhere)
  monkeypatch.setenv("no_proxy", "")
  assert "no_proxy" in play(teacher(), flag) and not strays and KEY not in caplog.text


@pytest.mark.parametrize(
  ("arguments", "message"),
  [
    ("URL --config=smoke", "needs --model"),
    ("URL --model=m", "and --config"),
    ("URL --config=smoke --model=m --search=beam", "need a run's weights"),
    ("URL?key=x --config=smoke --model=m", "no query"),
    ("run --model=m", "are for a server"),
    ("run --keep-unsuccessful", "Add --demonstrations"),
    ("run --demonstrations=new.csv", "must end in .jsonl"),
    ("run --demonstrations=old.jsonl", "exists"),
    ("run --demonstrations=old.jsonl/new.jsonl", "Cannot write"),
  ],
)
def test_wrong_flags_are_explained(arguments, message, serve, tmp_path, monkeypatch, capsys):
  monkeypatch.chdir(tmp_path)
  (tmp_path / "old.jsonl").touch()
  url = serve(lambda *_: HTTPStatus.BAD_REQUEST)
  assert cli.main(["eval", *arguments.replace("URL", url).split()]) == 2
  assert message in capsys.readouterr().err


@pytest.mark.parametrize("syntax", ["tags", "hermes", "fenced", "auto"])
def test_demonstrations_are_read_back_as_the_oracle_would_have_played(play, tmp_path, syntax):
  answer = teacher(syntax, "\n```output\nnobody\n```" * (syntax == "fenced"))
  path = tmp_path / "new" / "teacher.jsonl"
  summary = play(answer, f"--demonstrations={path}", settings=f"env.syntax={syntax}")
  assert (summary["split"], summary["demonstrations"]) == ("train", 2)
  parts = support.parts_of(support.smoke(f"{SETTINGS} env.syntax={syntax}"))
  env = parts.build_environment(resolve=lambda name: name.replace("auto", "native hermes"))
  read = read_conversations(str(path), syntax_named(env.syntax))
  for conversation, task in zip(read, env.tasks("train")[:2], strict=True):
    oracle = demonstrate(env, task, lambda state, _: env.oracle(state), random.Random(0), 8)
    assert conversation.prompt == oracle.prompt
    ours, theirs = (
      [(text, x.observation, x.inline, x.role) for text, x in each.exchanges]
      for each in (conversation, oracle)
    )
    assert ours == theirs


class Forgetful(Environment):
  """Its second context shows the first reply again, and only the first task can be won."""

  def reset(self, task):
    return (0, task.id), "Begin."

  def step(self, state, action, rng):
    (turn, name), shown = state, [Message("user", "Again."), Message("assistant", action)]
    context = (*shown, Message("user", "Go on.")) if turn == 0 else None
    feedback = Feedback("Seen.", done=turn == 2, success=name == "train-0", context=context)
    return (turn + 1, name), feedback


def test_each_context_is_a_row_and_only_successes_are_kept_unless_all_are_asked_for(play, tmp_path):
  def written(name, *flags):
    overrides = [f"--config.env.name={__name__}:Forgetful", "--config.env.instructions=None"]
    flags = f"--demonstrations={tmp_path / name}", *overrides, *flags
    play(lambda route, body: completion(f"{len(body['messages'])}"), *flags)
    return read_conversations(str(tmp_path / name), SYNTAXES["tags"])

  first, second = written("good.jsonl")
  assert [text for text, _ in first.exchanges] == ["1"] and not first.untrained
  assert [text for text, _ in second.exchanges] == ["1", "3", "5"] and second.untrained == {0}
  assert len(written("all.jsonl", "--keep-unsuccessful")) == 4


def agent(task, base_url, api_key):
  """It runs one tool call, goes on from there in two ways, and then rewrites its history."""
  server = Server("url", base_url, 60, secret=api_key)
  parameters = {"type": "object", "properties": {"query": {"type": "string"}}}
  tools = [{"function": {"name": "search", "description": "Finds.", "parameters": parameters}}]

  def ask(*messages):
    body = {"messages": messages, "tools": tools}
    return server.post("/chat/completions", body, lambda reply: reply["choices"][0]["message"])

  reply = ask(question := {"role": "user", "content": task["question"]})
  result = {"role": "tool", "tool_call_id": reply["tool_calls"][0]["id"]}
  answers = [ask(question, reply, result | {"content": name})["content"] for name in ("bo", "cy")]
  question["content"] += " Be brief."
  answers.append(ask(question, reply, result | {"content": "di"})["content"])
  return float(answers == [f"<answer> {name} </answer>" for name in ("bo", "cy", "di")])


@pytest.mark.parametrize("syntax", ["tags", "auto"])
def test_an_agents_calls_are_passed_on_and_each_branch_is_a_row(play, tmp_path, syntax):
  pytest.importorskip("aiohttp", reason="needs the serve extra")
  data = support.write_rows(tmp_path / "tasks.jsonl", [{"question": "who is the boss of ada ?"}])
  settings = f"env.name=agent env.agent.run={__name__}:agent data.train={data} data.eval={data}"
  path, settings = tmp_path / "teacher.jsonl", f"{settings} env.syntax={syntax}"
  summary = play(teacher(), f"--demonstrations={path}", settings=settings, tasks=1)
  assert (summary["success"], summary["turns"]) == (1, 4)
  roles = [[message["role"] for message in body["messages"][-3:]] for body in play.bodies[1:]]
  assert roles == [["user", "assistant", "user" if syntax == "tags" else "tool"]] * 3
  read = read_conversations(str(path), SYNTAXES["tags"])
  assert [each.untrained for each in read] == [set(), {0}, {0}]
  assert [each.exchanges[0][1].observation.split()[1] for each in read] == ["bo", "cy", "di"]
  for each in read:
    assert each.exchanges[0][0] == "<search> ada boss </search>" and each.exchanges[0][1].inline
    assert "<search> query </search>: Finds." in each.prompt[0].content


@pytest.mark.slow
@pytest.mark.ci
def test_a_served_run_plays_as_it_does_locally_and_a_cold_start_reads_its_episodes(
  tmp_path, capsys, monkeypatch
):
  pytest.importorskip("aiohttp", reason="needs the serve extra")
  monkeypatch.setenv("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")
  monkeypatch.setenv("AGENTRL_API_KEY", KEY)
  agentrl_jax.train(support.smoke("steps=0"), run := tmp_path / "run")

  def episodes(name, *arguments):
    flags = "--tasks=8 --samples=1 --temperature=0 --keep-unsuccessful --json".split()
    capsys.readouterr()
    assert cli.main(["eval", *arguments, *flags, f"--demonstrations={tmp_path / name}"]) == 0
    return json.loads(capsys.readouterr().out), support.read_rows(tmp_path / name)

  program = "import sys; from agentrl_jax.cli import main; sys.exit(main())"
  command = [sys.executable, "-c", program, "serve", str(run), "--port=0", "--slots=4"]
  with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
    try:
      url = re.search(r"http://127\.0\.0\.1:\d+/v1", server.stdout.readline())[0]
      flags = "--config=smoke", "--model=run", "--inline", "--key-variable=AGENTRL_API_KEY"
      served, rows = episodes("served.jsonl", url, *flags)
    finally:
      server.terminate()
  local, expected = episodes("local.jsonl", str(run))
  assert rows == expected and served["success"] == local["success"] > 0.5
  assert served["sampled_tokens"] == local["sampled_tokens"]
  student = support.smoke(f"steps=0 cold_start.data={tmp_path}/served.jsonl")
  parts = support.parts_of(student)
  shown = support.demonstrator_of(parts, parts.build_environment()).conversations(1, 8)
  assert {each.prompt[0].content for each in shown} == {x["messages"][0]["content"] for x in rows}


def test_messages_and_replies_survive_being_tokens():
  chat, text = RemoteFormat(), "\0a  é\n\n<|end|> 12345 🙂\\"
  call = {"name": "f", "arguments": {"x": text}}
  messages = [Message("system", "", tools=({"name": "f"},)), Message("user", text)]
  messages += [Message("assistant", "", (call,), text), Message("tool", text)]
  assert chat.messages(chat.prompt(messages)) == messages
  for count in 1, 7, 99:
    assert chat.decode(tokens := spread(text, count, 99)) == text and len(tokens) == count
