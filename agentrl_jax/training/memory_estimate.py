"""This module adds up what a device holds in each stage of a run, and says whether that fits."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from agentrl_jax.core.parts import OwnFunction
from agentrl_jax.core.records import POLICY
from agentrl_jax.core.sampling import Sampling
from agentrl_jax.inference.stop_compiler import StopCompiler
from agentrl_jax.inference.weights import abstract_weights, handover_bytes
from agentrl_jax.learner.optimizer import abstract_state
from agentrl_jax.learner.update import Learner
from agentrl_jax.models import sharding, transformer
from agentrl_jax.models.decoder import Decoder
from agentrl_jax.models.sharding import bytes_of
from agentrl_jax.parts.hooks import Amft, Imitation
from agentrl_jax.parts.roles import REFERENCE
from agentrl_jax.parts.rollout import Rollout
from agentrl_jax.prm.linear import LinearProbe, WordCounts
from agentrl_jax.prm.protocol import Learned, models_read
from agentrl_jax.training import assembly, cold_start, working_memory
from agentrl_jax.training.abstract_run import AbstractPhase, AbstractRun
from agentrl_jax.training.placement import host_count
from agentrl_jax.training.players import SNAPSHOT_BYTES

_AUTOMATON_STATES = 32  # Enough for a tool's closing tag and an answer's.
_handover_bytes = functools.cache(handover_bytes)
# The search for settings knows a stage by these of its names.
HANDING_OVER, GRADIENT, CACHE = "Handing over", "gradient", "KV cache"
SAMPLER, OTHER_SAMPLERS = "the sampler's weights", "the other players' weights to sample"
_UPDATE = "the update's working memory"
Held = dict[str, int]  # These are the bytes on a device, by what they hold.
Programs = dict[str, Callable[[], int]]  # Each compiles some programs, and gives their bytes.


class Stage(NamedTuple):
  """A stage is a time in a run at which a device holds some arrays and runs some programs."""

  name: str
  held: Held
  learning: Programs = {}  # The learner's and the sampler's programs run at the same time.
  sampling: Programs = {}
  cache_tokens: int = 0  # Any KV cache that it holds has room for so many.

  def measured(self) -> Held:
    """This compiles the programs, and returns their working memory with what the stage holds."""
    return self.held | {name: work() for name, work in (self.learning | self.sampling).items()}


@dataclasses.dataclass(frozen=True)
class Fit:
  """This holds the memory that each stage of a run takes on one device, and what it has."""

  stages: dict[str, Held]
  capacity: int

  @property
  def peak(self) -> int:
    """This is the number of bytes in the stage that takes the most."""
    return max(sum(held.values()) for held in self.stages.values())

  @property
  def fits(self) -> bool:
    """This says whether the device has room for every stage."""
    return self.peak <= self.capacity

  def __str__(self) -> str:
    lines = []
    for stage, held in self.stages.items():
      lines.append(f"{stage}: {sum(held.values()) / 2**30:.2f} GiB a chip")
      lines += [f"  {size / 2**30:6.2f}  {name}" for name, size in held.items() if size >> 20]
    verdict = "It fits" if self.fits else "It does not fit"
    lines.append(f"{verdict}: {self.peak / 2**30:.2f} of {self.capacity / 2**30:.2f} GiB a chip.")
    return "\n".join(lines)


def fit(run: AbstractRun) -> Fit:
  """This compiles every stage of a run, and returns their memory."""
  return Fit({stage.name: stage.measured() for stage in stages(run)}, run.slice.capacity)


def is_out_of_memory(error: RuntimeError) -> bool:
  """This says whether a compiler refused a program for its size, as a TPU's does."""
  return "RESOURCE_EXHAUSTED" in str(error)


def stages(run: AbstractRun) -> Iterator[Stage]:
  """This yields the stages of a run in their order, and compiles nothing."""
  own, *phases = run.phases
  yield from _before_rl(run, own)
  for index, phase in enumerate(phases or [own]):
    for stage in _in_rl(run, phase, is_last=phase is run.phases[-1]):
      yield stage._replace(name=f"{stage.name}, in phase {index}") if phases else stage


def _policy(run: AbstractRun, learner: Learner) -> Held:
  """This returns what a run holds from its start to its end."""
  state = abstract_state(learner.decoder, learner.optimizer)
  moments = "Adam's moments" if learner.optimizer.custom is None else "the optimizer's state"
  whole = bytes_of(transformer.abstract_params(learner.decoder))
  return {
    "frozen weights": whole - bytes_of(state.params),
    "trained weights": bytes_of(state.params),
    moments: bytes_of(state.optimizer_state),
    **{f"the model {name}": bytes_of(params) for name, params in run.loaded.items()},
  }


