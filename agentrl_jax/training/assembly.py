"""This module builds the parts that a config has chosen, and connects them into the loop."""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax

from agentrl_jax.analysis import metrics
from agentrl_jax.core.errors import InputError
from agentrl_jax.core.parts import OwnFunction
from agentrl_jax.core.records import Episode, Group, Task
from agentrl_jax.core.step import Step, check_memory_and_metrics
from agentrl_jax.distributed import hosts
from agentrl_jax.envs import Environment
from agentrl_jax.envs.multi_agent import most_agents
from agentrl_jax.inference.engine_config import EngineConfig, stop_compiler
from agentrl_jax.inference.lockstep import Lockstep
from agentrl_jax.inference.paged import PagedEngine
from agentrl_jax.inference.stop_compiler import StopCompiler
from agentrl_jax.learner.hooks import wait
from agentrl_jax.learner.update import Batch, Learner
from agentrl_jax.models.decoder import Decoder, Params
from agentrl_jax.models.huggingface import classifiers
from agentrl_jax.parts.filters import OwnFilter, checked_stage
from agentrl_jax.parts.phases import Span
from agentrl_jax.parts.resources import AT_STEP_0, LoopResources, Starts
from agentrl_jax.parts.rollout import Rollout
from agentrl_jax.parts.tree import Parts
from agentrl_jax.prm.named_models import Copies
from agentrl_jax.prm.scorer import ModelScorer
from agentrl_jax.prm.trainer import PrmTrainer
from agentrl_jax.rollout.match_runner import players_for
from agentrl_jax.rollout.runner import EpisodeSpec
from agentrl_jax.rollout.worker import RolloutWorker
from agentrl_jax.runs import saved
from agentrl_jax.text.chat import ChatFormat
from agentrl_jax.training import cold_start, extra_samples
from agentrl_jax.training.demonstrators import Demonstrator, expert_episode
from agentrl_jax.training.loop import Loop
from agentrl_jax.training.measuring import Measurer
from agentrl_jax.training.placement import host_count
from agentrl_jax.training.players import Players, served_policy
from agentrl_jax.training.policy import Policy
from agentrl_jax.training.rollouts import HeldOut, Rollouts
from agentrl_jax.training.sources import episode_source, held_out_for_prm, held_out_pairs


@dataclasses.dataclass(frozen=True)
class Assembly:
  """An assembly holds the built loop, and the pieces that the run also uses outside its steps."""

  loop: Loop
  rollouts: Rollouts
  spec: EpisodeSpec
  policy: Policy
  scorer: ModelScorer
  demonstrator: Demonstrator
  engine_config: EngineConfig
  resources: LoopResources
  players: Players
  held_out_pairs: Sequence[Group]  # These come from `offline.eval`,
  held_out_for_prm: Sequence[Group]  # and these from `prm.eval`.


