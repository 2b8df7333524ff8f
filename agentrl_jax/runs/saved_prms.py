"""This module loads a PRM from a run's checkpoint or an exported folder, and exports one."""

import dataclasses
import types
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
from ml_collections import ConfigDict

from agentrl_jax.config.identity import recorded_at, restored_config, stored_config
from agentrl_jax.config.loading import flatten
from agentrl_jax.config.validation import choose_parts
from agentrl_jax.core import aliases, storage
from agentrl_jax.core.errors import InputError
from agentrl_jax.core.paths import path_of
from agentrl_jax.core.records import Group, Message, Task
from agentrl_jax.core.saved_steps import StepChoice, step_of
from agentrl_jax.core.store import RunStore, read_run_config
from agentrl_jax.data import steps
from agentrl_jax.data.messages import parse
from agentrl_jax.learner.optimizer import abstract_trained
from agentrl_jax.models import lora
from agentrl_jax.models.decoder import Decoder, Params
from agentrl_jax.models.huggingface.writing import write_model
from agentrl_jax.models.sharding import make_mesh
from agentrl_jax.parts import requirements
from agentrl_jax.parts.model import Model
from agentrl_jax.parts.phases import spans_of
from agentrl_jax.parts.prms import PRMS
from agentrl_jax.parts.resources import LoopResources
from agentrl_jax.prm.linear import Linear
from agentrl_jax.prm.protocol import Learned, Models, ProcessReward, assessed, models_read, sigmoid
from agentrl_jax.prm.reward_models import Classifier, RewardModel, classifier_scores
from agentrl_jax.rollout.demonstrations import tokenize_whole
from agentrl_jax.runs import directory, saved_classifiers
from agentrl_jax.runs.checkpoints import Checkpoints
from agentrl_jax.text.chat import ChatFormat
from agentrl_jax.text.native_calls import resolve_syntax, syntax_named

_INDEX = "prm.json"
_ITEMS = {"reference": "start"}  # An export stores this model under another name.


@aliases.old_fields
class Scores(NamedTuple):
  """These are the scores that a saved PRM gives to one conversation."""

  steps: list[float]  # There is one reward for each of the assistant's messages.
  prm_score: float  # This scores the whole conversation. Search ranks by it.


class _Source:
  """This is a place that holds a PRM: one step of a run, or an exported folder.

  `recorded` is the run's config.json as of that step's phase, and `config` its config, which only
  describes the user's objects.
  """

  def __init__(self, folder: Path, step: StepChoice = None) -> None:
    self.folder, self.exported, self._reference = folder, (folder / _INDEX).exists(), 0
    if self.exported:
      index = storage.read_versioned(folder / _INDEX, storage.PRM_FORMAT, "an exported PRM's index")
      self.recorded, self.step = index["run"], index["step"]
    elif (folder / "checkpoints").exists():
      whole, self.step = read_run_config(RunStore(folder)), step_of(folder, step)
      self.recorded = recorded_at(whole, self.step)
      spans = spans_of(whole.get("phases", []), self.step)
      self._reference = max((x.reference for x in spans if x.start < self.step), default=0)
    else:
      raise InputError(f"There is no PRM in {folder}. Give a run, or an `agentrl export --prm`.")
    self.config = stored_config(self.recorded)
    self.checkpoints = Checkpoints(folder / "checkpoints")
    self.tokenizer = directory.saved_tokenizer(RunStore(folder))

  def weights(self, model: str, like: Params) -> Params:
    """This loads the trained weights, shaped `like` these, of the model that `Models` so names."""
    in_run = {"policy": (self.step, "params"), "reference": (self._reference, "params")}
    step, name = in_run.get(model, (self.step, "prm_params"))
    step, name = (self.step, _ITEMS.get(model, model)) if self.exported else (step, name)
    return self.checkpoints.restore_params(step, like, name)


class LoadedPrm(NamedTuple):
  """This is a PRM with the weights that it reads, and where they came from."""

  prm: ProcessReward
  models: Models
  decoder: Decoder
  chat: ChatFormat
  source: _Source
  frozen: Params  # These are the base weights of LoRA.


