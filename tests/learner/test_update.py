import dataclasses
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from agentrl_jax.algos import AdvantageEstimate, ObjectiveInputs, advantages, losses
from agentrl_jax.algos.aggregation import token_mean
from agentrl_jax.core.errors import InputError
from agentrl_jax.core.records import Group, StopReason
from agentrl_jax.core.sampling import Sampling
from agentrl_jax.data.conversations import read_conversations
from agentrl_jax.learner import batches, gradients, packing
from agentrl_jax.learner.gradients import Loss, LossInputs
from agentrl_jax.learner.optimizer import Optimizer, apply_gradient, init_state
from agentrl_jax.learner.update import Batch, Learner
from agentrl_jax.models import compiling, lora
from agentrl_jax.rollout.demonstrations import tokenize
from agentrl_jax.rollout.episode import Budgets
from agentrl_jax.text.calls import SYNTAXES
from agentrl_jax.training import cold_start
from tests import support
from tests.support import AGGREGATIONS

E, L, TEMPERATURE = 8, 104, 0.8
LOSS = Loss(losses.ClippedSurrogate(0.2, 0.3, 2.0), "k3", 0.3, 0.2, 0.5, 0.1)
EVERYTHING = np.arange(E)


def make_learner(mesh=(1, 1, 1), **changes):
  parts = (support.decoder(mesh), Optimizer(), LOSS, token_mean, Sampling(TEMPERATURE), E, L, 256)
  return dataclasses.replace(Learner(*parts), **changes)


@pytest.fixture(scope="module")
def params():
  return support.random_params(support.decoder())


@pytest.fixture(scope="module")
def batch():
  """Two groups, with a fork, a twin, and episodes of 1 and of 100 policy tokens."""
  rng = np.random.default_rng(0)

  def t(count):
    return rng.integers(0, 300, count).tolist()

  first, second, action, observation = t(70), t(9), t(12), t(20)
  episodes = [
    support.episode(first, t(1)),
    support.episode(first, t(100)),
    support.episode(first, action, observation, t(15), t(5), t(8)),
    support.episode(first, action, observation, t(30)),
    support.episode(second, t(40), t(60), t(20)),
    support.episode(second, action),
    support.episode(second, action),
    support.episode(second, t(3), t(1), t(50)),
  ]
  advantage, *noise = rng.normal(size=(6, E, L)).astype(np.float32)
  return Batch(episodes, LossInputs(advantage, *(x - 6 for x in noise[:3]), *noise[3:]))


@jax.jit
@jax.value_and_grad
def flat_loss(params, tokens, places, targets, weights):
  """Each episode on its own, with dense attention and the whole vocabulary at every position."""
  logits, values = jax.vmap(support.plain_forward, (None, 0))(params, tokens)
  rows = jnp.arange(E)[:, None]
  everything = jax.nn.log_softmax(logits[rows, places - 1] / TEMPERATURE)
  logprobs = jnp.take_along_axis(everything, tokens[rows, places][..., None], -1)[..., 0]
  value_loss = losses.clipped_value_loss(
    values[rows, places - 1], targets.old_values, targets.value_targets, LOSS.value_clip
  )
  token_loss = (
    LOSS.objective(ObjectiveInputs(None, logprobs, targets.old_logprobs, targets.advantages))
    + LOSS.kl_coef * losses.KL_ESTIMATORS["k3"](logprobs - targets.reference_logprobs)
    + LOSS.entropy_coef * (jnp.exp(everything) * everything).sum(-1)
    + LOSS.value_coef * value_loss
  )
  return (token_loss * weights).sum()


@pytest.mark.parametrize("aggregation", AGGREGATIONS.values())
def test_tree_packed_loss_and_gradient_equal_flat_ones(params, batch, aggregation):
  tokens, places = np.zeros((E, 170), int), np.zeros((E, L), int)
  for row, episode in enumerate(batch.episodes):
    whole = support.context_of(episode.turns[-1]) + list(episode.turns[-1].action.tokens)
    spans = [len(support.context_of(t)) + np.arange(len(t.action.tokens)) for t in episode.turns]
    tokens[row, : len(whole)], places[row, : episode.policy_tokens] = whole, np.concatenate(spans)
  weights = aggregation(places > 0, batches.turn_indices(batch.episodes, (E, L)))
  loss, expected = flat_loss(params, tokens, places, batch.targets, weights)
  gradient, statistics = make_learner(aggregation=aggregation).gradient(params, batch, EVERYTHING)
  assert statistics["loss"] == pytest.approx(float(loss), rel=1e-5)
  assert 0.1 < statistics["clip_fraction"] < 0.9
  support.assert_trees_close(gradient, expected, rtol=1e-4, atol=1e-5 * statistics["loss"])