def assemble(
  parts: Parts,
  env: Environment[Any],
  policy: Policy,
  demonstrator: Demonstrator,
  check_signals: Callable[[], None] = lambda: None,
  span: Span | None = None,
  load: Callable[..., saved.SavedPolicy] = saved.load_named,
  read_classifier: Callable[..., Any] = classifiers.load,
  starts: Starts = AT_STEP_0,
) -> Assembly:
  """This builds every part, for the steps of a phase or by default of the config itself.

  It loads no weights, unless a part asks for a model of its own, which `load` then gives.
  """
  prm, decoder = parts.prm, policy.decoders.learning
  rollout = dataclasses.replace(parts.rollout, agents=most_agents(env))
  span = span or parts.spans[0]
  length = parts.schedule_steps(span.schedules)

  def load_model(source: str) -> tuple[ModelScorer, Params]:
    model = load(source, decoder.mesh)
    if not model.chat.has_tokens_of(policy.chat):
      raise InputError(
        f"{source} has another tokenizer than the policy. Choose a model of the same family, or a "
        "run with the same environment and cold start text."
      )
    shared: Any = {"dtype": decoder.dtype, "attention": decoder.attention}
    architecture = model.decoder.architecture.for_context(rollout.max_tokens)
    other = dataclasses.replace(model.decoder, architecture=architecture, **shared)
    return parts.learner.scorer(other, rollout), model.params

  def load_classifier(source: str) -> tuple[ModelScorer, Params, ChatFormat]:
    other, params, chat = read_classifier(source, decoder.mesh, decoder.dtype)
    return parts.learner.scorer(other, rollout), params, chat

  def expert(task: Task, hint: str = "") -> Episode:
    play = functools.partial(expert_episode, spec, parts.seed, task, hint)
    return hosts.on_first(lambda: rollouts.call(play), [task])

  def imitation() -> tuple[Learner, Callable[[int], Batch]]:
    experts = dataclasses.replace(demonstrator, rollout=rollout, experts_only=True)
    supervised = cold_start.supervised(learner, experts.batch_size, spec.budgets)
    return supervised, lambda number: cold_start.as_batch(
      rollouts.call(lambda: experts.episodes(number, spec)), supervised
    )

  def play(params: Params, hinted: Sequence[tuple[Task, str]]) -> list[Episode]:
    return extra_samples.greedy_episodes(rollouts, params, hinted)

  def reply(*inputs: Any) -> list[str]:
    return extra_samples.replies(rollouts, rollout.sampling, *inputs)

  scorer, server = parts.learner.scorer(decoder, rollout), served_policy(parts)
  chat = server.chat if server else policy.chat
  resources = LoopResources(env, chat, load_model, rollout, scorer, load_classifier, starts)
  learner = parts.learner.for_policy(decoder, parts.loss, resources)
  resources = dataclasses.replace(
    resources, learner=learner, expert=expert, imitation=imitation, play=play, reply=reply
  )

  terms = parts.reward.episode_terms(resources)
  players = Players(decoder, policy.chat, rollout.call_seconds, parts.roles.key_variable, load)
  lineup = parts.roles.lineup(env, trains=True, start=span.start, staleness=rollout.staleness)
  lineup = players.prepared(lineup)
  records_progress = parts.has_any_prm or rollout.every_turn
  spec = EpisodeSpec(env, chat, rollout.budgets, terms, records_progress, lineup)
  stops = stop_compiler(policy.decoders.sampling, policy.chat.pieces)
  engine = engine_config(
    rollout, policy.decoders.sampling, stops, jax.process_count(), lineup.other_engines(trains=True)
  )
  sharers = host_count(policy.decoders.sampling)
  plan = dataclasses.replace(
    parts.plan.build(resources), players=functools.partial(players_for, spec)
  )
  if parts.memory:
    plan = dataclasses.replace(plan, transforms=[*plan.transforms, parts.memory.transform()])
  rollouts = Rollouts(
    RolloutWorker(spec, rollout.workers, rollout.wait_for_tools),
    (lambda: server) if server else functools.partial(PagedEngine, engine),
    rollout.sampling,
    plan,
    prm.labeller(rollout.sampled_group_size) if prm else None,
    staleness=rollout.staleness,
    last_step=min(span.end, parts.steps),
    check_signals=check_signals,
    lockstep=Lockstep(hosts.exchange, jax.process_index(), sharers) if sharers > 1 else None,
    ahead_seconds=parts.checkpoint.ahead_seconds,
    load_player=functools.partial(players.engine, engine),
  )

  def built(*chosen: Any) -> list[Any]:
    return list(filter(None, (part and part.build(resources) for part in chosen)))

  critics = built(parts.critic)
  if has_own_critic := isinstance(parts.critic, OwnFunction):
    critics = [functools.partial(checked_stage, "critic.name", critics[0], rollout.batch_size)]
  has_own_filter = any(isinstance(each, OwnFilter) for each in parts.filters)
  has_own_stages = bool(parts.reward.group_terms or has_own_filter or has_own_critic)
  sample = functools.partial(extra_samples.actions, rollouts, rollout.sampling)
  prm_trainer = prm.trainer(resources, length) if prm else PrmTrainer(None, learner)
  paying = [prm_trainer.pay] * bool(prm and prm.pays_first)
  by_policy = parts.reward.self_ranking, parts.reward.self_verification
  paid = parts.reward.dynamic_weights, parts.memory, parts.buffer  # These read whole rewards.
  own_hooks = [hook for _, part in parts.chosen for hook in part.own_hooks(resources)]
  own_hooks += [functools.partial(wait, math.inf)] * parts.is_frozen
  loop = Loop(
    source=episode_source(parts, rollouts, resources, spec),
    replay=built(parts.replay, parts.demonstrations),
    rewards=built(*by_policy, parts.reward) + paying + built(*paid),
    filters=built(*parts.filters) + critics + [_check_own_values] * has_own_stages,
    prm_trainer=prm_trainer,
    estimator=parts.estimator.build(resources),
    refinements=built(*parts.refinements),
    learner=learner,
    copies=Copies(parts.copies, learner, scorer, sample),
    has_separate_critic=parts.has_separate_critic,
    hooks=built(*parts.hooks) + own_hooks,
    schedule=parts.learner.optimizer.learning_rates(resources, length),
    role_estimators={role: x.build(resources) for role, x in parts.roles.estimators.items()},
  )
  pieces = policy, scorer, demonstrator, engine, resources, players, held_out_pairs(parts, spec)
  return Assembly(loop, rollouts, spec, *pieces, held_out_for_prm(parts, spec))


