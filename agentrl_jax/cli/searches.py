"""This module is the command `agentrl eval --search`, which compares test-time searches."""

import argparse
import functools
import json
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from agentrl_jax.config import identity, loading, validation
from agentrl_jax.core.copies import CRITIC
from agentrl_jax.core.errors import InputError
from agentrl_jax.core.paths import path_of
from agentrl_jax.core.records import POLICY
from agentrl_jax.core.store import RunStore, read_run_config
from agentrl_jax.envs import Environment
from agentrl_jax.learner.optimizer import abstract_trained
from agentrl_jax.models import lora
from agentrl_jax.parts import requirements
from agentrl_jax.parts.monitoring import SEARCHES
from agentrl_jax.parts.tree import Parts
from agentrl_jax.prm.heads import Critic
from agentrl_jax.prm.protocol import Models, ProcessReward
from agentrl_jax.prm.reward_models import Classifier
from agentrl_jax.runs import saved, saved_classifiers, saved_prms
from agentrl_jax.runs.checkpoints import Checkpoints
from agentrl_jax.training import evaluation, searching


def evaluate(
  args: argparse.Namespace, config: ConfigDict, env: Environment[Any], step: int | None
) -> None:
  """This prints each search's success and cost. `step` is None for a Hugging Face model."""
  if unknown := [method for method in args.search if method not in SEARCHES]:
    raise InputError(f"--search has no {unknown[0]!r}. Choose from {', '.join(SEARCHES)}.")
  if args.prm and args.guide == "value":
    raise InputError("--prm and --guide=value name two guides. Give one.")
  workdir, chosen, has_phases = path_of(args.policy), {}, bool(config.phases)
  if has_phases and any(key.startswith("prm.") for key in args.overrides):
    raise InputError("A run with phases is searched with the PRM of its step. Leave out prm keys.")
  loading.assign(config, "phases", [])
  for method in args.search:
    flags = {"method": method, "budgets": args.budgets, "guide": "prm" if args.prm else args.guide}
    for key in filter(flags.get, flags):
      loading.assign(config, f"eval.search.{key}", flags[key])
    parts = validation.choose_parts(validation.resolve(config, stored=True), stored=True)
    search: Any = parts.eval.search
    requirements.check_methods(method, search, env)
    chosen[method] = search
  requirements.check_samples_differ(parts.eval.temperature)
  prm: saved_prms.LoadedPrm | Classifier | None = None
  critic = ""
  if args.search != ["majority"] and search.guide == "prm":
    prm = _prm(args.prm, workdir, step, None if has_phases else config, parts)
  elif args.search != ["majority"]:
    requirements.check_critic(step is not None and bool(critic := _critic_at(workdir, step)))

  policy = saved.load_pretrained(parts.model) if step is None else saved.load_policy(workdir, step)
  scorer: ProcessReward
  if isinstance(prm, Classifier):
    scorer, models = prm, Models({}, {}, {})
  elif prm:
    if not isinstance(prm.prm, Classifier):  # It reads text.
      saved_prms.check_same_tokenizer(prm.chat, policy.chat)
    scorer, models = prm.prm, prm.models
  else:
    scorer, params = Critic(parts.learner.scorer(policy.decoder, parts.rollout)), policy.params
    if critic == CRITIC and step is not None:
      like = abstract_trained(policy.decoder)
      own = Checkpoints(workdir / "checkpoints").restore_params(step, like, f"{CRITIC}_params")
      params = lora.join(own, params)
    models = Models(params, {}, {})
  guide = functools.partial(scorer.prm_scores, models)
  sizes = parts.eval.tasks, max(search.budgets)
  inputs = parts.seed, *evaluation.worker_and_engine(parts.rollout, env, policy, *sizes), guide
  rows = {
    method: searching.Searcher(search, parts.eval, *inputs).evaluate(show=parts.log.progress)
    for method, search in chosen.items()
  }
  summary = {"policy": args.policy, "step": step, **vars(parts.eval.sampling), "search": rows}
  print(json.dumps(summary) if args.json else searching.as_text(rows))


def _critic_at(workdir: Path, step: int) -> str:
  """This names the model whose value head the run had trained by a step, or is empty."""
  config = identity.stored_config(identity.recorded_at(read_run_config(RunStore(workdir)), step))
  return (CRITIC if config.critic.separate else POLICY) * bool(config.loss.value_coef)


def _prm(
  other: Path | None, workdir: Path, step: int | None, config: ConfigDict | None, parts: Parts
) -> saved_prms.LoadedPrm | Classifier:
  if other and saved_classifiers.is_hugging_face(other):
    return Classifier(*saved_classifiers.load(str(other)))
  if not other and (step is None or (config and not parts.prm)):
    raise InputError(
      f"{workdir} has no PRM to guide a search. Give one with --prm, use --guide=value after PPO, "
      "or search by majority."
    )
  prm = saved_prms.load(other) if other else saved_prms.load(workdir, step, config)
  requirements.check_guide(prm.prm.reads_gold())
  return prm