def _before_rl(run: AbstractRun, phase: AbstractPhase) -> Iterator[Stage]:
  parts, policy = phase.parts, _policy(run, phase.learner)
  gradient, prm = {GRADIENT: policy["trained weights"]}, parts.prm and parts.prm.learning
  if parts.cold_start.steps:
    given = {"the PRM's first weights": gradient[GRADIENT] * bool(prm and prm.source)}
    update = functools.partial(working_memory.update_bytes, _supervised(phase), phase.longest)
    yield Stage("Cold start", policy | given | gradient, {_UPDATE: update})
  if prm and prm.offline_steps:
    held = policy | _prm_state(phase) | gradient
    yield Stage("Training the PRM offline", held, _prm_update(phase))


def _in_rl(run: AbstractRun, phase: AbstractPhase, *, is_last: bool) -> Iterator[Stage]:
  parts, rollout, policy = phase.parts, phase.parts.rollout, _policy(run, phase.learner)
  trained, is_apart = policy["trained weights"], bool(parts.mesh.sampler_devices)
  lineups = phase.lineup, *run.eval_lineups.values()
  has_reference = parts.needs_reference or any(REFERENCE in each.models for each in lineups)
  learner = policy | {"reference": trained * has_reference} | _prm_state(phase)
  learner |= _other_players(run, phase) | _copies(phase)

  # A sampler that spans hosts takes turns with the learner, and so needs no older weights.
  ahead = rollout.staleness * (host_count(run.samplers[0]) == 1)
  labeller, one = parts.prm and parts.prm.labeller(1), bytes_of(abstract_weights(run.samplers[0]))
  first = ({} if is_apart else learner) | {SAMPLER: one}
  others = phase.lineup.other_engines(trains=True)
  older = {
    "its older weights": (one + _sampler_bytes(run, others)) * ahead,
    "the prover's weights": one * (ahead + 1) * bool(labeller and labeller.reference_prover),
  }
  sampling = _sampling(run, "Sampling", first, older, rollout, rollout.sampling, others)
  beside = sampling if ahead and not is_apart else Stage("", learner)

  def learning(name: str, held: Held, programs: Programs) -> Stage:
    name += " while sampling" * bool(beside.sampling)
    return beside._replace(name=name, held=beside.held | held, learning=programs)

  moving = functools.partial(_handover_bytes, phase.learner.decoder, run.samplers[0])
  handed = first | older | {OTHER_SAMPLERS: _sampler_bytes(run, others)}
  yield learning(HANDING_OVER, {} if is_apart else handed, {"weights in transit": moving})
  yield sampling
  if scoring := _scoring(run, phase):
    yield learning("Scoring", {}, scoring)
  if any(each.is_trained for each in parts.copies):
    copy = dataclasses.replace(phase.scorer, optimizer=phase.learner.optimizer)
    is_own = any(isinstance(x, OwnFunction) and x.needs.copies for _, x in parts.chosen)
    ways = [working_memory.head_update_bytes, *[working_memory.update_bytes] * is_own]
    most = _most(*(functools.partial(way, copy, phase.longest) for way in ways))
    yield learning("Updating a model copy", {GRADIENT: trained}, {_UPDATE: most})
  if parts.prm and parts.prm.learning and parts.prm.learning.learns_in_rl:
    yield learning("Updating the PRM", {GRADIENT: trained}, _prm_update(phase))
  imitates = any(isinstance(hook, Imitation) for hook in parts.hooks)
  updated = [phase.learner, *[_supervised(phase)] * imitates]
  updates = (functools.partial(working_memory.update_bytes, x, phase.longest) for x in updated)
  meta = any(isinstance(hook, Amft) and hook.meta_rate for hook in parts.hooks)
  gradients = {GRADIENT: trained, "AMFT's second gradient": trained * meta}
  yield learning("Updating", gradients, {_UPDATE: _most(*updates)})

  # Evaluation plays the config's own budgets in every phase, after the steps sampled ahead.
  own, evaluation = run.phases[0].parts, run.phases[0].parts.eval
  for name, each in {"": own, **own.eval_sets}.items():
    title = "Evaluating" + f" on {name}" * bool(name)
    inputs = each.rollout, evaluation.sampling, run.eval_lineups[name].other_engines(trains=False)
    yield _sampling(run, title, first, older if ahead else {}, *inputs)
  if evaluation.search and is_last:
    searching = _sampling(run, "Searching", first, {}, rollout, evaluation.sampling)
    guide = {"the guide's working memory": _policy_scoring(phase, phase.scorer)}
    yield searching if is_apart else searching._replace(learning=guide)


