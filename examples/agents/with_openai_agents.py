"""This is examples/own_agent.py's agent, written with openai-agents.

agentrl launch --config=examples/agents/with_openai_agents.py
"""

from pathlib import Path
from typing import Any

from agents import Agent, OpenAIChatCompletionsModel, RunConfig, Runner, Tool, function_tool
from ml_collections import ConfigDict
from openai import AsyncOpenAI

from agentrl_jax import load_config


def tool_for(task: dict[str, Any], fact: str) -> Tool:
  @function_tool(name_override=fact)
  def look_up(item: str) -> str:
    return task[fact] if item == task["item"] else "not sold"

  return look_up


async def run(task: dict[str, Any], base_url: str, api_key: str) -> float:
  async with AsyncOpenAI(base_url=base_url, api_key=api_key) as client:
    tools = [tool_for(task, fact) for fact in ("price", "stock", "aisle")]
    agent = Agent("clerk", model=OpenAIChatCompletionsModel("policy", client), tools=tools)
    # By default the library uploads a trace of each run.
    result = await Runner.run(agent, task["question"], run_config=RunConfig(tracing_disabled=True))
  return float(result.final_output == task["answer"])


def get_config() -> ConfigDict:
  config = load_config(Path(__file__).parents[1] / "own_agent.py")
  config.env.agent.run = run
  config.env.agent.error_reward = 0.0  # The library raises on a call to a tool that it lacks.
  return config
