"""A trainer that writes a run directory at once, from made-up scores."""

import json
import os
import signal
import time

from agentrl_jax.core.errors import DivergedError, StoppedError


def write_run(workdir, config, values, finished=True):
  """`values` are the held-out successes at steps 0, 1 and so on."""
  workdir.mkdir(parents=True, exist_ok=True)
  spent = {"spent/episodes": 10, "spent/tokens": 70, "spent/tool_calls": 0}
  rows = [{"step": step, "success": value, "reward": value} for step, value in enumerate(values)]
  (workdir / "config.json").write_text(json.dumps({"format_version": 1, **config}))
  for name, lines in (("evaluations", rows), ("metrics", [row | spent for row in rows[1:]])):
    (workdir / f"{name}.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
  for name in ("summary.json", "report.html") if finished else ():
    (workdir / name).write_text("{}")
  return workdir


def run(config, workdir, cold_starts, identity, scores_only):
  """Success grows by the learning rate each step. A file `fault` in the run asks for one.

  With `loss.kl_coef`, it grows fastest when the rate equals that, and diverges above 16 times that.
  """
  with (cold_starts.parent / "calls").open("a") as calls:
    print(os.getpid(), workdir, file=calls)
  match (workdir / "fault").exists() and (workdir / "fault").read_text():
    case "raise":
      raise ZeroDivisionError("<b>oops</b>")
    case "die":
      os.kill(os.getpid(), signal.SIGKILL)
    case "hang":
      time.sleep(600)
    case "outage":
      raise StoppedError("the server is down")
  rate = config.optimizer.learning_rate
  if best := config.loss.kl_coef:
    if rate > 16 * best:
      raise DivergedError("the gradient was not finite")
    rate = 0.1 * min(rate, best) / max(rate, best) / config.learner.epochs
  values = [config.seed / 100 + rate * step for step in range(config.steps + 1)]
  write_run(workdir, identity.recorded, values)
