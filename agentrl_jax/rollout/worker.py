"""This module holds the rollout loop, which alternates between the engine and the environments."""

import collections
import contextlib
import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from concurrent import futures

from agentrl_jax.core.records import POLICY, Group, Segment, Task
from agentrl_jax.core.sampling import Sampling
from agentrl_jax.core.seeding import Address
from agentrl_jax.inference.engine import Engine, Sample, Stop
from agentrl_jax.rollout.calls import EnvironmentCalls
from agentrl_jax.rollout.episode import prompt_segment
from agentrl_jax.rollout.match_runner import new_runner, players_for
from agentrl_jax.rollout.runner import EpisodeRunner, EpisodeSpec
from agentrl_jax.text import thoughts
from agentrl_jax.text.chat import ChatFormat

# This callback is often told how many episodes have finished. It may raise, to abandon the rest.
OnProgress = Callable[[int], None]
# This callback sees an episode before each of its turns. It may return a fork, which is run too.
BeforeTurn = Callable[[EpisodeRunner], EpisodeRunner | None]
# A fork can hold a whole simulator, so callers open only this many for each sequence of capacity.
FORKS_PER_SEQUENCE = 16
# A turn's own stop strings are not compiled if they are longer, since each character needs a table.
_MAX_COMPILED_CHARACTERS = 256


@dataclasses.dataclass(frozen=True)
class RolloutOptions:
  """These options apply to one call of `RolloutWorker.advance`."""

  sampling: Sampling
  on_progress: OnProgress
  before_turn: BeforeTurn = lambda runner: None
  turns: int | None = None  # Each episode pauses after this many turns. None runs it to its end.
  # Once this is true, every episode pauses, even within a turn. It needs `wait_for_tools`.
  enough: Callable[[], bool] | None = None
  others: Mapping[str, Engine] = dataclasses.field(default_factory=dict)  # They are by player.


@dataclasses.dataclass(frozen=True)
class RolloutWorker:
  """A rollout worker runs many multi-turn episodes at once on an engine.

  Each episode goes at its own pace, and when one ends, the next in the queue takes its place.
  """

  spec: EpisodeSpec
  workers: int = 0  # Threads that call the environment. With 0, the loop's own thread does.
  wait_for_tools: bool = True  # If false, timing decides which episodes are decoded together.

  def roll_out(
    self,
    engine: Engine,
    tasks: Mapping[Address, Task],
    group_size: int,
    sampling: Sampling,
    on_progress: OnProgress = lambda finished: None,
    others: Mapping[str, Engine] = {},
  ) -> list[Group]:
    """This samples a group of independent episodes for each task, seeded by the task's address.

    In a match, `others` are the engines of the players besides the policy. The number at the end of
    an address decides the seat that the policy takes against an opponent.
    """

    def group_of(address: Address, task: Task) -> list[EpisodeRunner]:
      players = players_for(self.spec, task, int(address[-1])) if self.spec.has_roles else {}
      return [new_runner(self.spec, task, (*address, n), players) for n in range(group_size)]

    groups = [group_of(address, task) for address, task in tasks.items()]
    with contextlib.ExitStack() as stack:
      runners = [stack.enter_context(runner) for group in groups for runner in group]
      for each in (engine, *others.values()):
        stack.callback(each.free_cache)
      self.advance(engine, runners, RolloutOptions(sampling, on_progress, others=others))
    episodes = (tuple(runner.so_far() for runner in group) for group in groups)
    return list(map(Group, tasks.values(), episodes))

  def advance(
    self, engine: Engine, runners: Sequence[EpisodeRunner], options: RolloutOptions
  ) -> None:
    """This runs new or forked episodes.

    The caller must close any runner whose episode has not ended, and free the engine's KV cache.
    """
    root = functools.cache(functools.partial(prompt_segment, self.spec.chat))
    engines, chats = {POLICY: engine, **options.others}, self.spec.lineup.chats
    stops = {name: self.stop_for(chats.get(name, self.spec.chat)) for name in engines}
    queue, finished = collections.deque(runners), 0
    running: dict[EpisodeRunner, list[Segment]] = {}  # Each one's actions in this call.
    holders: dict[EpisodeRunner, Engine] = {}  # This engine holds an episode's one sequence.
    # At any time, a running episode waits either for its environment or for the engine.
    requests: dict[futures.Future[Sample], EpisodeRunner] = {}
    answered = collections.deque[futures.Future[Sample]]()  # In the engine's order.

    def has_room() -> bool:
      return len(running) < engine.capacity

    def start_turn(runner: EpisodeRunner, last: Segment | None) -> None:
      fork, builder, player = options.before_turn(runner), runner.builder, runner.player
      if last and holders[runner] is not engines[player]:
        holders[runner].release(last)
        last = None
      holders[runner], stop = engines[player], stops[player]
      own = runner.turn_stop(stop)
      arguments = builder.context, own, runner.turn_budget, runner.turn_seed, options.sampling
      ad_hoc = own is not stop and sum(map(len, own.strings)) > _MAX_COMPILED_CHARACTERS
      request = engines[player].generate(
        *arguments, replaces=last, begun=runner.begun, ad_hoc=ad_hoc
      )
      requests[request] = runner
      request.add_done_callback(answered.append)
      if fork:  # If there is room, it starts before the engine's next step.
        queue.appendleft(fork)

    def decode(waiting: int) -> None:
      if not options.others:
        return engine.step(waiting=waiting)
      counts = collections.Counter(holders[runner] for runner in requests.values())
      for each, count in counts.items():
        each.step(waiting=waiting + counts.total() - count)

    def report() -> None:
      options.on_progress(finished)

    with EnvironmentCalls(self.workers, engine.capacity, wait=self.wait_for_tools) as env_calls:
      while queue or running:
        report()
        while queue and has_room():
          running[runner := queue.popleft()] = []
          env_calls.submit(runner, runner.begin, root)
          report()  # A signal must not wait for all the slow calls.
        for runner in env_calls.collect(len(requests), report, defer=not options.enough):
          last = actions[-1] if (actions := running[runner]) else None
          if runner.episode or len(actions) == options.turns:
            del running[runner]
            finished += 1
            if last:
              holders.pop(runner).release(last)
          else:
            start_turn(runner, last)
        if options.enough and options.enough():
          for request, runner in requests.items():
            sample = holders[runner].cancel(request)
            runner.begun = sample if sample.action.tokens else None
          break
        if requests and not (queue and has_room()):
          decode(waiting=len(env_calls))
        while answered:
          sample, runner = answered[0].result(), requests.pop(answered.popleft())
          running[runner].append(sample.action)
          env_calls.submit(runner, runner.step, sample)
          report()
      report()

  def stop_for(self, chat: ChatFormat) -> Stop:
    """This returns what ends a turn of a model with this chat format."""
    strings, thinking = tuple(self.spec.env.stop_strings), self.spec.budgets.max_thinking_tokens
    closer = tuple(chat.encode(thoughts.ENDING))
    return Stop(strings, chat.end_tokens, chat.open_thought, thinking, closer)