def held_out_sets(
  parts: Parts, envs: Mapping[str, Environment[Any]], built: Assembly
) -> dict[str, HeldOut]:
  """This returns the main held-out tasks, whose name is empty, and those of each evaluation set."""

  def held_out(own: Parts, spec: EpisodeSpec, engine: EngineConfig) -> HeldOut:
    lineup = built.players.prepared(own.roles.lineup(spec.env, trains=False))
    if (count := 1 + len(lineup.other_engines(trains=False))) > engine.engines:
      engine = dataclasses.replace(engine, engines=count)
    return HeldOut(
      spec.env.tasks("eval")[: own.eval.tasks],
      dataclasses.replace(built.rollouts.worker, spec=dataclasses.replace(spec, lineup=lineup)),
      built.rollouts.new_engine
      if parts.rollout.endpoint
      else functools.partial(PagedEngine, engine),
      functools.partial(built.players.engine, engine),
      own.memory.reader() if own.memory else None,
    )

  sets = {"": held_out(parts, built.spec, main := built.engine_config)}
  for name, own in parts.eval_sets.items():
    resources = dataclasses.replace(built.resources, env=envs[name], rollout=own.rollout)
    terms = own.reward.episode_terms(resources)
    spec = EpisodeSpec(envs[name], built.spec.chat, own.rollout.budgets, terms)
    engine = engine_config(own.rollout, main.decoder, main.stops, jax.process_count())
    sets[name] = held_out(own, spec, engine)
  return sets


def measurer(parts: Parts, resources: LoopResources) -> Measurer:
  """This builds the user's own metrics, each under the time limit of a call."""
  return Measurer({n: resources.limited(x.build(resources)) for n, x in parts.log.metrics.items()})


def engine_config(
  rollout: Rollout,
  decoder: Decoder,
  stops: StopCompiler,
  all_hosts: int,
  others: Sequence[str] = (),
) -> EngineConfig:
  """This sizes the inference engine for those of a run's hosts that share it.

  The engines of the `others`, who are further players, get the same sizes.
  """
  slots = rollout.slots or -(-rollout.tasks_in_flight // all_hosts) * rollout.sampled_group_size
  slots *= host_count(decoder)
  return EngineConfig(
    decoder, stops, rollout.max_tokens, slots, rollout.cache_tokens, 1 + len(others)
  )


def _check_own_values(groups: Sequence[Group], step: Step) -> Sequence[Group]:
  """This stage refuses what the user's parts wrote into the `Step`, if it could not be saved."""
  hosts.each(lambda: check_memory_and_metrics(step, ["step", *metrics.names()]))
  return groups
