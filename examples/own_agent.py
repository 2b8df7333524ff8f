"""This trains an agent that uses OpenAI's client: agentrl launch --config=examples/own_agent.py"""

import json
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict
from openai import DefaultHttpxClient, OpenAI

from agentrl_jax import default_config

HTTP = DefaultHttpxClient()  # Episodes share it, since a new one is slow to load its certificates.
ITEM = {"type": "object", "properties": {"item": {"type": "string"}}}
FACTS = "price", "stock", "aisle"
TOOLS: Any = [{"type": "function", "function": {"name": x, "parameters": ITEM}} for x in FACTS]


def run(task: dict[str, Any], base_url: str, api_key: str) -> float:
  ask = OpenAI(base_url=base_url, api_key=api_key, http_client=HTTP).chat.completions.create
  messages: list[Any] = [{"role": "user", "content": task["question"]}]
  while True:
    messages.append(reply := ask(model="policy", messages=messages, tools=TOOLS).choices[0].message)
    if not reply.tool_calls:
      return float(reply.content == task["answer"])
    for call in reply.model_dump()["tool_calls"]:
      item = json.loads(call["function"]["arguments"]).get("item")
      found = task[call["function"]["name"]] if item == task["item"] else "not sold"
      messages.append({"role": "tool", "tool_call_id": call["id"], "content": found})


def get_config() -> ConfigDict:
  config, folder = default_config(), Path(__file__).with_name("agents")
  config.env.name, config.env.agent.run, config.env.instructions = "agent", run, False
  config.data.train, config.data.eval = str(folder / "train.csv"), str(folder / "eval.csv")
  config.cold_start.update(data=str(folder / "demonstrations.jsonl"), steps=150, batch_size=16)
  config.steps, config.model.layers, config.optimizer.learning_rate = 20, 2, 1e-3
  config.rollout.update(tasks=32, group_size=4, max_turns=2, max_tokens=48)
  config.learner.update(epochs=4, micro_batch_tokens=256)
  return config
