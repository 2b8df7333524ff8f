"""A taskset for verifiers, with a tool that every episode shares if `calculator` is set."""

import itertools

import verifiers.v1 as vf

__all__ = ["Sums"]


class Calculator(vf.Toolset[vf.SharedToolsetConfig]):
  TOOL_PREFIX = "calculator"

  @vf.tool
  def add(self, a: int, b: int) -> int:
    """Adds two numbers."""
    return a + b


class Data(vf.TaskData):
  total: int


class Sum(vf.Task[Data]):
  @vf.reward(weight=2)
  async def answer(self, trace):
    if trace.last_reply == "raise":
      raise ValueError("cannot grade")
    return float(trace.last_reply == str(self.data.total))

  @vf.reward(weight=-0.25)
  async def turns(self, trace):
    return trace.num_turns


class Config(vf.TasksetConfig):
  start: int = 0
  calculator: bool = False


class Sums(vf.Taskset[Sum, Config]):
  INFINITE = True

  def load(self):
    for n in itertools.count(self.config.start):
      yield Sum(Data(system_prompt="Add.", prompt=f"{n} + 1?", total=n + 1), self.config.task)

  @classmethod
  def toolsets(cls, config):
    return [Calculator(vf.SharedToolsetConfig())] * config.calculator


if __name__ == "__main__":
  Calculator.run()
