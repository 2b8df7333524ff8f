"""An agent trains through the real loop, and gives what the same task does as an Environment."""

import json
from pathlib import Path

import pytest

import agentrl_jax
from agentrl_jax import InputError, cli
from agentrl_jax.envs import Environment, Feedback, TurnLimits, check_environment
from agentrl_jax.envs.tool_use import HOW_TO_ANSWER
from agentrl_jax.rollout.runner import EpisodeSpec
from agentrl_jax.text.calls import SYNTAXES
from agentrl_jax.text.chat import SCRATCH_SPECIALS, scratch_chat
from agentrl_jax.text.native_calls import resolve_syntax, syntax_named
from agentrl_jax.text.tokenizer import train_sentencepiece
from agentrl_jax.tools.toolbox import Toolbox
from examples.agents import make_data
from tests import support
from tests.agent.support import BUDGETS, ask, post, result, roll, user
from tests.text.test_thinking import NATIVE, TASK, TOOLS, chat_of, echo, questions

EXAMPLES = Path(__file__).parents[2] / "examples"
DATA = EXAMPLES / "agents"
FACTS = "price", "stock", "aisle"
SHOP = Toolbox([echo]).schemas[0] | {"parameters": {"properties": {"item": {"type": "string"}}}}
SHOP_TOOLS = [{"type": "function", "function": SHOP | {"name": name}} for name in FACTS]
SMALL = "steps=2 rollout.tasks=4 rollout.group_size=4 eval.tasks=8 learner.micro_batch_tokens=256"
RUNS = []


def whole_runs(test):
  return pytest.mark.slow(pytest.mark.ci(test))


def clerk(task, url, key):
  """This is the examples' agent, without a library."""
  RUNS.append(task.id)
  messages = [user(task["question"])]
  while calls := (reply := ask(url, key, messages, tools=SHOP_TOOLS)).get("tool_calls"):
    messages.append(reply)
    for call in calls:
      is_sold = json.loads(call["function"]["arguments"]).get("item") == task["item"]
      found = task[call["function"]["name"]] if is_sold else "not sold"
      messages.append(result(call, 0) | {"content": found})
  return float(reply["content"] == task["answer"])


class Shop(Environment):
  """This is the same task, with the seeds that an agent's turns have."""

  def reset(self, task):
    return task.data, task.data["question"]

  def turn_limits(self, row):
    return TurnLimits(tuple(f"</{name}>" for name in (*FACTS, "answer")), any_order=True)

  def step(self, row, action, rng):
    calls = SYNTAXES["tags"].parse(action, [tool["function"] for tool in SHOP_TOOLS])
    if not calls or any(call.problem or call.name not in FACTS for call in calls):
      won = action == row["answer"]
      return row, Feedback(reward=float(won), done=True, success=won)
    found = [row[x.name] if x.arguments.get("item") == row["item"] else "not sold" for x in calls]
    return row, Feedback(SYNTAXES["tags"].write_results(found), inline=True)


def configured(overrides="", config=None):
  if not config:
    config = agentrl_jax.default_config()
    config.env.name, config.env.agent.run, config.env.instructions = "agent", clerk, False
    config.data.train, config.data.eval = str(DATA / "train.csv"), str(DATA / "eval.csv")
  return support.overridden(config, f"log.progress=false rollout.max_turns=2 {SMALL} {overrides}")