def test_any_micro_batch_split_gives_the_same_gradient(params, batch, monkeypatch):
  assert [len(packing.pack(batch.episodes, (E, L), 1, limit)) for limit in (512, 256)] == [1, 3]
  whole, expected = make_learner(micro_batch_tokens=512).gradient(params, batch, EVERYTHING)
  results = [make_learner().gradient(params, batch, EVERYTHING)]

  pack = packing.pack
  for labels in [EVERYTHING, *np.random.default_rng(0).integers(0, 3, (3, E))]:

    def pack_by_label(episodes, *settings, labels=labels):
      for label in set(labels):
        pairs = zip(episodes, labels, strict=True)
        yield from pack([e if n == label else support.episode([]) for e, n in pairs], *settings)

    monkeypatch.setattr(packing, "pack", pack_by_label)
    results.append(make_learner().gradient(params, batch, EVERYTHING))
  for gradient, statistics in results:
    support.assert_trees_close(gradient, whole, rtol=1e-4, atol=1e-6)
    assert statistics == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize(
  "settings", [{"remat": "products", "attention": "pallas"}, {"remat": "everything"}]
)
def test_rematerialisation_and_the_kernel_do_not_change_the_gradient(params, batch, settings):
  expected, _ = make_learner().gradient(params, batch, EVERYTHING)
  gradient, _ = make_learner(decoder=support.decoder(**settings)).gradient(
    params, batch, EVERYTHING
  )
  support.assert_trees_close(gradient, expected, rtol=1e-4, atol=1e-6)


def test_loras_gradient_follows_from_the_merged_weights_by_the_chain_rule(batch):
  decoder = support.decoder(lora_rank=3, lora_scale=0.5)
  adapted, merged = support.random_params(decoder), support.random_params(support.decoder())
  layers = adapted["layers"]
  merged = {name: adapted[name] for name in merged} | {
    "layers": {
      name: np.stack([lora.merged(decoder, layers, name, i) for i in range(2)])
      for name in merged["layers"]
    }
  }
  whole, _ = make_learner().gradient(merged, batch, EVERYTHING)
  gradient, _ = make_learner(decoder=decoder).gradient(adapted, batch, EVERYTHING)
  assert set(gradient) == {"layers", "value_head", "value_bias"} and len(gradient["layers"]) == 14
  for name in ("query", "down"):
    d_weight, a, b = whole["layers"][name], layers[f"{name}_lora_a"], layers[f"{name}_lora_b"]
    expected = 0.5 * b.mT @ d_weight, 0.5 * d_weight @ a.mT
    actual = tuple(gradient["layers"][f"{name}_lora_{part}"] for part in "ab")
    support.assert_trees_close(actual, expected, rtol=1e-3, atol=1e-5)


