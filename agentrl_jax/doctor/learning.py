"""This module makes a short run, through `train`, that must learn."""

import random
import tempfile

from agentrl_jax.config import loading
from agentrl_jax.distributed.interrupts import Interrupted
from agentrl_jax.doctor.sizes import Finding, Sizes
from agentrl_jax.envs import Environment, Feedback, Task
from agentrl_jax.training import train

_COLOURS = {"grass": "green", "snow": "white", "coal": "black", "blood": "red"}
_MOST_BEFORE, _LEAST_AFTER = 0.4, 0.6  # Chance is 0.25, and most seeds end above 0.9.
_SETTINGS = {
  "steps": 60,
  "model.layers": 1,
  "cold_start.steps": 20,
  "cold_start.expert_rate": 0.0,  # The demonstrations guess, so only RL can teach the answers.
  "optimizer.learning_rate": 1e-3,
  "rollout.tasks": 16,
  "rollout.max_turns": 1,
  "rollout.max_tokens": 32,
  "rollout.max_turn_tokens": 4,
  "learner.micro_batch_tokens": 64,
  "eval.tasks": 128,
  "log.progress": False,
}


class Colours(Environment[str]):
  """The prompt names a thing, and the policy gets 1 for its colour."""

  def reset(self, task: Task) -> tuple[str, str]:
    thing = random.Random(task.seed).choice(list(_COLOURS))
    return thing, thing

  def step(self, state: str, action: str, rng: random.Random) -> tuple[str, Feedback]:
    is_right = action.strip() == _COLOURS[state]
    return state, Feedback(reward=float(is_right), done=True, success=is_right)

  def random_action(self, state: str, rng: random.Random) -> str:
    return rng.choice(list(_COLOURS.values()))


def short_run(sizes: Sizes) -> Finding:
  """This trains a small policy with GRPO in a temporary folder, and checks that success rises."""
  config = loading.default_config()
  chosen = {"env.name": Colours(), "model.dtype": sizes.dtype}
  mesh = dict(zip(("mesh.data", "mesh.fsdp", "mesh.tensor"), sizes.mesh, strict=True))
  for key, value in (_SETTINGS | chosen | mesh).items():
    loading.assign(config, key, value)
  with tempfile.TemporaryDirectory(prefix="agentrl-doctor-") as workdir:
    try:
      summary = train(config, workdir)
    except Interrupted:  # The folder is temporary, so the command must not offer to resume.
      raise KeyboardInterrupt from None
  before, after = summary["success_before"], summary["success_after"]
  text = f"success {before:.0%} before RL and {after:.0%} after, at least {_LEAST_AFTER:.0%} needed"
  holds = before <= _MOST_BEFORE and after >= _LEAST_AFTER
  return Finding(holds, text, {"success_before": before, "success_after": after})
