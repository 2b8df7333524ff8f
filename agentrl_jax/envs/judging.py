"""This module turns an environment's tasks into tasks of judging: the policy ranks solutions."""

import dataclasses
import itertools
import random
import re
from collections.abc import Mapping, Sequence
from typing import Any

from agentrl_jax.core.errors import InputError
from agentrl_jax.core.records import Feedback, Message, Task, replaced
from agentrl_jax.core.seeding import rng_at
from agentrl_jax.core.settings import FLAG, integer, setting
from agentrl_jax.data.steps import Example
from agentrl_jax.envs import checked
from agentrl_jax.envs.multi_agent import roles_of
from agentrl_jax.envs.protocol import Environment, Player, Prompt, players, reply_of
from agentrl_jax.envs.wrappers import Wrapper

CANDIDATES = "candidates"  # A task's data may have pairs of a solution and its true score here.
MAX_CANDIDATES = 9  # Each is named by one digit.
_TRIES = 64  # The random player has so many tries to do worse than the oracle.
_OWN = "oracle", "random_action", "optimal_value"
_OF_SOLVING = "progress", "gold", "rubric", "render_text"  # These say nothing about a verdict.
_RANK = "Judge these solutions. Answer with their numbers, best first, as <answer> {} </answer>."
_CRITERIA = "First, only name the few criteria that matter most here."
_REREAD = "Reread the solutions against those criteria, and answer."

Candidates = Sequence[tuple[str, float]]


def judging_prompt(
  prompt: Sequence[Message], solutions: Sequence[str], *, instructions: bool, rethink: bool = False
) -> tuple[Message, ...]:
  """This adds numbered solutions to a task's prompt. Each gets one line, to pose as no other."""
  lines = [f"{n} : {' '.join(text.split())}" for n, text in enumerate(solutions, 1)]
  example = " ".join("N" * len(solutions))
  rules = [_RANK.format(example), *[_CRITERIA] * rethink] if instructions else ["rank"]
  text = ("\n" if instructions else " ; ").join([prompt[-1].content, *lines, *rules])
  return (*prompt[:-1], dataclasses.replace(prompt[-1], content=text))


def ranks_in(action: str, count: int) -> list[int] | None:
  """This returns each solution's rank from 0, or None if the action is no verdict.

  A verdict lists the numbers from best to worst, and may leave out the last.
  """
  named = re.split(r"[\s,>]+", reply_of(action).strip())
  numbers = [str(n) for n in range(1, count + 1)]
  if len({*named}) < max(len(named), count - 1) or not {*named} <= {*numbers}:
    return None
  return [[*named, number].index(number) for number in numbers]


def kendall_tau(ranks: Sequence[int], scores: Sequence[float]) -> float:
  """This returns the share of pairs in the right order less the share in the wrong one.

  Only the pairs whose true scores differ count. Without any, every order is right.
  """
  pairs = itertools.permutations(range(len(ranks)), 2)
  right = [ranks[i] < ranks[j] for i, j in pairs if scores[i] > scores[j]]
  return 2 * sum(right) / len(right) - 1 if right else 1.0


@dataclasses.dataclass(frozen=True)
class JudgingState:
  """This state holds the task's own state, on which the judge may call tools."""

  inner: Any
  scores: tuple[float, ...]  # These are the solutions' true scores, in the order shown.
  has_criteria: bool


