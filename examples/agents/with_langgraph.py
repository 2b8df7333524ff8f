"""This is examples/own_agent.py's agent, written with LangGraph.

agentrl launch --config=examples/agents/with_langgraph.py
"""

from pathlib import Path
from typing import Any

from langchain_core.messages import HumanMessage
from langchain_core.tools import BaseTool, tool
from langchain_openai import ChatOpenAI
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode, tools_condition
from langsmith import tracing_context
from ml_collections import ConfigDict
from pydantic import SecretStr

from agentrl_jax import load_config


def tool_for(task: dict[str, Any], fact: str) -> BaseTool:
  @tool(fact)
  def look_up(item: str) -> str:
    """Looks up an item."""
    return task[fact] if item == task["item"] else "not sold"

  return look_up


def run(task: dict[str, Any], base_url: str, api_key: str) -> float:
  tools = [tool_for(task, fact) for fact in ("price", "stock", "aisle")]
  model = ChatOpenAI(model="policy", base_url=base_url, api_key=SecretStr(api_key))
  caller = model.bind_tools(tools)
  graph = StateGraph(MessagesState)
  graph.add_node("model", lambda state: {"messages": [caller.invoke(state["messages"])]})
  graph.add_node("tools", ToolNode(tools))
  graph.add_edge(START, "model").add_edge("tools", "model")
  graph.add_conditional_edges("model", tools_condition)
  with tracing_context(enabled=False):  # With LANGSMITH_TRACING set, each run would be uploaded.
    final = graph.compile().invoke({"messages": [HumanMessage(task["question"])]})
  return float(final["messages"][-1].content == task["answer"])


def get_config() -> ConfigDict:
  config = load_config(Path(__file__).parents[1] / "own_agent.py")
  config.env.agent.run = run
  return config
