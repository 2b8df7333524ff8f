"""A small model with a thinking template samples within a budget, trains and is exported."""

import dataclasses

import numpy as np
import pytest

import agentrl_jax
from agentrl_jax import cli
from agentrl_jax.core.sampling import Sampling
from agentrl_jax.core.serialization import episode_from_json, episode_to_json
from agentrl_jax.inference.engine_config import EngineConfig, stop_compiler
from agentrl_jax.inference.paged import PagedEngine
from agentrl_jax.learner import batches
from agentrl_jax.rollout.episode import Budgets
from agentrl_jax.rollout.runner import EpisodeSpec
from agentrl_jax.rollout.worker import RolloutWorker
from tests import support
from tests.text import templates
from tests.text.templates import FAMILIES
from tests.text.test_thinking import (
  TASK,
  Listener,
  chat_of,
  reference,
)


@pytest.mark.slow
@pytest.mark.ci
def test_the_budget_ends_a_thought_with_tokens_that_are_not_trained(tmp_path):
  chat = chat_of(tmp_path, "qwen3_thinking")
  architecture = dataclasses.replace(support.TINY, token_count=len(chat.pieces))
  decoder = support.decoder(architecture=architecture)
  params, ending = support.random_params(decoder), tuple(chat.encode("\n</think>\n\n"))
  engine = PagedEngine(EngineConfig(decoder, stop_compiler(decoder, chat.pieces), 128, 8))
  engine.load(params, version=0)
  env = Listener()
  env.stop_strings = tuple("abcdefghijklmnopqrstuvwxyz")

  def turns(budget):
    budgets = Budgets(1, 128, 30, 16, max_thinking_tokens=budget)
    worker = RolloutWorker(EpisodeSpec(env, chat, budgets))
    return worker.roll_out(engine, {(0,): TASK}, 8, Sampling(2.0))[0].episodes

  closed, end = 0, 12 + len(ending)
  for free, episode in zip(turns(0), turns(12), strict=True):
    [turn], before = episode.turns, free.turns[0].action.tokens
    tokens, trained = turn.action.tokens, batches.unmasked([episode], 30)[0]
    if len(before) <= 12 or "</think>" in chat.decode(before[:12]):
      assert tokens == before and not turn.masked
      continue
    closed += 1
    assert tokens[:end] == before[:12] + ending and len(tokens) > end
    assert list(np.flatnonzero(~trained[: len(tokens)])) == list(range(12, end))
    expected = support.plain_logprobs(params, support.context_of(turn), tokens, 2.0, decoder)
    np.testing.assert_allclose(turn.action.logprobs[end:], expected[end:], atol=1e-4)
    assert episode_from_json(episode_to_json(episode), TASK).turns[0].masked == turn.masked
  assert closed >= 4
  cramped = [turn.masked for episode in turns(29) for turn in episode.turns if turn.masked]
  assert cramped and all(masked.index(True) == 15 for masked in cramped)


@pytest.mark.slow
@pytest.mark.ci
def test_a_thinking_model_trains_plays_scores_and_exports(tmp_path, capsys):
  (model := tmp_path / "model").mkdir()
  support.write_llama(model)
  templates.write_tokenizer(model, FAMILIES["qwen3_5"][0], special=True)
  rows = [{"question": f"{n}+{n}?", "answer": f"<<{n}+{n}={2 * n}>>\n#### {2 * n}"} for n in (1, 2)]
  data, run = support.write_rows(tmp_path / "tasks.jsonl", rows), tmp_path / "run"
  overrides = (
    f"model.source={model} model.template_variables.enable_thinking=true env.name=qa "
    f"env.syntax=auto data.train={data} data.eval={data} steps=1 cold_start.steps=1 method=oprl "
    "cold_start.batch_size=2 cold_start.expert_rate=1 rollout.max_tokens=768 rollout.max_turns=2 "
    "rollout.max_turn_tokens=16 rollout.max_thinking_tokens=4 rollout.tasks=2 rollout.top_k=20"
  )
  agentrl_jax.train(support.smoke(overrides), run)
  capsys.readouterr()
  cli.main(["play", "--workdir", str(run)])
  shown = capsys.readouterr().out
  assert "<think>" in shown and "</think>" in shown and "tools: calculator" in shown
  call = {"function": {"name": "calculator", "arguments": {"expression": "1+1"}}}
  messages = [{"role": "user", "content": "1+1?"}, {"role": "assistant", "tool_calls": [call]}]
  messages += [{"role": "tool", "content": "2"}, {"role": "assistant", "content": "2"}]
  assert np.isfinite(steps := agentrl_jax.load_prm(run).score(messages).steps).all()
  assert len(steps) == 2
  cli.main(["export", str(run)])
  asked = {"conversation": messages[:1], "add_generation_prompt": True, "tokenize": False}
  assert reference(run / "export").apply_chat_template(**asked).endswith("assistant\n<think>\n")


def test_a_variable_becomes_the_templates_default(tmp_path):
  """An export writes this template, so transformers then renders the prompts of the run."""
  templates.write_tokenizer(tmp_path, chat_of(tmp_path, "qwen3_5", enable_thinking=False).template)
  asked = {"add_generation_prompt": True, "tokenize": False}
  render, messages = reference(tmp_path).apply_chat_template, [{"role": "user", "content": "?"}]
  assert render(messages, **asked).endswith("</think>\n\n")
  assert render(messages, **asked, enable_thinking=True).endswith("assistant\n<think>\n")