def test_episodes_without_an_advantage_are_not_computed_and_change_nothing(
  params, batch, monkeypatch
):
  tied = LossInputs(batch.targets.advantages * np.isin(EVERYTHING, [1, 5, 6])[:, None])
  pack, packed = packing.pack, []
  monkeypatch.setattr(packing, "pack", lambda e, *rest: packed.append(e) or pack(e, *rest))
  skipping, plain = (
    make_learner(loss=Loss(objective)).gradient(params, Batch(batch.episodes, tied), EVERYTHING)
    for objective in (LOSS.objective, LOSS.objective.__call__)
  )
  assert [sum(bool(episode.turns) for episode in episodes) for episodes in packed] == [3, 8]
  support.assert_trees_close(skipping, plain, rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize(("rank", "tied"), [(0, False), (3, True)])
def test_known_cotangents_give_the_gradient_of_the_plain_loss(batch, rank, tied):
  shape = dataclasses.replace(support.TINY, tied_embeddings=tied)
  decoder = support.decoder(architecture=shape, lora_rank=rank)
  known, plain = (
    make_learner(decoder=decoder, loss=Loss(objective)).gradient(
      support.random_params(decoder), Batch(batch.episodes, LossInputs()), EVERYTHING
    )
    for objective in (losses.negative_log_likelihood, lambda inputs: -inputs.logprobs)
  )
  support.assert_trees_close(known, plain, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
  ("importance", "weights"), [("truncate", [0.5, 1, 2]), ("mask", [0.5, 1, 0])]
)
def test_stale_tokens_are_weighted_and_the_ratio_starts_at_one(params, importance, weights):
  episodes = [support.episode([1], [2, 3, 4])]
  learner = make_learner(loss=Loss(LOSS.objective, importance=importance))
  now, only = learner.score(params, episodes).logprobs, np.arange(1)
  ratios, weights = (
    np.pad(np.float32([x]), ((0, 0), (0, L - 3)), constant_values=1) for x in ([0.5, 1, 8], weights)
  )
  stale = Batch(episodes, LossInputs(np.ones_like(now), now - np.log(ratios)))
  gradient, statistics = learner.gradient(params, stale, only)
  assert statistics["loss"] == pytest.approx(-weights[0, :3].mean(), rel=1e-4)
  expected, _ = learner.gradient(params, Batch(episodes, LossInputs(weights, now)), only)
  support.assert_trees_close(gradient, expected, rtol=1e-3, atol=1e-6)


def test_a_mesh_equals_one_device_and_splits_the_state(batch):
  results = []
  for learner in (make_learner(), make_learner((2, 2, 2))):
    state = init_state(learner.decoder, learner.optimizer, support.random_params(learner.decoder))
    for _ in range(2):
      state, statistics = learner.update(state, batch, 1e-3, seed=0)
    results.append((state, statistics))
  (single, single_statistics), (sharded, statistics) = results
  assert statistics == pytest.approx(single_statistics, rel=1e-4)
  support.assert_trees_close(sharded.params, single.params, atol=2e-5)
  support.assert_trees_close(sharded.optimizer_state, single.optimizer_state, atol=1e-6)

  adam = sharded.optimizer_state[1]
  for tree in (sharded.params, adam.mu, adam.nu):
    matrices = [tree["embedding"], *(x for x in tree["layers"].values() if x.ndim == 3)]
    assert len(matrices) == 8
    for matrix in matrices:
      assert [shard.data.size for shard in matrix.addressable_shards] == [matrix.size // 4] * 8


@pytest.mark.parametrize("poison", [np.nan, np.inf])
def test_a_non_finite_update_is_skipped_and_counted(batch, poison):
  learner = make_learner()
  state = init_state(learner.decoder, learner.optimizer, support.random_params(learner.decoder))
  state, _ = learner.update(state, batch, 1e-3, seed=0)
  before = jax.tree.map(np.array, state)
  bad = dataclasses.replace(batch.targets, value_targets=batch.targets.value_targets + poison)
  state, statistics = learner.update(state, Batch(batch.episodes, bad), 1e-3, seed=0)
  assert statistics["skipped_updates"] == 1
  support.assert_trees_close(dataclasses.replace(state, skipped=before.skipped), before, rtol=0)


def test_values_past_an_episodes_end_change_nothing(params, batch):
  past = np.arange(L) >= np.array([e.policy_tokens for e in batch.episodes])[:, None]
  spoilt = jax.tree.map(lambda x: np.where(past, np.nan, x), batch.targets)
  clean, dirty = (
    make_learner().gradient(params, Batch(batch.episodes, targets), EVERYTHING)
    for targets in (batch.targets, spoilt)
  )
  support.assert_trees_close(dirty, clean, rtol=0)


@pytest.mark.parametrize("log_ratio", [100, -100])
def test_a_huge_log_ratio_stays_finite_and_under_a_mask_changes_nothing(params, batch, log_ratio):
  learner, odd = make_learner(), np.arange(L) % 2 == 1
  far = learner.score(params, batch.episodes).logprobs - log_ratio
  names = "sampler_logprobs", "old_logprobs", "reference_logprobs"
  spoilt = batch.with_targets(**{n: np.where(odd, far, getattr(batch.targets, n)) for n in names})
  result = learner.gradient(params, spoilt, EVERYTHING)
  assert all(np.isfinite(x).all() for x in jax.tree.leaves(result))
  trained = batches.policy_mask(batch.episodes, (E, L)) & ~odd
  clean, dirty = (
    learner.gradient(params, dataclasses.replace(each, trained=trained), EVERYTHING)
    for each in (batch, spoilt)
  )
  support.assert_trees_close(dirty, clean, rtol=0, equal_nan=False)


@pytest.mark.parametrize("aggregation", AGGREGATIONS.values())
def test_masking_the_end_of_a_reply_is_like_never_sampling_it(params, batch, aggregation):
  learner, tokens, kept = make_learner(aggregation=aggregation), list(range(100)), [1, 30]

  def gradient(lengths, trained=None):
    episodes = [support.episode([row], tokens[:length]) for row, length in enumerate(lengths)]
    return learner.gradient(params, Batch(episodes, batch.targets, trained), np.arange(2))

  masked = gradient([9, 100], np.arange(L) < np.array(kept)[:, None])
  support.assert_trees_close(masked, gradient(kept), rtol=1e-4, atol=1e-5)
  nothing = gradient([9, 100], np.zeros((2, L), bool))
  assert not any(np.any(x) for x in jax.tree.leaves(nothing))


def test_new_coefficients_and_lengths_compile_nothing(params, batch):
  make_learner().gradient(params, batch, EVERYTHING)
  compiled = gradients.add_gradient._cache_size()
  for count in range(1, E):
    loss = dataclasses.replace(LOSS, kl_coef=0.1 * count, entropy_coef=0.01 * count)
    learner = make_learner(loss=loss, sampling=Sampling(count / 4))
    learner.gradient(params, batch, EVERYTHING[:count])
  assert gradients.add_gradient._cache_size() == compiled


def test_the_cold_start_and_rl_share_a_program_whatever_the_rows_length(params, batch):
  rl = make_learner(loss=Loss(LOSS.objective), micro_batch_tokens=512)
  rl.gradient(params, Batch(batch.episodes, LossInputs(batch.targets.advantages)), EVERYTHING)
  compiled = gradients.add_logprob_gradient._cache_size()
  supervised = cold_start.supervised(rl, 2, Budgets(4, 200, 200, 200))
  supervised.gradient(params, cold_start.as_batch(batch.episodes[:2], supervised), np.arange(2))
  assert gradients.add_logprob_gradient._cache_size() == compiled > 0


def test_a_compiler_option_that_xla_lacks_is_left_out():
  known = ("xla_backend_optimization_level", 0)
  assert compiling._known((("xla_cpu_no_such_option", True), known)) == (known,)


@pytest.mark.parametrize("max_norm", [0.0, 1.0])
def test_two_updates_equal_optax_adamw(max_norm):
  decoder, optimizer = support.decoder(), Optimizer(0.8, 0.9, 0.5, max_norm)
  expected = support.random_params(decoder)
  decays = jax.tree.map(lambda _: True, expected) | {"final_norm": False, "value_bias": False}
  decays["layers"] |= {"attention_norm": False, "mlp_norm": False}
  adamw = optax.adamw(0.1, 0.8, 0.9, weight_decay=0.5, mask=decays)
  twin = optax.chain(optax.clip_by_global_norm(max_norm or 1e9), adamw)
  state, moments = (
    init_state(decoder, optimizer, support.random_params(decoder)),
    twin.init(expected),
  )
  for scale in (1.0, 0.01):
    gradient = optax.tree.scale(scale, support.random_params(decoder, seed=1))
    state, _ = apply_gradient(decoder, optimizer, state, gradient, 0.1)
    updates, moments = jax.jit(twin.update)(gradient, moments, expected)
    expected = optax.apply_updates(expected, updates)
  support.assert_trees_close(state.params, expected, atol=1e-6)


def test_failed_episodes_are_left_out_of_their_group(params):
  won, lost, broken = (support.episode([1], [2 + r], rewards=[float(r)]) for r in (1, 0, 0))
  broken = dataclasses.replace(broken, stop=StopReason.ERROR)
  learner = make_learner(loss=Loss(LOSS.objective))
  groups = [Group(won.task, (won, broken, lost)), Group(won.task, (won, broken))]
  result = learner.prepare_batch(params, None, groups, advantages.grpo)
  np.testing.assert_allclose(result.targets.advantages[:, 0], [0.7071, -0.7071, 0], atol=1e-4)
  assert result.targets.old_logprobs is None and result.targets.reference_logprobs is None
  with pytest.raises(InputError, match="shaped like the mask"):
    learner.prepare_batch(
      params, None, groups, lambda experience: AdvantageEstimate(experience.returns)
    )


def test_epochs_and_minibatches_visit_each_episode_once_a_pass(batch, monkeypatch):
  learner, visits = make_learner(epochs=3, minibatches=2), []
  state = init_state(learner.decoder, learner.optimizer, support.random_params(learner.decoder))

  def record(self, params, batch, chosen):
    visits.append(chosen.tolist())
    return support.random_params(self.decoder), {}

  monkeypatch.setattr(Learner, "gradient", record)
  state, _ = learner.update(state, batch, 1e-3, seed=0)
  assert int(state.optimizer_state[1].count) == 6 and visits[0] != visits[2]
  assert [sorted(visits[i] + visits[i + 1]) for i in (0, 2, 4)] == [list(range(E))] * 3


@pytest.mark.slow
@pytest.mark.ci
def test_a_demonstrated_reply_with_the_weight_0_gets_no_loss(params, chatml):
  source = Path(__file__).parents[1] / "fixtures/demonstrations/weight0.jsonl"
  [conversation] = read_conversations(str(source), SYNTAXES["tags"])
  episode = tokenize(conversation, chatml, budgets := Budgets(4, L, 8, 8), ())
  learner = cold_start.supervised(make_learner(), E, budgets)
  batch = cold_start.as_batch(
    [episode, dataclasses.replace(episode, turns=episode.turns[:1])], learner
  )
  _, statistics = learner.gradient(params, batch, batch.trained_indices())
  context, reply = support.context_of(last := episode.turns[-1]), last.action.tokens
  assert "3" in chatml.tokenizer.decode(context) and len(batch.episodes) == 1
  expected = -support.plain_logprobs(params, context, reply).mean()
  assert statistics["loss"] == pytest.approx(expected, rel=1e-4)
