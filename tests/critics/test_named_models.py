"""Model copies: their updates against a plain model's, and a user's critic in whole runs."""

import dataclasses
import json

import jax
import numpy as np
import optax
import pytest

import agentrl_jax
from agentrl_jax import InputError, Step, cli
from agentrl_jax.algos import critics
from agentrl_jax.algos.aggregation import token_mean
from agentrl_jax.config.validation import resolve
from agentrl_jax.critics.separate import train_critic
from agentrl_jax.learner.gradients import Loss
from agentrl_jax.learner.hooks import UpdatePlan
from agentrl_jax.learner.optimizer import Optimizer, init_state
from agentrl_jax.parts import ModelCopy, Needs
from agentrl_jax.prm.heads import Critic
from agentrl_jax.prm.named_models import Copies, NamedModels
from agentrl_jax.prm.scorer import LIKELIHOOD, ModelScorer
from agentrl_jax.runs import saved
from agentrl_jax.runs.checkpoints import Checkpoints
from agentrl_jax.training.abstract_run import AbstractRun
from agentrl_jax.training.memory_estimate import stages
from agentrl_jax.training.run import run
from agentrl_jax.training.topology import slice_named
from tests import support
from tests.offline.test_batch_losses import learner_of

EPISODES = [
  support.episode([1, 2], [3, 4], [5], [6], rewards=[0, 1]),
  support.episode([1, 2], [7], rewards=[0.5]),
]
SGD = Optimizer(max_grad_norm=0, custom=optax.sgd)


def models_of(*declared):
  learner = dataclasses.replace(learner_of(None), optimizer=SGD)
  plain = dataclasses.replace(learner, loss=LIKELIHOOD, aggregation=lambda mask, turn: mask)
  copies = Copies(declared, learner, ModelScorer(plain), None)
  states = {"policy": init_state(learner.decoder, SGD, support.random_params(learner.decoder))}
  return NamedModels(copies, copies.started(states, None), None, Step())


def plain_values(params, episode):
  """This is the value before each policy token, by one dense pass."""
  tokens = episode.turns[-1].action.all_tokens()
  starts = [(len(t.action.parent.all_tokens()) - 1, len(t.action.tokens)) for t in episode.turns]
  places = np.array([start + n for start, count in starts for n in range(count)])
  return support.plain_forward(params, np.array(tokens))[1][places]


def test_a_separate_critic_takes_the_value_loss_and_its_slow_copy_follows():
  models = models_of(ModelCopy("critic"), ModelCopy("slow", "critic", 0.25))
  first, step = jax.device_get(models["policy"].params), Step(models=models)
  loss = Loss(models.copies.learner.loss.objective, value_coef=0.5, value_clip=9.0)
  learner = dataclasses.replace(models.copies.learner, loss=loss, aggregation=token_mean)
  other, groups = support.random_params(learner.decoder, 1), [support.group(*EPISODES)]
  batch = learner.prepare_batch(
    other, None, groups, lambda x: critics.gae(x, 1.0, 1.0), head=models["critic"].head
  )
  np.testing.assert_allclose(
    batch.targets.old_values[0, :3], plain_values(first, EPISODES[0]), 1e-4
  )
  plan = train_critic(0.1, UpdatePlan(learner, batch, 1.0), other, step)
  assert plan.learner.loss.value_coef is None

  def value_loss(params):
    return sum(((plain_values(params, e) - e.reward) ** 2).sum() for e in EPISODES) / 2 / 4

  value, gradient = jax.jit(jax.value_and_grad(value_loss))(first)
  assert step.metrics["loss/value"] == pytest.approx(float(value), rel=1e-4)
  for name, rate in (("policy", 0), ("critic", 0.1 * 0.5), ("slow", 0.25 * 0.1 * 0.5)):
    expected = jax.tree.map(lambda x, slope, rate=rate: x - rate * slope, first, gradient)
    support.assert_trees_close(models[name].params, expected, atol=1e-5)


def test_mistakes_with_a_named_model():
  models = models_of(ModelCopy("judge", frozen=True), ModelCopy("critic"))
  assert list(models) == ["policy", "judge", "critic"] and "reference" not in models
  with pytest.raises(InputError, match=r"^step.models has policy, judge, critic, and no 'x'"):
    models["x"]
  for name in ("policy", "judge"):
    with pytest.raises(InputError, match="only a trained ModelCopy"):
      models[name].update(EPISODES, np.zeros((2, 64)), 1.0)
  with pytest.raises(InputError, match="list of Episode, not of Group"):
    models["critic"].head([support.group(*EPISODES)])
  with pytest.raises(InputError, match="takes a tuple"):
    Needs(copies=ModelCopy("critic"))
  with pytest.raises(InputError, match=r"are \(2, 3\). Give them the shape"):
    models["critic"].update(EPISODES, np.zeros((2, 3)), 1.0)


def with_critic(*copies, stage=lambda groups, step: groups, overrides=""):
  config = support.smoke(f"optimizer.learning_rate=3e-3 optimizer.decay_steps=4 {overrides}")
  members = {"needs": Needs(copies=copies), "__call__": lambda self, *inputs: stage(*inputs)}
  config.critic.name = type("Own", (), members)
  return config