@dataclasses.dataclass(frozen=True)
class SavedPrm:
  """A saved PRM scores conversations outside a run. `load_prm` returns one."""

  _loaded: LoadedPrm | Classifier

  def score(self, messages: Sequence[Mapping[str, Any]], *, gold: str | None = None) -> Scores:
    """This scores OpenAI-style messages. `gold` is the right answer, if the PRM reads it."""
    if isinstance(messages, str) or not all(isinstance(each, Mapping) for each in messages):
      raise InputError('Give one conversation: a list of {"role", "content"} dicts.')
    if isinstance(own := self._loaded, Classifier):
      return _classified(own, [entry.message for entry in parse("messages", list(messages))])
    prm, models, _, chat, source, _ = own
    if prm.reads_gold() and gold is None:
      raise InputError("This PRM reads the task's right answer. Give `gold`.")
    config = source.config
    name = resolve_syntax(config.env.syntax, None if source.tokenizer else chat)
    syntax, stop_strings = syntax_named(name), source.recorded["stop_strings"]
    conversation = steps.conversation_of("messages", list(messages), syntax)
    episode = tokenize_whole(conversation, chat, config.rollout.max_tokens, stop_strings)
    episode = dataclasses.replace(episode, task=Task("", data={"gold": gold}))
    outputs = prm.read(models, [episode])
    [episode] = assessed(prm, outputs, [Group(episode.task, (episode,))])[0].episodes
    return Scores([turn.score for turn in episode.turns], episode.prm_score or 0.0)


def _classified(prm: Classifier, messages: Sequence[Message]) -> Scores:
  if not messages or messages[-1].role != "assistant":
    raise InputError("messages: end the conversation with the assistant's reply, which is scored.")
  [score] = classifier_scores(prm.reader, prm.params, prm.chat, [messages])
  replies = sum(message.role == "assistant" for message in messages)
  return Scores([0.0] * (replies - 1) + [float(score)], float(sigmoid(score)))


def load_prm(path: str | Path, step: StepChoice = None) -> SavedPrm:
  """This loads an exported PRM, a run's, or a Hugging Face sequence classifier, onto one device.

  `step` is a saved step or "best". By default it is the run's newest.
  """
  if saved_classifiers.is_hugging_face(folder := path_of(path)):
    return SavedPrm(Classifier(*saved_classifiers.load(str(path))))
  return SavedPrm(load(folder, step))


def load(folder: Path, step: StepChoice = None, config: ConfigDict | None = None) -> LoadedPrm:
  """This loads a PRM. A resolved `config` can replace the run's own `prm` keys."""
  source = _Source(folder, step)
  own = choose_parts(restored_config(source.recorded, ("prm.",)), stored=True)
  chosen = own.prm if config is None else choose_parts(config, stored=True).prm
  if not chosen:
    raise InputError(f"The run in {source.folder} has no PRM. Train one, as with method=oprl.")
  requirements.check_stands_alone(chosen.plays_tasks)
  architecture, chat = own.model.describe(source.tokenizer)
  decoder = own.model.decoder(architecture, make_mesh())
  env: Any = types.SimpleNamespace(gold=lambda task: str(task.data["gold"]))
  scorer = own.learner.scorer(decoder, own.rollout)
  try:
    prm = chosen.build(LoopResources(env, chat, env, own.rollout, scorer, saved_classifiers.load))
  except InputError as error:
    if source.config.prm.name == "classifier":
      raise
    file = source.folder / (_INDEX if source.exported else "config.json")
    raise InputError(
      f"{error}\nThe run only names a part of your own. Mend it in {file}."
    ) from None
  trained, has_weights = source.config.prm.name, isinstance(prm, Learned | Linear)
  if config and has_weights and config.prm.name in PRMS.parts.keys() - {trained}:
    raise InputError(f"The PRM of {source.folder} is {trained}, so leave prm.name at that.")
  frozen = own.model.frozen_params(decoder)
  source.checkpoints.check_frozen(source.step, frozen)
  like = dict.fromkeys(models_read(prm), abstract_trained(decoder))
  like |= {"prm": prm.abstract_state().params} if isinstance(prm, Linear) else {}
  models = {name: lora.join(source.weights(name, each), frozen) for name, each in like.items()}
  weights = Models(*(models.get(name, {}) for name in Models._fields))
  return LoadedPrm(prm, weights, decoder, chat, source, frozen)


