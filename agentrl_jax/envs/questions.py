"""This module asks questions from files or TFDS, which the policy may answer with any tools."""

import dataclasses
import functools
import re
from collections.abc import Mapping, Sequence
from typing import Any

from agentrl_jax.core.faults import verdict
from agentrl_jax.core.parts import nested
from agentrl_jax.core.plugins import name_of
from agentrl_jax.core.records import Task
from agentrl_jax.envs.checkers import CHECKER, CHECKERS, Checker, checker_for
from agentrl_jax.envs.tool_use import ToolEnvironment, ToolState, tools_for
from agentrl_jax.rewards import math_equal
from agentrl_jax.rewards.equality import same_answer
from agentrl_jax.tools import TOOLSET
from agentrl_jax.tools.tool_search import ToolSearch
from agentrl_jax.tools.toolbox import Tool, Toolbox

# GSM8K writes "48/2 = <<48/2=24>>24". The repeated result is left to the tool.
_ANNOTATION = re.compile(r"\$?<<([^<>=]*)=[^<>]*>>(?:-?[\d,]*\.?\d+(?!/))?")


@dataclasses.dataclass(eq=False)
class QuestionAnswering(ToolEnvironment):
  """This environment asks each task's `question`, and accepts any of its `answers`."""

  splits: Mapping[str, Sequence[Task]] = dataclasses.field(repr=False)
  toolset: Sequence[Tool] = TOOLSET.argument(default=())
  checker: Checker = CHECKER.argument(default=math_equal)  # noqa: RUF009
  syntax: str = "tags"
  instructions: bool = True
  shows_solutions: bool = False  # The gold is only a test, so the oracle answers with `solution`.
  checkers: Mapping[str, Checker] = CHECKERS.argument(default_factory=dict)
  # This replaces `shows_solutions` for the tasks of a `data_source` in `checkers`.
  shows_solutions_of: Mapping[str, bool] = dataclasses.field(default_factory=dict)
  tool_search: Any = nested(ToolSearch, "tools.find")  # noqa: RUF009

  def __post_init__(self) -> None:
    if self.tool_search:
      self.toolset, self.tool_search = self.tool_search.tools(self.toolset), None

  def tasks(self, split: str) -> Sequence[Task]:
    return self.splits[split]

  def question(self, task: Task) -> str:
    return task.data["question"]

  def tools(self, task: Task) -> Sequence[Tool]:
    return tools_for(task, self.toolset)

  def is_correct(self, task: Task, answer: str) -> bool:
    checker = checker_for(task, self.checker, self.checkers)
    return any(verdict(checker(answer, gold)) for gold in task.data["answers"])

  def same_answer(self, task: Task, first: str, second: str) -> bool:
    return same_answer(checker_for(task, self.checker, self.checkers), first, second)

  def gold(self, task: Task) -> str:
    return task.data["answers"][0]

  def supports(self, method: str) -> bool:
    if method == "fork":
      return not Toolbox(self.toolset).has_state
    has_tests = self.shows_solutions or any(self.shows_solutions_of.values())
    if method == "gold":
      return not has_tests
    if method == "oracle" and has_tests:
      return self._all_have_solutions
    return super().supports(method)

  @functools.cached_property
  def _all_have_solutions(self) -> bool:
    return all(task.data["solution"] for task in filter(self._is_tested, self.splits["train"]))

  def _is_tested(self, task: Task) -> bool:
    return self.shows_solutions_of.get(task.data.get("data_source", ""), self.shows_solutions)

  def fork(self, state: ToolState) -> ToolState:
    if state.toolbox.has_state:
      raise NotImplementedError("A tool that keeps state cannot be forked.")
    return state

  def oracle(self, state: ToolState) -> str:
    """This oracle follows the worked solution, and calls the calculator for each annotation."""
    solution, answer = state.task.data["solution"], self.gold(state.task)
    if self._is_tested(state.task):
      return self.write_answer(solution)
    if "calculator" not in map(name_of, self.toolset):
      solution = re.sub(r"<<[^<>]*>>", "", solution)
    parts = _ANNOTATION.split(solution)  # Texts and expressions alternate, with a text at each end.
    texts, expressions = parts[::2], parts[1::2]
    done = len(state.calls)
    if done < len(expressions):
      return texts[done] + self.write_call("calculator", expression=expressions[done])
    return f"{texts[-1]}\n" * bool(solution) + self.write_answer(answer)
