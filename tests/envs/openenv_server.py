"""OpenEnv's own server, with small environments. It runs in the Python that has `openenv`.

It listens on loopback, and prints its port. Each environment is under a path of its own.
"""

import os
import random
import socket
import time

import fastapi
import fastmcp
import uvicorn
from openenv.core import env_server as openenv


class Guess(openenv.Action):
  number: int


class Hint(openenv.Observation):
  hint: str = ""
  secret: int = 0


class Base(openenv.Environment):
  SUPPORTS_CONCURRENT_SESSIONS = True
  state = openenv.State()


class Guessing(Base):
  """A wrong guess costs nothing. The guess -1 raises, and -2 is slow."""

  def reset(self, seed=None, split="train"):
    self.secret = random.Random(seed).randrange(10) + 10 * (split == "test")
    return Hint(hint=f"Guess, in {split}.", secret=self.secret)

  def step(self, action):
    if action.number == -1:
      raise ValueError("no negative numbers")
    time.sleep(action.number == -2)
    if action.number == self.secret:
      return Hint(hint="right", reward=1, done=True)
    return Hint(hint="higher" if action.number < self.secret else "lower", secret=self.secret)


class Say(openenv.Action):
  message: str


class Said(openenv.Observation):
  echo: str = ""


class Echo(Base):
  def reset(self):
    self.turns = 0
    return Said(echo="Speak.", metadata={"hidden": 1})

  def step(self, action):
    self.turns += 1
    return Said(echo=action.message, reward=0.1, done=self.turns == 10)


class Adding(openenv.MCPEnvironment):
  state = openenv.State()

  def __init__(self):
    tools = fastmcp.FastMCP("adding")

    @tools.tool
    def add(a: int, b: int) -> int:
      """Adds two numbers."""
      return a + b

    super().__init__(tools)

  def reset(self):
    return openenv.Observation()

  def _step_impl(self, action, **_):
    raise NotImplementedError


if __name__ == "__main__":
  os.environ.pop("ENABLE_WEB_INTERFACE", None)
  app = fastapi.FastAPI()
  for path, places in {"guess": 2, "copy": 2, "slow": 1}.items():
    app.mount(f"/{path}", openenv.create_app(Guessing, Guess, Hint, max_concurrent_envs=places))
  app.mount("/echo", openenv.create_app(Echo, Say, Said))
  calls = openenv.CallToolAction, openenv.CallToolObservation
  app.mount("/tools", openenv.create_app(Adding, *calls))
  listener = socket.create_server(("127.0.0.1", 0))
  print(listener.getsockname()[1], flush=True)
  uvicorn.Server(uvicorn.Config(app, log_level="error")).run([listener])
