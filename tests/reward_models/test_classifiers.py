"""Reward models against transformers' sequence classifiers and TRL's trainer."""

import dataclasses
import json

import jax
import numpy as np
import pytest

import agentrl_jax
from agentrl_jax import InputError, cli
from agentrl_jax.models.huggingface import classifiers
from agentrl_jax.prm import Models, ModelScorer
from agentrl_jax.prm.protocol import targets_of
from agentrl_jax.prm.reward_models import RewardModel
from agentrl_jax.prm.scorer import LIKELIHOOD
from tests import support
from tests.offline.test_batch_losses import learner_of
from tests.offline.test_training import FROM_FILE, pairs_file

pytestmark = [pytest.mark.slow, pytest.mark.ci]
torch = pytest.importorskip("torch", reason="it needs the parity extra")
transformers = pytest.importorskip("transformers")
Classifier = transformers.AutoModelForSequenceClassification

ORDERS = [("ada", "bob")] * 3 + [("bob", "ada")]
CHAT = [
  {"role": "user", "content": "a question"},
  {"role": "assistant", "content": "ab"},
  {"role": "user", "content": "the result <|im_start"},
  {"role": "assistant", "content": "of a calculator"},
]


def write_classifier(folder, kind="llama", labels=1):
  torch.manual_seed(0)
  settings = {"num_labels": labels, "pad_token_id": 0, "initializer_range": 0.3}
  config = transformers.AutoConfig.for_model(kind, **support.LLAMA_SHAPE, **settings)
  (model := Classifier.from_config(config)).save_pretrained(folder)
  support.write_tokenizer(folder)
  return model.eval()


def their_score(folder, messages):
  tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
  inputs = tokenizer.apply_chat_template(messages, return_tensors="pt", return_dict=True)
  return Classifier.from_pretrained(folder)(**inputs).logits.item()


@pytest.mark.parametrize("kind", ["llama", "qwen3"])
def test_a_sequence_classifier_loads_with_transformers_score(kind, tmp_path, caplog):
  write_classifier(tmp_path, kind)
  steps, chance = agentrl_jax.load_prm(tmp_path).score(CHAT)
  assert steps == [0, pytest.approx(their_score(tmp_path, CHAT), abs=1e-4)] and abs(steps[1]) > 0.01
  assert chance == pytest.approx(1 / (1 + np.exp(-steps[1]))) and "left out" not in caplog.text


def test_what_is_no_reward_model_is_refused(tmp_path):
  write_classifier(tmp_path / "two", labels=2)
  with pytest.raises(InputError, match="needs one label"):
    agentrl_jax.load_prm(tmp_path / "two")
  support.write_llama(tmp_path)
  with pytest.raises(InputError, match="has no score"):
    agentrl_jax.load_prm(tmp_path)
  with pytest.raises(InputError, match=r"set prm.name=classifier"):
    agentrl_jax.train(support.smoke(f"method=reward_model prm.source={tmp_path}"), tmp_path / "run")


