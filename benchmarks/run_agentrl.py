"""Times our steps, through the same loop as a run."""

import dataclasses
import itertools
import random
import time

import jax

import agentrl_jax
from agentrl_jax import default_config
from agentrl_jax.analysis.metrics import episodes_of
from agentrl_jax.config.validation import choose_parts, resolve
from agentrl_jax.core.records import Episode, Origin
from agentrl_jax.doctor import limits
from agentrl_jax.doctor.synthetic import with_fixed_lengths
from agentrl_jax.envs import Environment, Feedback, Task
from agentrl_jax.inference.engine import Engine
from agentrl_jax.learner.optimizer import States, init_state
from agentrl_jax.training.assembly import assemble
from agentrl_jax.training.demonstrators import Demonstrator
from agentrl_jax.training.loop import Loop
from agentrl_jax.training.policy import Policy, choose_policy
from benchmarks import workloads
from benchmarks.workloads import Step, Workload

_State = tuple[int, str]  # The turns that are left, and what the policy has said.


@dataclasses.dataclass
class Prompts(Environment[_State]):
  workload: Workload

  def __post_init__(self) -> None:
    self.rewind()

  def rewind(self) -> None:
    """After this, the next reset starts the workload's first episode."""
    self._turns = itertools.cycle(map(len, self.workload.episodes))

  def tasks(self, split: str) -> list[Task]:
    return [Task(prompt) for prompt in self.workload.prompts]

  def reset(self, task: Task) -> tuple[_State, str]:
    return (next(self._turns), ""), task.id

  def step(self, state: _State, action: str, rng: random.Random) -> tuple[_State, Feedback]:
    left, said = state[0] - 1, state[1] + action
    if left:
      return (left, said), Feedback(self.workload.observation, inline=True)
    return (left, said), Feedback(reward=workloads.reward(said), done=True)


def _build(workload: Workload, dtype: str) -> tuple[Policy, Loop]:
  config, single = default_config(), workload.turns == 1
  config.model.source, config.model.dtype = workloads.MODEL, dtype
  config.env.name = prompts = Prompts(workload)
  config.rollout.tasks = len(workload.prompts)
  config.rollout.group_size = workload.group_size
  config.rollout.max_turns = max(map(len, workload.episodes))
  config.rollout.max_turn_tokens = max(map(max, workload.episodes))
  config.rollout.max_tokens = 192 if single else 1024 if workload.sigma else 512
  config.learner.micro_batch_tokens = 1216 if single else 2048  # The batch, or one group.
  config.optimizer.learning_rate = workloads.LEARNING_RATE
  parts = choose_parts(resolve(config))
  env, policy = parts.build_environment(), choose_policy(parts.model, parts.mesh, 0, None, ())
  policy.chat.end_tokens = frozenset()  # Every turn runs to its full length.
  demonstrator = Demonstrator(env, parts.cold_start, parts.env, parts.rollout, parts.seed)
  built = assemble(parts, env, policy, demonstrator)
  plain_engine = built.rollouts.new_engine

  def new_engine() -> Engine:
    prompts.rewind()
    return with_fixed_lengths(plain_engine(), workload.episodes)

  built.rollouts.new_engine = new_engine
  return policy, built.loop


def _count(episodes: list[Episode], origin: Origin) -> int:
  segments = (segment for episode in episodes for segment in episode.turns[-1].action.path())
  return sum(len(segment.tokens) for segment in segments if segment.origin is origin)


def main(workload: Workload, dtype: str, steps: int) -> None:
  policy, loop = _build(workload, dtype)
  decoder, timed = loop.learner.decoder, []
  states: States = {"policy": init_state(decoder, loop.learner.optimizer, policy.initial_params())}
  for step in range(1, steps + 1):
    started = time.perf_counter()
    if step == 1:  # The KV cache grows in the first rollout, so the second compiles too.
      loop.source(agentrl_jax.Step(step), {"policy": states["policy"].full_params})
    states, outcome = loop.step(current := agentrl_jax.Step(step), states, None)
    groups, statistics = outcome.rewarded, current.metrics
    jax.block_until_ready(states)
    seconds, episodes = time.perf_counter() - started, episodes_of(groups)
    workload.check([[len(turn.action.tokens) for turn in e.turns] for e in episodes])
    timed.append(
      Step(
        seconds,
        statistics["time/rollout"],
        prompt_tokens=_count(episodes, Origin.PROMPT),
        sampled_tokens=_count(episodes, Origin.POLICY),
        observed_tokens=_count(episodes, Origin.OBSERVATION),
        tied_groups=workloads.tied_groups([e.reward for e in episodes], workload.group_size),
      )
    )
  peak_bytes = workloads.peak_bytes()  # Measuring the limits could raise it.
  machine = limits.measure(dtype)
  work = limits.work_of(decoder.architecture, dtype, episodes, len(episodes))
  version, least = f"JAX {jax.__version__}, {machine}", work.least_seconds(machine)
  workloads.report(timed, version, peak_bytes=peak_bytes, least_seconds=least)


if __name__ == "__main__":
  main(**vars(workloads.job_parser().parse_args()))