def write(workdir: Path, step: int, out: Path) -> None:
  """This exports a run's PRM: the weights that it reads, without their optimizer's state."""
  directory.check_holds_checkpoints(out)
  loaded = load(workdir, step)
  if not isinstance(loaded.prm, Learned | Linear):
    raise InputError(f"The PRM of {workdir} has no weights of its own, so there is none to export.")
  decoder, models = loaded.decoder, loaded.models._asdict()
  items = {_ITEMS.get(n, n): lora.split(decoder, models[n])[0] for n in models_read(loaded.prm)}
  if isinstance(loaded.prm, Linear):  # `lora.split` does not know these weights.
    items["prm"] = {name: models["prm"][name] for name in loaded.prm.abstract_state().params}
  Checkpoints(out / "checkpoints").save_items(step, items, loaded.frozen)
  if tokenizer := loaded.source.tokenizer:
    (out / "tokenizer.model").write_bytes(tokenizer)
  index = {"format_version": storage.PRM_FORMAT, "step": step, "run": loaded.source.recorded}
  storage.write_json(out / _INDEX, index)


def write_classifier(workdir: Path, step: int, out: Path, dtype: str) -> None:
  """This exports a run's reward model as a Hugging Face sequence classifier."""
  loaded = load(workdir, step)
  if not isinstance(loaded.prm, RewardModel):
    raise InputError(
      f"The PRM of {workdir} is not reward_model or dr_irl, so it has no classifier to write."
    )
  source, params = loaded.source.config.model.source, jax.device_get(loaded.models.prm)
  origin = None if source == "scratch" else source
  write_model(out, loaded.decoder, params, loaded.chat, origin, dtype, as_classifier=True)


def weights_for(
  recorded: dict[str, Any], model: Model, decoder: Decoder, chat: ChatFormat
) -> Params:
  """This loads the weights of `prm.source` for the run whose config.json is `recorded`."""
  ours = flatten(recorded)
  if saved_classifiers.is_hugging_face(path_of(ours["prm.source"])):
    raise InputError(
      f"There is no run or `agentrl export --prm` in prm.source={ours['prm.source']}. For a "
      "Hugging Face model, set prm.name=classifier and prm.classifier."
    )
  theirs = flatten((source := _Source(path_of(ours["prm.source"]))).config)
  sizes = [f"model.{size}" for size in "layers width heads kv_heads mlp_width".split()]
  sight = "model.image_size", "model.patch_size", "model.train_tower"
  keys = ["lora.alpha"] * bool(model.lora) + sizes * bool(model.scratch)
  for key in ("prm.name", "model.source", "lora.rank", "model.quantization", *keys, *sight):
    if ours[key] != theirs[key]:
      raise InputError(f"prm.source has {key}={theirs[key]}, and this run {ours[key]}. Match it.")
  check_same_tokenizer(model.describe(source.tokenizer)[1], chat)
  source.checkpoints.check_frozen(source.step, model.frozen_params(decoder))
  return source.weights("prm", abstract_trained(decoder))


def check_same_tokenizer(prm: ChatFormat, policy: ChatFormat) -> None:
  """This refuses a PRM whose tokenizer is not the policy's."""
  if not prm.has_tokens_of(policy):
    raise InputError(
      "The PRM has another tokenizer than the policy. Train it on the same pretrained family or, "
      "from scratch, with the same environment, cold start and seed. A reward model's "
      "`agentrl export --classifier` works with any tokenizer."
    )