def _other_players(run: AbstractRun, phase: AbstractPhase) -> Held:
  """An own player keeps its state after its phase. A league keeps some snapshots loaded."""
  state, league = (
    abstract_state(phase.learner.decoder, phase.learner.optimizer),
    phase.lineup.league,
  )
  so_far = run.phases[: 1 + next(n for n, each in enumerate(run.phases) if each is phase)]
  own, one = {name for each in so_far for name in each.lineup.own_players}, bytes_of(state.params)
  return {
    "the own players and their moments": len(own) * (one + bytes_of(state.optimizer_state)),
    "the league's snapshots": one * min(league.size, SNAPSHOT_BYTES // one or 1) if league else 0,
  }


def _copies(phase: AbstractPhase) -> Held:
  state = abstract_state(phase.learner.decoder, phase.learner.optimizer)
  weights, moments = bytes_of(state.params), bytes_of(state.optimizer_state)
  return {f"the model {x.name}": weights + moments * x.is_trained for x in phase.parts.copies}


def _sampler_bytes(run: AbstractRun, players: Sequence[str]) -> int:
  return sum(bytes_of(abstract_weights(run.sampler_of(x, run.samplers[0]))) for x in players)


def _sampling(
  run: AbstractRun,
  name: str,
  first: Held,
  later: Held,
  rollout: Rollout,
  how: Sampling,
  others: Sequence[str] = (),
) -> Stage:
  """This returns a stage of sampling, in which the policy and `others` each have an engine.

  A cache's limit is set while only `first` is held.
  """
  is_cpu = sharding.platform_of(run.samplers[0].mesh) == "cpu"
  free = None if is_cpu else run.slice.capacity - sum(first.values())
  decoders = [tuple(run.sampler_of(x, each) for each in run.samplers) for x in (POLICY, *others)]
  engines = {x: _engine(run, x, free, rollout, how, others) for x in dict.fromkeys(decoders)}
  caches, tokens, programs = zip(*map(engines.__getitem__, decoders), strict=True)
  held = first | later | {OTHER_SAMPLERS: _sampler_bytes(run, others), CACHE: sum(caches)}
  return Stage(name, held, {}, {"the sampler's working memory": _most(*programs)}, tokens[0])


def _engine(
  run: AbstractRun,
  decoders: Sequence[Decoder],
  free: int | None,
  rollout: Rollout,
  how: Sampling,
  others: Sequence[str],
) -> tuple[int, int, Callable[[], int]]:
  """This returns the bytes and the tokens of one engine's cache, and its working memory."""
  stops = StopCompiler(())
  stops.table = np.zeros((_AUTOMATON_STATES, decoders[0].architecture.token_count), np.int32)
  hosts = len(run.slice.hosts)
  engines = [assembly.engine_config(rollout, decoder, stops, hosts, others) for decoder in decoders]
  cache = engines[0].abstract_cache(pages := engines[0].pages_for(free))
  programs = _most(
    lambda: max(map(bytes_of, cache)),  # A cache grows by one layer at a time.
    functools.partial(working_memory.decoding_bytes, engines[0], pages, how),
    *(functools.partial(working_memory.prefill_bytes, engine, pages) for engine in engines),
  )
  return bytes_of(cache), pages * engines[0].page_size, programs


def _scoring(run: AbstractRun, phase: AbstractPhase) -> Programs:
  """This returns the passes without a gradient that a step makes, if it makes any."""
  learner, prm, passes = phase.learner, phase.trainer.prm, []
  loss, updates = learner.loss, learner.epochs * learner.minibatches
  if (
    updates > 1
    or loss.value_coef is not None
    or loss.kl_coef is not None
    or loss.batch
    or phase.parts.copies
  ):
    passes.append(_policy_scoring(phase, learner))
  if isinstance(prm, LinearProbe):
    passes.append(functools.partial(working_memory.probe_bytes, phase.scorer, phase.longest))
  elif prm and models_read(prm) and not isinstance(prm, WordCounts):
    passes.append(_policy_scoring(phase, phase.scorer))
  for name, other in phase.others.items():
    inputs = other, run.loaded[name], phase.longest
    passes.append(functools.partial(working_memory.scoring_bytes, *inputs))
  return {"a pass's working memory": _most(*passes)} if passes else {}


def _policy_scoring(phase: AbstractPhase, learner: Learner) -> Callable[[], int]:
  params = transformer.abstract_params(learner.decoder)
  return functools.partial(working_memory.scoring_bytes, learner, params, phase.longest_for_prm)


def _prm_state(phase: AbstractPhase) -> Held:
  if (state := phase.trainer.abstract_state()) is None:
    return {}
  kept = "moments" if isinstance(phase.trainer.prm, Learned) else "sums"
  return {f"the PRM and its {kept}": bytes_of((state.params, state.optimizer_state))}


def _prm_update(phase: AbstractPhase) -> Programs:
  """A PRM that has a `gradient` method of its own may go through either head."""
  learner = dataclasses.replace(phase.scorer, optimizer=phase.learner.optimizer)
  is_own = getattr(type(phase.trainer.prm), GRADIENT, None) is not Learned.gradient
  ways = [working_memory.head_update_bytes, *[working_memory.update_bytes] * is_own]
  updates = (functools.partial(way, learner, phase.longest_for_prm) for way in ways)
  return {_UPDATE: _most(*updates)}


def _supervised(phase: AbstractPhase) -> Learner:
  parts = phase.parts
  return cold_start.supervised(phase.learner, parts.cold_start.batch_size, parts.rollout.budgets)


def _most(*programs: Callable[[], int]) -> Callable[[], int]:
  """These programs run one after another, so only the largest counts."""
  return functools.cache(lambda: max(work() for work in programs))
