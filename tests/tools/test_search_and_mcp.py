import base64
import math
import random
import socket
import subprocess
import sys
import time

import pytest

from agentrl_jax import InputError
from agentrl_jax.envs import Task, check_environment
from agentrl_jax.records import IMAGE_MARK
from agentrl_jax.text.calls import Request
from agentrl_jax.tools import CorpusSearch, ToolUnavailableError, mcp_tools
from agentrl_jax.tools.toolbox import Toolbox
from tests import support
from tests.vision.test_records import A

SERVER = '''
import os, sys
from mcp.server.mcpserver import MCPServer

server = MCPServer("test", log_level="CRITICAL")

@server.tool(name="do-divide")
def divide(a: int, b: int) -> float:
  """Divides."""
  return a / b

@server.tool()
def variable(name: str) -> str:
  """Reads the environment."""
  return os.environ.get(name, "unset")

@server.tool()
def crash() -> str:
  """Dies."""
  os._exit(1)

server.run("streamable-http", port=int(sys.argv[1])) if sys.argv[1:] else server.run()
'''


# This one speaks JSON-RPC by hand, so that it can send whatever the specification allows.
BY_HAND = """
import json, os, sys

def tool(name, **more):
  return {"name": name, "inputSchema": {"type": "object"}, **more}

unreadable = {"type": "object", "properties": {"a": {"type": "word"}}}
PAGES = {
  None: {"tools": [tool("reply", title="Replies")], "nextCursor": ""},
  "": {"tools": [tool("unreadable", inputSchema=unreadable)], "nextCursor": "last"},
  "last": {"tools": [tool("task", execution={"taskSupport": "required"}), tool("process")]},
}
for request in map(json.loads, sys.stdin):
  method, params = request["method"], request.get("params") or {}
  reply = {"error": {"code": -32601, "message": "no such method"}}
  if method == "initialize":
    about = {"serverInfo": {"name": "a", "version": "1"}, "capabilities": {"tools": {}}}
    reply = {"result": {"protocolVersion": "2025-11-25", **about}}
  elif method == "tools/list":
    reply = {"result": PAGES[params.get("cursor")]}
  elif method == "tools/call":
    own = {"result": {"content": [{"type": "text", "text": str(os.getpid())}]}}
    reply = params.get("arguments") or own
  if "id" in request:
    print(json.dumps({"jsonrpc": "2.0", "id": request["id"], **reply}), flush=True)
"""


def test_search_ranks_as_the_bm25_formula_does(tmp_path):
  pytest.importorskip("bm25s", reason="needs the search extra")
  rng, words = random.Random(0), [f"w{n}" for n in range(30)]
  texts = [rng.choices(words, k=rng.randint(3, 40)) for _ in range(40)]
  rows = [{"id": n, "contents": f"{n}\n{' '.join(text)}"} for n, text in enumerate(texts)]
  search = CorpusSearch(support.write_rows(tmp_path / "corpus", rows))
  mean = sum(len(text) + 1 for text in texts) / len(texts)

  def bm25(query, text):
    total = 0
    for word in query:
      found, count = sum(word in other for other in texts), text.count(word)
      weight = math.log(1 + (len(texts) - found + 0.5) / (found + 0.5))
      total += weight * count / (count + 0.9 * (0.6 + 0.4 * (len(text) + 1) / mean))
    return total

  for query in (rng.sample(words, 3) for _ in range(10)):
    best = sorted(range(40), key=lambda n: -bm25(query, texts[n]))[:3]
    expected = [f"Doc {k}(Title: {n}) {' '.join(texts[n])}" for k, n in enumerate(best, 1)]
    assert search(", ".join(query).upper()).splitlines() == expected
  assert search("absent") == search("") == "nothing found"


@pytest.fixture
def server(tmp_path):
  pytest.importorskip("mcp", reason="needs the mcp extra")
  (tmp_path / "server.py").write_text(SERVER)
  return [sys.executable, str(tmp_path / "server.py")]


def check_calls(toolbox):
  arguments = [{"a": 1, "b": 4}, {"a": 1, "b": 0}, {"a": "one", "b": 1}]
  calls = toolbox.run_all([Request("do-divide", a) for a in arguments], concurrently=True)
  assert [call.status for call in calls] == ["ok", "failed", "bad_arguments"]
  assert calls[0].result == "0.25" and toolbox.schemas[0]["description"] == "Divides."
  with pytest.raises(ToolUnavailableError):
    toolbox.run(Request("crash", {}))