@pytest.mark.parametrize(
  ("copies", "reason"),
  [
    ([ModelCopy("prm")], "needs a name"),
    ([ModelCopy("../x")], "needs a name"),
    ([ModelCopy("a"), ModelCopy("a", frozen=True)], "different models called 'a'"),
    ([ModelCopy("a", follows="b", rate=1)], "Choose from policy"),
    ([ModelCopy("a", follows="policy", rate=0)], "needs a rate"),
  ],
)
def test_bad_declarations_are_refused_before_any_model_loads(copies, reason):
  with pytest.raises(InputError, match=reason):
    support.parts_of(with_critic(*copies))


def test_fit_counts_each_copy():
  config = with_critic(ModelCopy("critic"), ModelCopy("slow", "policy", 0.5))
  found = {
    x.name: x.held for x in stages(AbstractRun(support.parts_of(config), slice_named("cpu:1", 1)))
  }
  held = found["Updating a model copy"]
  assert held["the model slow"] == held["gradient"] == held["trained weights"]
  assert held["the model critic"] == held["trained weights"] + held["Adam's moments"]


def samples_and_learns(groups, step):
  episodes, critic = [e for group in groups for e in group.scored], step.models["critic"]
  contexts = [episode.turns[0].action.parent for episode in episodes]
  turns = step.models["judge"].sample(contexts)
  assert [turn.action.parent for turn in turns] == contexts
  tried = [dataclasses.replace(e, turns=(turn,)) for e, turn in zip(episodes, turns, strict=True)]
  sampled = sum(sum(turn.action.logprobs) for turn in turns)
  assert step.models["judge"].logprobs(tried).sum() == pytest.approx(sampled, abs=1e-2)
  step.metrics["drawn"] = sampled
  step.metrics["norm"] = critic.update(episodes, -1.0 * (critic.logprobs(episodes) != 0), 1e-2)
  return groups


def checksums(workdir, step):
  manifest = json.loads((workdir / f"checkpoints/{step}/manifest.json").read_text())
  return {name[:-7]: x["checksums"] for name, x in manifest.items() if name.endswith("_params")}


@pytest.mark.slow
@pytest.mark.ci
def test_your_own_critic_samples_learns_and_resumes_exactly_on_a_mesh(tmp_path):
  def trained(name, steps, *copies, **more):
    config = with_critic(*copies, overrides=f"steps={steps} mesh.fsdp=2", **more)
    run(resolve(config), tmp_path / name, tmp_path / "cold")
    return tmp_path / name

  source = trained("source", 2)
  copies = ModelCopy("critic"), ModelCopy("slow", "policy", 0.5)
  copies += (ModelCopy("judge", frozen=True, source=str(source)),)
  trained("broken", 1, *copies, stage=samples_and_learns)
  broken, whole = (trained(x, 3, *copies, stage=samples_and_learns) for x in ("broken", "whole"))
  first, last = checksums(whole, 0), checksums(whole, 3)
  assert checksums(broken, 3) == last and first["judge"] == last["judge"] != first["critic"]
  assert (
    first["slow"] == first["critic"] and len(set(map(str, [*last.values(), first["slow"]]))) == 4
  )

  like = saved.load_policy(broken, 0).params
  shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding), like)
  after_one = Checkpoints(trained("one", 1, copies[1]) / "checkpoints")
  policy, slow = (after_one.restore_params(1, shapes, name) for name in ("params", "slow_params"))
  support.assert_trees_close(slow, jax.tree.map(lambda a, b: (a + b) / 2, like, policy), atol=1e-6)

  with pytest.raises(InputError, match="sizes or its LoRA base"):
    config = with_critic(copies[2], overrides="model.width=16")
    agentrl_jax.train(config, tmp_path / "other")


@pytest.mark.slow
@pytest.mark.ci
def test_a_phase_keeps_only_the_copies_that_it_declares(tmp_path):
  config = support.smoke("steps=4 checkpoint.every=1 checkpoint.keep=9")
  one = {"method": "archer", "critic.count": 1, "critic.warmup": 0, "critic.updates": 1}
  config.phases = [{"steps": 1, "method": "ppo_separate"}, {"steps": 1, **one}, {"method": "grpo"}]
  agentrl_jax.train(config, tmp_path)
  names = [set(checksums(tmp_path, step)) for step in range(4)]
  assert names == [set(), {"critic"}, {"critic_1", "slow_critic_1"}, set()]


@pytest.mark.slow
@pytest.mark.ci
def test_a_search_is_guided_by_the_separate_critic(tmp_path, monkeypatch):
  heads, read = [], Critic.read

  def noted(self, models, episodes):
    heads.append(np.abs(models.policy["value_head"]).sum())
    return read(self, models, episodes)

  monkeypatch.setattr("agentrl_jax.prm.heads.Critic.read", noted)
  search = "eval.search.method=best_of_n eval.search.guide=value eval.search.budgets=[2]"
  agentrl_jax.train(support.smoke(f"method=ppo_separate {search}"), tmp_path)
  in_run, heads[:] = heads[0], []
  assert cli.main(["eval", str(tmp_path), "--search=best_of_n", "--guide=value"]) == 0
  assert heads[0] == in_run > 0 and not saved.load_policy(tmp_path, 3).params["value_head"].any()