@pytest.mark.parametrize("form", ["scratch", "tags", "hermes", "fenced", *NATIVE])
def test_an_agent_has_the_tokens_and_the_rewards_of_the_same_environment(chatml, tmp_path, form):
  chat, syntax = chatml, form
  if form == "scratch":
    chat, syntax = scratch_chat(train_sentencepiece(["<echo> a"], 400, SCRATCH_SPECIALS)), "tags"
  elif form in NATIVE:
    syntax = resolve_syntax("auto", chat := chat_of(tmp_path, form))
  env, calls = questions(syntax), syntax_named(syntax)
  written = [calls.write_call("echo", {"text": text}) for text in "abc"]
  replies = [calls.write_reply("", written[:1]), calls.write_reply("", written[1:])]
  replies = [text + "\n```output" * (syntax == "fenced") for text in replies]
  replies.append(env.write_answer(TASK.data["answers"][0]))

  def script(context, rng):
    text = chat.continuation(context.tokens, replies[len(context.path()) // 2])
    return chat.encode(text) + [chat.end_token] * (not text.endswith(env.stop_strings))

  def agent(task, url, key):
    messages = [{"role": "system", "content": HOW_TO_ANSWER}, user(task["question"])]
    while (reply := ask(url, key, messages, tools=TOOLS)).get("tool_calls"):
      messages.append(reply)
      for call in reply["tool_calls"]:
        text = echo(**json.loads(call["function"]["arguments"]))
        messages.append(result(call, 0) | {"content": text})
    return {"correct": float(task["answers"][0] in reply["content"])}

  limits = {"max_tokens": 9000, "max_turn_tokens": 900, "max_observation_tokens": 900}
  [direct] = roll(chat, None, script, data=[TASK.data], budgets=limits, env=env)
  [served] = roll(chat, agent, script, data=[TASK.data], budgets=limits, syntax=syntax)
  assert len(direct.turns) == 3 and direct.reward == 1
  assert (served.reward_parts, served.calls) == (direct.reward_parts, direct.calls)
  for ours, theirs in zip(served.turns, direct.turns, strict=True):
    assert [x.tokens for x in ours.action.path()] == [x.tokens for x in theirs.action.path()]


@pytest.mark.parametrize(
  ("overrides", "message"),
  [
    ("env.agent.command=true", "either env.agent.run"),
    ("env.agent.run=", "either env.agent.run"),
    ("env.agent.run=json:loads", r"must be a function of \(task, base_url, api_key\)"),
    ("data.eval=", "data.eval is needed"),
    ("method=arpo", "`fork` method"),
    ("prm.name=math_shepherd", "`fork` method"),
    ("cold_start.steps=1", "An agent has no oracle"),
  ],
)
def test_what_cannot_work_is_refused_before_the_agent_runs(tmp_path, overrides, message):
  RUNS.clear()
  with pytest.raises(InputError, match=message):
    agentrl_jax.train(configured(overrides), tmp_path)
  assert not RUNS


def test_a_task_is_its_row_and_neither_a_tokenizer_nor_a_check_replays_it(tmp_path):
  rows = [{"question": " Why? ", "context": "So.", "n": [n], "id": f"t{n}"} for n in range(50)]
  seen, config = [], configured(f"data.train={support.write_rows(tmp_path / 'a.jsonl', rows)}")
  config.data.eval = support.write_rows(tmp_path / "b.jsonl", [{"goal": "x"}])

  def agent(task, url, key):
    seen.append(json.dumps(task))
    task.get("n", []).clear()
    return ask(url, key, [user("?")])

  config.env.agent.run = agent
  env = (parts := support.parts_of(config)).build_environment()
  assert "t49" in support.demonstrator_of(parts, env).tokenizer_text(show=False) and not seen
  assert check_environment(env) == ["the splits share no task", "the agent calls the model"]
  for _ in range(2):
    env.close(env.reset(env.tasks("train")[7])[0])
  assert list(map(json.loads, seen)) == [{"goal": "x"}, rows[7], rows[7]]
  assert not env.supports("gold")


def test_a_demonstration_has_the_tokens_of_the_same_episode(chatml):
  config = configured(f"cold_start.steps=1 cold_start.data={DATA / 'demonstrations.jsonl'}")
  env = (parts := support.parts_of(config)).build_environment()
  shown = support.demonstrator_of(parts, env).episodes(1, EpisodeSpec(env, chatml, BUDGETS))[0]
  [row] = (x.data for x in env.tasks("train") if x.data["question"] == shown.prompt[0].content)

  def script(context, rng):
    text = shown.turns[len(context.path()) // 2].text
    return chatml.encode(text) + [chatml.end_token] * (not text.endswith(">"))

  [played] = roll(chatml, clerk, script, data=[row], instructions=False)
  assert played.turns[1].action.all_tokens() == shown.turns[1].action.all_tokens()


def test_a_person_can_play_the_model():
  env = support.parts_of(configured()).build_environment()
  row = (task := env.tasks("eval")[0]).data
  [fact] = (name for name in FACTS if row[name] == row["answer"])
  state, feedbacks = support.played(env, task, f"<{fact}> {row['item']} </{fact}>", row["answer"])
  env.close(state)
  assert feedbacks[0].observation == row["answer"] and feedbacks[1].success


def test_the_examples_data_is_what_its_script_writes(tmp_path):
  make_data.write(tmp_path)
  for name in ("train.csv", "eval.csv", "demonstrations.jsonl"):
    assert (tmp_path / name).read_text() == (DATA / name).read_text()


@pytest.fixture(scope="module")
def start(tmp_path_factory):
  """This run has only a cold start, from which the others go on."""
  model = "model.layers=1 model.width=32 model.mlp_width=64 cold_start.learning_rate=2e-2"
  data = f"cold_start.data={DATA / 'demonstrations.jsonl'} cold_start.steps=150"
  RUNS.clear()
  folder = tmp_path_factory.mktemp("start")
  agentrl_jax.train(configured(f"steps=0 eval.temperature=0 {model} {data}"), folder)
  assert len(RUNS) == 1 + 8  # One trial, and the held-out tasks.
  return folder


def trained(config, folder):
  summary = agentrl_jax.train(config, folder)
  rows = support.read_rows(folder / "metrics.jsonl")
  assert not any(row["failed_episodes"] for row in rows)
  assert all(row["logprob_gap"] < 1e-4 for row in rows if "logprob_gap" in row)
  assert any(row.get("grad_norm") for row in rows)
  return summary["params_sha256"], rows


@whole_runs
def test_an_agent_has_the_gradient_of_the_same_environment_and_resumes(start, tmp_path, capsys):
  weights, rows = trained(configured(f"model.source={start}"), tmp_path / "agent")
  direct = configured(f"model.source={start}")
  direct.env.name, direct.env.agent.run, direct.env.instructions = Shop, "", None
  their_weights, their_rows = trained(direct, tmp_path / "environment")
  assert [row["grad_norm"] for row in rows] == [row["grad_norm"] for row in their_rows]
  assert weights == their_weights

  agentrl_jax.train(configured(f"model.source={start} steps=1"), tmp_path / "resumed")
  assert trained(configured(f"model.source={start}"), tmp_path / "resumed")[0] == weights
  capsys.readouterr()
  assert cli.main(["eval", str(tmp_path / "agent"), "--samples=1", "--json"]) == 0
  logged = support.read_rows(tmp_path / "agent" / "evaluations.jsonl")[-1]["success"]
  assert json.loads(capsys.readouterr().out)["success"] == logged


@whole_runs
@pytest.mark.parametrize(
  ("example", "library"),
  [
    ("own_agent.py", "openai"),
    ("agents/with_openai_agents.py", "agents"),
    ("agents/with_langgraph.py", "langgraph"),
  ],
)
def test_each_example_trains_as_the_plain_agent_does(start, tmp_path, example, library):
  pytest.importorskip(library, reason="needs the agents extra")
  overrides = f"model.source={start} steps=1 cold_start.steps=0 cold_start.data="
  config, plain = (configured(overrides, agentrl_jax.load_config(EXAMPLES / example)) for _ in "ab")
  plain.env.agent.run = clerk
  assert trained(config, tmp_path / "example")[0] == trained(plain, tmp_path / "plain")[0]


def two_opinions(task, url, key):
  """It samples two first replies and follows up both, so its turns form a tree."""
  messages, answers = [user(task["question"])], []
  for choice in post(url, key, messages, tools=SHOP_TOOLS, n=2)["choices"]:
    if calls := choice["message"].get("tool_calls"):
      found = result(calls[0], 0) | {"content": task[calls[0]["function"]["name"]]}
      answers.append(ask(url, key, [*messages, choice["message"], found], tools=SHOP_TOOLS))
  return float(any(answer["content"] == task["answer"] for answer in answers))


@pytest.mark.slow
@pytest.mark.parametrize(
  "method",
  ["method=ppo", "method=gigpo", "prm.name=rudder", "prm.name=linear_probe", "method=igpo"],
)
def test_methods_and_prms_train_on_trees(start, tmp_path, method):
  config = configured(f"model.source={start} rollout.max_turns=4 log.episodes_every=1 {method}")
  config.env.agent.run = two_opinions
  assert trained(config, tmp_path)[1][0]["turns"] > 3
  assert "the next turn goes on from turn 1<" in (tmp_path / "report.html").read_text()


@pytest.mark.slow
def test_partial_rollouts_run_their_agents_again_to_resume(start, tmp_path):
  common = f"model.source={start} rollout.partial_tasks=4 rollout.slots=8"
  whole = trained(configured(f"{common} steps=3"), tmp_path / "whole")[0]
  agentrl_jax.train(configured(f"{common} steps=1"), tmp_path / "resumed")
  assert trained(configured(f"{common} steps=3"), tmp_path / "resumed")[0] == whole


@pytest.mark.slow
def test_the_example_learns(tmp_path):
  pytest.importorskip("openai", reason="needs the agents extra")
  summary = agentrl_jax.train(agentrl_jax.load_config(EXAMPLES / "own_agent.py"), tmp_path)
  assert summary["success_after"] >= summary["success_before"] + 0.2