@dataclasses.dataclass(frozen=True)
class Judging(Wrapper[JudgingState]):
  """The policy sees a task with some solutions in a random order, and ranks them.

  It may first call the task's tools. A verdict earns (1 + Kendall's tau) / 2, and a wholly right
  one is a success. The solutions are those in the task's data, or else those of the
  oracle and of the random player.
  """

  env: Environment[Any]
  candidates: int = setting(
    None,
    integer(2, MAX_CANDIDATES),
    "The policy [ranks so many solutions](reward_models.md#judges). Unset, it solves the task.",
    switch=True,
    derive=lambda values: 2 if values["method"] == "generative_judge" else None,
  )
  rethink: bool = setting(False, FLAG, "The judge names its criteria in a turn of its own.")
  instructions: bool = True
  max_turns: int = 8  # A scripted solution takes at most so many.

  def __post_init__(self) -> None:
    if roles_of(self.env):
      raise InputError("env.judging is for one agent, and this environment has roles. Unset it.")
    first = self.env.tasks("train")[0]
    if given := len(first.data.get(CANDIDATES, ())):
      if given != self.candidates:
        raise InputError(f"The tasks have {given} solutions. Set env.judging.candidates={given}.")
    elif not {"oracle", "random"} <= players(self.env).keys():
      raise InputError(
        "env.judging needs the environment's `oracle` and `random_action` to write solutions. To "
        "judge a file's pairs, set env.name=open_ended and give it as data.train."
      )

  def _inner(self, state: JudgingState) -> tuple[Environment[Any], Any]:
    return self.env, state.inner

  @property
  def turns_needed(self) -> int:  # type: ignore[override]
    return self.env.turns_needed + self.rethink

  def supports(self, method: str) -> bool:
    return method in _OWN or (method not in _OF_SOLVING and self.env.supports(method))

  def baselines(self) -> Mapping[str, Player]:
    return {}

  def reset(self, task: Task) -> tuple[JudgingState, Prompt]:
    rng = rng_at(task.seed, task.id, "judging")
    found = task.data.get(CANDIDATES) or self._scripted(task, rng)
    solutions, scores = zip(*rng.sample(found, len(found)), strict=True)
    inner, prompt = checked.reset(self.env, task)
    shown = judging_prompt(prompt, solutions, instructions=self.instructions, rethink=self.rethink)
    return JudgingState(inner, scores, not self.rethink), shown

  def _scripted(self, task: Task, rng: random.Random) -> Candidates:
    known = players(self.env)
    best = self._played(task, known["oracle"], rng)
    tries = (self._played(task, known["random"], rng) for _ in range(_TRIES))
    others = [*itertools.islice((x for x in tries if x[1] < best[1]), self.candidates - 1)]
    return [best, *itertools.islice(itertools.cycle(others or [best]), self.candidates - 1)]

  def _played(self, task: Task, player: Player, rng: random.Random) -> tuple[str, float]:
    (state, _), total, actions = checked.reset(self.env, task), 0.0, []
    try:
      for _ in range(self.max_turns):
        actions.append(player(state, rng))
        state, feedback = checked.step(self.env, state, actions[-1], rng)
        total += sum(feedback.reward_parts.values())
        if feedback.done:
          break
    finally:
      self.env.close(state)
    return solution_text(actions, feedback.answer), total

  def step(
    self, state: JudgingState, action: str, rng: random.Random
  ) -> tuple[JudgingState, Feedback]:
    if not state.has_criteria:
      feedback = Feedback(_REREAD if self.instructions else "reread")
      return dataclasses.replace(state, has_criteria=True), feedback
    if (ranks := ranks_in(action, len(state.scores))) is not None:
      tau, verdict = kendall_tau(ranks, state.scores), self._verdict([-x for x in ranks])
      return state, Feedback("", (1 + tau) / 2, True, tau == 1, answer=reply_of(verdict))
    inner, feedback = checked.step(self.env, state.inner, action, rng)
    state = dataclasses.replace(state, inner=inner)
    if feedback.calls and not feedback.done:
      return state, replaced(feedback, reward=0.0, success=False)
    return state, Feedback(done=True, valid=False)

  def score_truncated(self, state: JudgingState) -> None:
    """A judge that gave no verdict earns nothing, whatever the task would pay."""

  def fork(self, state: JudgingState) -> JudgingState:
    return dataclasses.replace(state, inner=self.env.fork(state.inner))

  def oracle(self, state: JudgingState) -> str:
    """This makes the calls that the task's own oracle would, and then gives the true order."""
    return self._before_verdict(state) or self._verdict(state.scores)

  def random_action(self, state: JudgingState, rng: random.Random) -> str:
    """This makes the oracle's calls too, and then guesses."""
    return self._before_verdict(state) or self._verdict([rng.random() for _ in state.scores])

  def optimal_value(self, state: JudgingState) -> float:
    return 1.0

  def _before_verdict(self, state: JudgingState) -> str:
    if not state.has_criteria:
      return "correctness"
    has_tools = getattr(self.env, "syntax", "") and self.env.supports("oracle")
    action = self.env.oracle(state.inner) if has_tools else ""
    return "" if "<answer>" in action else action

  def _verdict(self, scores: Sequence[float]) -> str:
    order = sorted(range(len(scores)), key=lambda n: -scores[n])
    text = " ".join(str(n + 1) for n in order[:-1] + order[-1:] * self.instructions)
    is_tagged = self.instructions or "</answer>" in self.stop_strings
    return f"<answer> {text} </answer>" if is_tagged else text


def pairs_to_judge(examples: Sequence[Example]) -> list[Task]:
  """This turns a preference file's pairs into tasks. The turns that both share join the prompt."""
  if other := next((each for each in examples if not each.is_paired), None):
    raise InputError(f"{other.conversation.place}: to judge, a row needs chosen and rejected.")
  tasks: list[Task] = []
  for better, worse in zip(examples[::2], examples[1::2], strict=True):
    messages, shared = [*better.conversation.prompt], 0
    for ours, theirs in zip(
      better.conversation.exchanges, worse.conversation.exchanges, strict=False
    ):
      if ours != theirs:
        break
      messages += [Message("assistant", ours[0]), Message("user", ours[1].observation)]
      shared += 1
    sides = ((x.conversation.exchanges[shared:], x.reward) for x in (better, worse))
    found = [(" ".join(f"{a} {f.observation}" for a, f in own), score) for own, score in sides]
    data: dict[str, Any] = {"question": messages[-1].content, CANDIDATES: found}
    data |= {"images": files} if (files := better.conversation.images) else {}
    data["earlier"] = [(message.role, message.content) for message in messages[:-1]]
    tasks.append(Task(f"pair-{len(tasks) + 1}", len(tasks), data))
  return tasks


def solution_text(actions: Sequence[str], answer: str | None) -> str:
  """This returns what a judge sees of an episode: its final answer, or else all its actions."""
  return " ".join(actions) if answer is None else answer