def test_mcp_over_stdio_from_a_config(server, tmp_path, monkeypatch):
  monkeypatch.setenv("PASSED", "yes")
  monkeypatch.setenv("KEPT", "no")
  files = (support.write_rows(tmp_path / s, [{"question": s, "answer": 1}]) for s in "ab")
  env, _ = support.environment(
    "smoke",
    "env.name=qa data.train={} data.eval={} env.qa.tools=mcp,calculator".format(*files)
    + f" 'tools.mcp.command={' '.join(server)}' tools.mcp.pass_env=PASSED",
  )
  check_environment(env)
  task = Task("", data={"question": ""})
  check_calls(env.reset(task)[0].toolbox)
  action = (
    '<variable>PASSED</variable><variable>KEPT</variable><do-divide>{"a":1,"b":1}</do-divide>'
  )
  [restarted] = support.played(env, task, action)[1]
  assert [call.result for call in restarted.calls] == ["yes", "unset", "1.0"]


def test_mcp_reads_every_page_and_every_kind_of_result(tmp_path, caplog):
  pytest.importorskip("mcp", reason="needs the mcp extra")
  (tmp_path / "server.py").write_text(BY_HAND)
  toolbox = Toolbox(mcp_tools(f"{sys.executable} {tmp_path / 'server.py'}"))
  described = [(schema["name"], schema["description"]) for schema in toolbox.schemas]
  assert described == [("reply", "Replies"), ("process", "")]
  assert "unreadable is left out" in caplog.text and "task is left out" in caplog.text

  def shown(*content, **more):
    return toolbox.run(Request("reply", {"result": {"content": list(content), **more}})).result

  def resource(**fields):
    return {"type": "resource", "resource": {"uri": "file:///a", **fields}}

  text = {"type": "text", "text": "one"}
  image = {"type": "image", "data": "aGk=", "mimeType": "image/png"}
  link = {"type": "resource_link", "uri": "file:///a", "name": "a", "description": "Notes"}
  assert shown(text, resource(text="two")) == "one\ntwo"
  assert shown(resource(blob="aGk=", mimeType="text/plain")) == "hi"
  assert shown(resource(blob="aGk=", mimeType="application/gzip")) == "[resource: file:///a]"
  assert shown(link, image, image | {"type": "audio"}) == "[a: file:///a] Notes\n[image]\n[audio]"
  assert shown(image, structuredContent={"n": "é"}) == '[image]\n{"n": "é"}'
  real = image | {"data": base64.b64encode(A.to_png()).decode()}
  content = [text, real, resource(blob=real["data"], mimeType="image/png")]
  call = toolbox.run(Request("reply", {"result": {"content": content}}))
  assert (call.result, call.images) == (f"one\n{IMAGE_MARK}\n{IMAGE_MARK}", (A, A))
  assert shown(text, structuredContent={"result": "one"}) == "one"
  assert shown() == shown(text | {"text": ""}) == ""
  assert shown(text, isError=True) == "Error: one"
  assert shown(structuredContent={"n": 1}, isError=True) == 'Error: {"n": 1}'

  process = toolbox.run(Request("process", {})).result
  assert (
    toolbox.run(Request("reply", {"error": {"code": -32602, "message": "no"}})).status == "failed"
  )
  for code in (-32603, -32002, 1):
    with pytest.raises(ToolUnavailableError, match="down"):
      toolbox.run(Request("reply", {"error": {"code": code, "message": "down"}}))
  assert toolbox.run(Request("process", {})).result == process  # The others' server lives on.


def test_mcp_over_http(server):
  with socket.create_server(("127.0.0.1", 0)) as reserved:
    port = reserved.getsockname()[1]
  process = subprocess.Popen([*server, str(port)])
  try:
    for _ in range(600):
      with socket.socket() as probe:
        if not probe.connect_ex(("127.0.0.1", port)):
          break
      time.sleep(0.1)
    check_calls(Toolbox(mcp_tools(url=f"http://127.0.0.1:{port}/mcp", seconds=10)))
  finally:
    process.kill()
    process.wait()
  with pytest.raises(InputError, match="Cannot reach the MCP server"):
    mcp_tools(command=f"{sys.executable} -c pass")