def test_the_loss_and_its_gradient_are_trls(tmp_path):
  trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
  from tests.offline.test_trl_parity import NAMES, pairs_of

  model, pairs = write_classifier(tmp_path), pairs_of((7, 11, 1))
  decoder, params, chat = classifiers.load(str(tmp_path), support.decoder().mesh)
  pairs = [[[token + 2 for token in part] for part in pair] for pair in pairs]  # None is special.
  tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path)
  tokenizer.pad_token = tokenizer.eos_token = tokenizer.convert_ids_to_tokens(0)
  trainer = trl.RewardTrainer(
    model,
    trl.RewardConfig(tmp_path, use_cpu=True, bf16=False, report_to="none"),
    processing_class=tokenizer,
    train_dataset=datasets.Dataset.from_list([{"chosen": "a b", "rejected": "a c"}]),
  )
  rows = [
    {"chosen_ids": prompt + better + chat.closing, "rejected_ids": prompt + worse + chat.closing}
    for prompt, better, worse in pairs
  ]
  (loss := trainer.compute_loss(trainer.model, trainer.data_collator(rows))).backward()

  plain = {"decoder": decoder, "loss": LIKELIHOOD, "aggregation": lambda mask, turn: mask}
  ours = RewardModel(ModelScorer(dataclasses.replace(learner_of(None), **plain)), chat)
  groups = [
    support.group(support.episode(prompt, better, rewards=[1]), support.episode(prompt, worse))
    for prompt, better, worse in pairs
  ]
  episodes = [episode for group in groups for episode in group.episodes]
  outputs = ours.read(Models({}, {}, params), episodes)
  value, cotangents = jax.value_and_grad(ours.loss)(outputs, targets_of(groups, outputs.shape[1]))
  assert float(value) == pytest.approx(loss.item(), abs=1e-5)
  gradient = jax.device_get(ours.gradient(params, episodes, np.asarray(cotangents)))
  named = {"model.embed_tokens": gradient["embedding"], "model.norm": gradient["final_norm"]}
  named["score"] = gradient["value_head"][None]
  for name, place in NAMES.items():
    named |= {f"model.layers.{n}.{place}": x for n, x in enumerate(gradient["layers"][name])}
  theirs = {name: weight.grad.numpy() for name, weight in model.named_parameters()}
  assert len(named) == len(theirs) and max(np.abs(x).max() for x in theirs.values()) > 0.05
  for name, own in named.items():
    np.testing.assert_allclose(own, theirs[f"{name}.weight"], rtol=0, atol=1e-5, err_msg=name)


@pytest.mark.parametrize("pretrained", [False, True])
def test_a_model_from_pairs_is_exported_and_then_pays_and_guides_another_policy(
  pretrained, tmp_path, capsys
):
  pairs, trained = pairs_file(tmp_path / "pairs.jsonl", range(16)), tmp_path / "model"
  settings = f"method=reward_model steps=0 prm.data={pairs} prm.offline_steps=12 {FROM_FILE}"
  if pretrained:
    support.write_llama(tmp_path)
    settings += f" model.source={tmp_path} lora.rank=2 env.instructions=false"
  held_out = [{"prompt": "who 77", "chosen": x, "rejected": y} for x, y in ORDERS]
  settings += f" prm.eval={support.write_rows(tmp_path / 'eval.jsonl', held_out)}"
  summary = agentrl_jax.train(support.smoke(f"{settings} prm.learning_rate=1e-2"), trained)
  assert summary["pairs"]["after"] == {"prm/pair_accuracy": 0.75}
  assert cli.main(["export", str(trained), "--classifier"]) == 0
  chats = [
    [{"role": "user", "content": "who 99"}, {"role": "assistant", "content": x}]
    for x in ("ada", "bob")
  ]
  folder = trained / "classifier"
  own, loaded = (
    [agentrl_jax.load_prm(x).score(c).steps[0] for c in chats] for x in (trained, folder)
  )
  assert own[0] > own[1] + 0.5 and loaded == pytest.approx(own, abs=1e-4)
  assert [their_score(folder, chat) for chat in chats] == pytest.approx(own, abs=1e-4)
  if not pretrained:
    return

  with pytest.raises(InputError, match="export RUN --classifier"):
    classifiers.describe(str(trained))
  run = tmp_path / "policy"  # Its tokenizer is another.
  agentrl_jax.train(support.smoke(f"prm.name=classifier prm.classifier={folder}"), run)
  row = support.read_rows(run / "metrics.jsonl")[0]
  assert row["prm/weight"] == 1 and row["prm/reward"] and row["grad_norm"]
  assert "Model reward against true success" in (run / "report.html").read_text()
  found = []
  for guide in ([], [f"--prm={folder}"]):
    capsys.readouterr()
    assert cli.main(["eval", str(run), "--search=best_of_n", "--budgets=2", "--json", *guide]) == 0
    found.append(json.loads(capsys.readouterr().out)["search"])
  assert found[0] == found[1] and found[0]["best_of_n"][0]["scored"] == 2
  assert (
    cli.main(
      [
        "fit",
        "--config=smoke",
        "--topology=cpu:1",
        "--memory=8",
        "--config.prm.name=classifier",
        f"--config.prm.classifier={folder}",
      ]
    )
    == 0
  )
  assert "Scoring" in capsys.readouterr().out
