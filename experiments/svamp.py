"""python -m experiments.svamp split FILE [--stories] | cost RUN ...

`split` prints the parts of SVAMP, and how like a training problem their problems are. `cost` prints
the tokens that runs of the `svamp` config have processed in training, for comparing at equal cost.
"""

import argparse
import itertools
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from agentrl_jax import InputError
from agentrl_jax.analysis.runs import Run
from agentrl_jax.cli.configs import config_of, parts_of
from agentrl_jax.core.store import RunStore
from agentrl_jax.data.stories import similarities
from agentrl_jax.envs.svamp import Svamp
from agentrl_jax.rollout.runner import EpisodeSpec
from agentrl_jax.runs import directory
from agentrl_jax.training.demonstrators import Demonstrator


def print_split(file: str, *, with_stories: bool) -> None:
  """This prints each held-out part's leakage, beside that of a split that ignores the stories."""
  parts = Svamp(file).parts
  tasks = [task for part in parts.values() for task in part]
  names = np.array([name for name, part in parts.items() for _ in part])
  texts = [task.data["question"] for task in tasks]
  similarity, shuffled = similarities(texts), np.random.default_rng(0).permutation(names)
  for name, part in parts.items():
    stories = sorted({task.data["story"] for task in part})
    print(f"{name}: {len(part)} problems in {len(stories)} stories")
    for split, places in [("by story", names), ("at random", shuffled)] * (name != "train"):
      nearest = similarity[np.ix_(places == name, places == "train")].max(1)
      print(
        f"  {split}: the nearest training problem has a median similarity of "
        f"{np.median(nearest):.2f} and at most {nearest.max():.2f}"
      )
    for story in stories * with_stories:
      own = [index for index, task in enumerate(tasks) if task.data["story"] == story]
      print(f"  story {story}", *sorted(f"    {texts[index]}" for index in own), sep="\n")


class Cost(NamedTuple):
  """This counts tokens. What a step's episodes share, such as a group's prompt, counts once."""

  sampled: int  # These had only a forward pass. Only prompts are shared here.
  trained: int  # These had a forward and a backward pass. Those of tied groups have neither.
  total: int  # This is in forward passes of one token, each about two FLOPs for every weight.


def cost_of(workdir: Path) -> Cost:
  """This returns the cost of a run's cold start and RL steps."""
  parts, run = parts_of(config_of(workdir, {}), {}, for_run=True), Run(workdir)
  if parts.loss.kl or parts.loss.entropy_coef or parts.loss.critic or parts.prm:
    raise InputError(
      f"The cost of {workdir} would be too low, since the count leaves out the passes for a KL "
      "penalty, an entropy bonus, a critic and a PRM. Compare runs that have none of these."
    )
  env = parts.build_environment()
  _, chat = parts.model.describe(directory.saved_tokenizer(RunStore(workdir)))
  demonstrator = Demonstrator(env, parts.cold_start, parts.env, parts.rollout, parts.seed)
  spec, sampled, trained = EpisodeSpec(env, chat, parts.rollout.budgets), 0, 0
  for step in range(1, parts.cold_start.steps + 1):
    shown = demonstrator.episodes(step, spec)
    trained += _distinct(turn.action.all_tokens() for e in shown for turn in e.turns)
  for row in run.metrics:
    episodes = [each["turns"] for each in run.transcripts("train", row["step"])]
    if len(episodes) != row["spent/episodes"]:
      raise InputError(
        f"{workdir} lacks transcripts of step {row['step']}. Train with log.episodes_every=1, "
        "log.episodes of a whole batch, and log.keep of all the steps."
      )
    episodes = list(filter(None, episodes))
    prompts = [turns[0]["input_tokens"] for turns in episodes]
    whole = [
      [x for t in turns for x in t["input_tokens"] + t["action_tokens"]] for turns in episodes
    ]
    sampled += _distinct(prompts) + sum(map(len, whole)) - sum(map(len, prompts))
    untied = _distinct(itertools.compress(whole, (any(e[0]["advantages"]) for e in episodes)))
    trained += untied * parts.learner.epochs
    if parts.learner.epochs * parts.learner.minibatches > 1:  # It scores the batch first.
      sampled += _distinct(whole)
  # A backward pass costs two forward passes, or one if LoRA freezes the weights.
  return Cost(sampled, trained, sampled + trained * (2 if parts.model.lora else 3))


def _distinct(sequences: Iterable[Sequence[int]]) -> int:
  """This counts the nodes of the sequences' prefix tree."""
  return len({tuple(each[: end + 1]) for each in sequences for end in range(len(each))})


def main() -> None:
  parser = argparse.ArgumentParser(usage=__doc__)
  parser.add_argument("command", choices=["split", "cost"])
  parser.add_argument("paths", nargs="+", type=Path)
  parser.add_argument("--stories", action="store_true", help="also print each story's problems")
  arguments = parser.parse_args()
  try:
    for path in arguments.paths:
      if arguments.command == "split":
        print_split(str(path), with_stories=arguments.stories)
      else:
        print("{}: {:,} sampled, {:,} trained, a cost of {:,}".format(path, *cost_of(path)))
  except InputError as error:
    parser.exit(2, f"{error}\n")


if __name__ == "__main__":
  main()
