"""This module samples what parts ask for beyond a step's rollouts, with any of the run's models."""

import dataclasses
from collections.abc import Sequence

from agentrl_jax.core.errors import StoppedError
from agentrl_jax.core.records import POLICY, Episode, Feedback, Message, Segment, Task, Turn
from agentrl_jax.core.sampling import Sampling
from agentrl_jax.core.seeding import Address
from agentrl_jax.core.step import Step
from agentrl_jax.distributed import hosts
from agentrl_jax.inference.engine import Sample
from agentrl_jax.models.decoder import Params
from agentrl_jax.rollout.context import RolloutContext, collect, independent
from agentrl_jax.rollout.episode import prompt_segment
from agentrl_jax.rollout.requests import EpisodeRequest, GroupRequest
from agentrl_jax.rollout.resampling import sample_actions
from agentrl_jax.training.rollouts import Rollouts


def actions(
  rollouts: Rollouts,
  sampling: Sampling,
  params: Params,
  contexts: Sequence[Segment],
  address: Address,
) -> list[Turn]:
  """This samples one action after each context. The hosts share the work."""

  def own(context: RolloutContext) -> list[Sample]:
    found = sample_actions(context, {(*address, n): contexts[n] for n in hosts.own(len(contexts))})
    # Every host has the contexts, so they are not sent.
    return [x._replace(action=dataclasses.replace(x.action, parent=None)) for x in found]

  def turn(context: Segment, sample: Sample) -> Turn:
    action, chat = dataclasses.replace(sample.action, parent=context), rollouts.worker.spec.chat
    text = chat.open_thought(context.tokens) + chat.decode(action.tokens)
    return Turn(action, text, Feedback(), masked=sample.masked)

  return list(map(turn, contexts, rollouts.run(params, sampling, own))) if contexts else []


def replies(
  rollouts: Rollouts,
  sampling: Sampling,
  most: int,
  prompts: Sequence[Sequence[Message]],
  step: Step,
) -> list[str]:
  """This returns the policy's reply to each prompt, without any tools.

  A reply that is cut off at `most` tokens loses its unfinished line.
  """
  chat = rollouts.worker.spec.chat
  contexts = [prompt_segment(chat, prompt) for prompt in prompts]

  def text_of(context: Segment, sample: Sample) -> str:
    text = chat.decode(sample.action.tokens)
    return chat.open_thought(context.tokens) + (
      text if sample.stopped else text.rpartition("\n")[0]
    )

  def own(context: RolloutContext) -> list[str]:
    after: dict[Address, Segment] = {
      (step.seed, "replies", step.number, n): contexts[n] for n in hosts.own(len(contexts))
    }
    samples = sample_actions(context, after, most)
    for error in (sample.error for sample in samples if sample.error):
      raise StoppedError(f"The policy could not write its notes: {error}")
    return list(map(text_of, after.values(), samples))

  return rollouts.run(step.models[POLICY].params, sampling, own)


def greedy_episodes(
  rollouts: Rollouts, params: Params, hinted: Sequence[tuple[Task, str]]
) -> list[Episode]:
  """This plays each task greedily, with its hint in the prompt and without reward terms."""
  spec = dataclasses.replace(rollouts.worker.spec, reward_terms={})
  requests = [
    GroupRequest(("greedy", task.id), task, (EpisodeRequest(spec.budgets, hint=hint),))
    for task, hint in hinted
  ]

  def own(context: RolloutContext) -> list[Episode]:
    context.worker = dataclasses.replace(context.worker, spec=spec)
    groups = collect(context, independent, [requests[n] for n in hosts.own(len(requests))])
    return [group.episodes[0] for group in groups]

  return rollouts.run(params, Sampling(0.0), own, [task for task, _ in hinted])
