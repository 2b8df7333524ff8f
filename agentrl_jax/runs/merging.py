"""This module merges checkpoints or models into one Hugging Face folder, for `agentrl merge`."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict

from agentrl_jax.core.errors import InputError
from agentrl_jax.models import lora, merging
from agentrl_jax.models.huggingface.names import tensor_names
from agentrl_jax.runs import directory, exporting, saved


def merge(
  names: Sequence[str], out: Path, method: str, base: str | None, rescale: float, dtype: str
) -> str:
  """This merges the named models, writes the result to `out`, and returns a report to print.

  `method` is "mean" or "ram". RAM merges the models' differences from `base`, which by default is
  the runs' common step 0. All the models are in the host's memory at once.
  """
  if len(names) < 2:
    raise InputError("Give two or more to merge. `agentrl export` writes a single one.")
  if method == "mean" and (base or rescale != 1):
    raise InputError("--base and --rescale are for --method=ram.")
  if not 0 < rescale < np.inf:
    raise InputError("--rescale must be a number above 0, such as 1.2.")
  with exporting.new_folder(out) as folder:
    first = _load(names[0])
    models = [_dense(first), *(_load_matching(first, name) for name in names[1:])]
    if method == "mean":
      merged, report = merging.average(models), _seed_warning(names)
    else:
      origin = _load_matching(first, base) if base else _common_reference(first, names)
      merged, report = merging.ram(origin, models, rescale), _sparsity(names, origin, models)
    decoder = dataclasses.replace(first.decoder, lora_rank=0, quantization="none")
    policy = first._replace(decoder=decoder, params=unflatten_dict(merged, sep="/"))
    exporting.write_policy(folder, policy, dtype)
  return f"{report}Wrote {out}."


def _load(name: str) -> saved.SavedPolicy:
  try:
    return saved.load_named(name, saved.host_mesh())
  except InputError as error:
    raise InputError(f"Cannot load {name}: {error}") from error


def _dense(policy: saved.SavedPolicy) -> merging.Flat:
  """This returns the weights that an export would have, with any LoRA adapters merged in."""
  decoder, params, flat = policy.decoder, policy.params, flatten_dict(policy.params, sep="/")

  def weight(name: str) -> np.ndarray:
    if not name.startswith("layers/"):
      return np.asarray(flat[name], np.float32)
    layers = range(len(params["layers"][own := name.removeprefix("layers/")]))
    return np.stack([lora.merged(decoder, params["layers"], own, index) for index in layers])

  return {name: weight(name) for name in tensor_names(decoder.architecture)}


def _load_matching(first: saved.SavedPolicy, name: str) -> merging.Flat:
  """This returns a model's dense weights, if it has the tokenizer and architecture of `first`."""
  other = _load(name)
  if not other.chat.has_tokens_of(first.chat):
    raise InputError(f"{name} has another tokenizer than the first. Give models of one base.")
  own, theirs = (dataclasses.asdict(each.decoder.architecture) for each in (first, other))
  if differences := [
    f"{key} is {theirs[key]}, not {x}" for key, x in own.items() if x != theirs[key]
  ]:
    raise InputError(f"{name} is unlike the first: {differences[0]}. Give models of one base.")
  return _dense(other)


def _common_reference(first: saved.SavedPolicy, names: Sequence[str]) -> merging.Flat:
  """This returns the weights of step 0, which must be the same in all the runs."""
  runs = [saved.run_and_step(name) for name in names]
  if None in runs:
    raise InputError("RAM needs --base, the model that these were all fine-tuned from.")
  references = (
    _load_matching(first, f"{workdir}@0") for workdir in {run[0] for run in runs if run}
  )
  base = next(references)
  if any(not np.array_equal(base[name], other[name]) for other in references for name in base):
    raise InputError("These runs began RL from different weights. Give RAM their common --base.")
  return base


def _seed_warning(names: Sequence[str]) -> str:
  configs = [directory.read_config(run[0]) for run in map(saved.run_and_step, names) if run]
  new = (c for c in configs if c.model.source == "scratch" and not c.model.checkpoint)
  if len({config.seed for config in new}) > 1:
    return "Warning: these began from different random weights, so their mean is of little use.\n"
  return ""


def _sparsity(names: Sequence[str], base: merging.Flat, models: Sequence[merging.Flat]) -> str:
  """This reports the share of the weights that each model changed.

  If every model changed nearly all of them, RAM is nearly the mean.
  """
  size = sum(weight.size for weight in base.values())
  return "".join(
    f"{name} changed {(shared + unique) / size:.1%} of the weights, {unique / size:.1%} alone.\n"
    for name, shared, unique in zip(names, *merging.overlap(base, models), strict=True)
  )
