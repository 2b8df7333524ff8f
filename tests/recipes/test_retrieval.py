"""Ranking, tool search, verdicts, and the environments over a catalogue or a user's corpus."""

import json
import math
import random
import re

import numpy as np
import pytest

from agentrl_jax import InputError, cli
from agentrl_jax.config import validation
from agentrl_jax.core.records import CallStatus, Task
from agentrl_jax.envs import check_environment
from agentrl_jax.envs.protocol import players
from agentrl_jax.rollout.demonstrations import demonstrate, tokenize_whole
from agentrl_jax.text.calls import Request
from agentrl_jax.tools import CorpusSearch, encoders, searchable
from agentrl_jax.tools.ranking import Index
from agentrl_jax.tools.toolbox import Toolbox
from tests import support
from tests.parts.test_requirements import checked

MINILM = "Xenova/all-MiniLM-L6-v2"
PASSAGES = [
  {"title": "Cats", "text": "A kitten sleeps for most of the day."},
  {"title": "Cars", "text": "An automobile needs fuel or a battery."},
  {"title": "Peru", "text": "Lima is the capital of the country."},
]


def test_texts_are_ranked_by_the_cosine_of_their_words_and_ties_count_against_a_query():
  index = Index(["red cup", "red box", "Red", "blue cup cup", "hat"], "words")
  assert index.ranked("red") == [2, 0, 1]
  assert index.ranked("cup red") == [0, 2, 3, 1]  # The cosines are 1, 0.71, 0.63 and 0.5.
  ranks = [index.rank_of("red", wanted) for wanted in ([2], [0], [1], [0, 1], [1, 2], [4])]
  assert ranks == [1, 3, 3, 2, 1, math.inf]


@pytest.fixture(scope="module")
def minilm():
  pytest.importorskip("onnxruntime", reason="needs the dense extra")
  try:
    return encoders.load_encoder(MINILM)
  except InputError as error:
    pytest.skip(f"cannot download {MINILM}: {error}")


def test_dense_retrieval_finds_what_shares_no_word(minilm, tmp_path):
  support.write_rows(corpus := tmp_path / "corpus.jsonl", PASSAGES)
  search = CorpusSearch(str(corpus), 1, MINILM)
  for query, title in [("young feline", "Cats"), ("vehicle", "Cars"), ("South America", "Peru")]:
    assert f"(Title: {title})" in search(query)
    assert CorpusSearch(str(corpus), 1, "words")(query) == "nothing found"
  alone, padded = minilm.embed(["cat"]), minilm.embed(["cat", "word " * 2000, "\ud800"])
  np.testing.assert_allclose(alone[0], padded[0], atol=1e-5)
  with pytest.raises(InputError, match="Choose a cross-encoder"):
    encoders.load_reranker(MINILM)


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
  """A small random BERT as an encoder and as a cross-encoder, in PyTorch and as ONNX folders."""
  for name in ("onnxruntime", "onnx", "transformers"):
    pytest.importorskip(name, reason="needs the dense and parity extras")
  import torch
  import transformers

  vocabulary = "[PAD] [UNK] [CLS] [SEP] [MASK] red blue cup box hat".split()
  tokenizer = transformers.BertTokenizer(vocab={word: n for n, word in enumerate(vocabulary)})
  sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "num_labels": 1}
  torch.manual_seed(1)
  config = transformers.BertConfig(
    vocab_size=10, intermediate_size=16, initializer_range=0.5, **sizes
  )
  scorer, names = (
    transformers.BertForSequenceClassification(config).eval(),
    ["input_ids", "attention_mask", "token_type_ids"],
  )

  class First(torch.nn.Module):
    def __init__(self, model):
      super().__init__()
      self.model = model

    def forward(self, *inputs):
      return self.model(**dict(zip(names, inputs, strict=True)))[0]

  folders, example = (
    [],
    tokenizer(["red", "red"], ["cup", "cup box"], padding=True, return_tensors="pt"),
  )
  for model in (scorer.bert, scorer):
    folders.append(folder := tmp_path_factory.mktemp("onnx"))
    tokenizer.save_pretrained(folder)
    axes = {name: {0: "batch", 1: "tokens"} for name in names}
    inputs = tuple(example[name] for name in names)
    torch.onnx.export(
      First(model).eval(),
      inputs,
      folder / "model.onnx",
      input_names=names,
      dynamic_axes=axes,
      dynamo=False,
    )
  return tokenizer, scorer, *folders


@pytest.mark.filterwarnings("ignore")
def test_embeddings_and_reranking_match_transformers(exported):
  tokenizer, scorer, encoder, reranker = exported
  texts = ["red cup", "red box hat", "blue red", "red", "hat"]
  states = [scorer.bert(**tokenizer(x, return_tensors="pt"))[0][0].detach().numpy() for x in texts]

  def check(pooled):
    expected = [x / np.linalg.norm(x) for x in pooled]
    np.testing.assert_allclose(encoders.Encoder(str(encoder)).embed(texts), expected, atol=1e-4)

  check([x.mean(0) for x in states])
  (encoder / "1_Pooling").mkdir()
  (encoder / "1_Pooling/config.json").write_text('{"pooling_mode_cls_token": true}')
  check([x[0] for x in states])

  scores = [scorer(**tokenizer("red", x, return_tensors="pt"))[0].item() for x in texts]
  np.testing.assert_allclose(
    encoders.Reranker(str(reranker)).scores("red", texts), scores, atol=1e-4
  )
  first, again = (
    Index(texts, "words").ranked("red"),
    Index(texts, "words", str(reranker), 3).ranked("red"),
  )
  assert first != again == [*sorted(first[:3], key=lambda n: -scores[n]), first[3]]
  with pytest.raises(InputError, match="If it is a reranker"):
    encoders.load_encoder(str(reranker))


def test_a_folder_without_a_model_is_named(tmp_path):
  pytest.importorskip("onnxruntime", reason="needs the dense extra")
  with pytest.raises(InputError, match=r"needs onnx/model\.onnx"):
    Index(["a"], str(tmp_path))


def get_weather(city: str) -> str:
  """Gives the forecast."""
  return f"rain in {city}"


def add(first: int, second: int) -> int:
  """Sums two numbers."""
  return first + second


class Counter:
  """Counts its calls."""

  calls, closed = 0, 0

  def for_episode(self):
    return Counter()

  def __call__(self) -> int:
    self.calls += 1
    return self.calls

  def close(self):
    Counter.closed += 1


def test_many_tools_hide_behind_two_and_keep_their_state_for_each_episode():
  tools = searchable([get_weather, add, Counter()], results=2, encoder="words")
  one, other, closed = Toolbox(tools), Toolbox(tools), Counter.closed
  assert [schema["name"] for schema in one.schemas] == ["find_tools", "use_tool"]

  def found(query):
    lines = one.run(Request("find_tools", {"query": query})).result.splitlines()
    return [line.split()[0] for line in lines]

  assert found("weather") == found("city") == ["get_weather"]
  assert found("sums numbers forecast; counts") == ["add", "Counter"]

  def use(toolbox, name, **arguments):
    call = toolbox.run(Request("use_tool", {"name": name, "arguments": arguments}))
    return call.result if call.status is CallStatus.OK else (call.raised, call.result)

  assert [use(one, "Counter"), use(one, "Counter"), use(other, "Counter")] == ["1", "2", "1"]
  assert use(one, "add", first=1, second=2) == "3"
  assert use(one, "add", first=1) == (False, "Error: second: Field required")
  assert use(one, "subtract") == (False, "Error: no such tool")
  one.close()
  assert Counter.closed == closed + 1


@pytest.fixture
def files(tmp_path):
  support.write_rows(tmp_path / "corpus.jsonl", PASSAGES)
  rows = [
    {"question": "And its capital?", "answer": "peru"},
    {"question": "Who sleeps?", "answer": "Cats"},
  ]
  support.write_rows(tmp_path / "tasks.jsonl", rows)
  keys = f"tools.search.corpus={tmp_path}/corpus.jsonl tools.search.encoder=words"
  return f"{keys} data.train={tmp_path}/tasks.jsonl data.eval={tmp_path}/tasks.jsonl"


def test_a_config_puts_the_tools_of_questions_behind_a_search(files):
  finding = "env.qa.tools=calculator,search tools.find.results=1 tools.find.encoder=words"
  env, _ = support.environment("smoke", f"env.name=qa {files} {finding}")
  use = json.dumps({"name": "search", "arguments": {"query": "Lima"}})
  actions = "<find_tools> documents </find_tools>", f"<use_tool> {use} </use_tool>"
  _, (found, used) = support.played(env, env.tasks("train")[0], *actions)
  assert "search : Searches" in found.observation and "Title: Peru" in used.observation


def test_a_person_is_shown_each_passage_to_score(capsys):
  assert cli.main(["play", "--config=rerank", "--player=oracle"]) == 0
  assert len(set(re.findall(r"user \| .* \? (.*)", capsys.readouterr().out))) == 4


def test_a_warning_names_what_an_unread_switch_needs(caplog):
  validation.warn_of_unread(["tools.find.results", "tools.find.encoder"])
  assert caplog.text.count("It is only read with env.name=qa.") == 2


def test_rewriting_and_reranking_over_a_corpus(files, tmp_path, caplog):
  env, _ = support.environment("rewrite", files)
  task = env.tasks("train")[0]
  ranks = [support.played(env, task, x)[1][0].info["rank"] for x in ("Lima", "kitten day the", "?")]
  assert ranks == [1, 2, 1000]
  env, _ = support.environment("rerank", f"{files} env.rerank.candidates=3")
  place = env.reset(task)[0].candidates.index(2)
  for own, others, ndcg in [("5", "4", 1), ("5", "5", 0.5), ("no", "0", 0.5)]:
    last = support.played(env, task, *(own if n == place else others for n in range(3)))[1][-1]
    assert (last.reward, last.success) == ({"ndcg": ndcg}, ndcg == 1)
  assert "title of no passage" not in caplog.text
  support.write_rows(tmp_path / "tasks.jsonl", [{"question": "?", "answers": ["Peru", "Cast"]}])
  support.environment("rewrite", files)
  assert "1 answer(s), such as 'Cast', are the title of no passage" in caplog.text
  support.write_rows(tmp_path / "tasks.jsonl", [{"question": "Where?", "answer": "Lima"}])
  with pytest.raises(InputError, match=r"no passage .* has such a title"):
    support.environment("rewrite", files)


def test_a_list_earns_its_ndcg_by_interest_and_nothing_for_a_repeat():
  env, _ = support.environment("recommend")
  state, _ = env.reset(task := Task("", 3))
  broad = env.oracle(state)
  narrow = env.oracle(
    support.played(env, task, broad, env.oracle(support.played(env, task, broad)[0]))[0]
  )
  _, feedbacks = support.played(env, task, broad, broad, "what", narrow)
  best = 1 + 0.6309 + 0.5 + 0.4307
  assert [sum(x.reward.values()) for x in feedbacks] == pytest.approx(
    [1 / best, 0, 0, 0.4307 / best], abs=1e-4
  )
  assert [x.info["candidates"] for x in feedbacks] == [
    [[1, 0, 0]],
    [[0] * 3],
    [[0] * 3],
    [[0, 0, 1]],
  ]
  assert (
    feedbacks[-1].info["coverage"] == 2 / 3 and not feedbacks[-1].success and not feedbacks[2].valid
  )


@pytest.mark.parametrize("reorder", [False, True])
def test_cloze_makes_tasks_of_a_corpus_and_holds_passages_out(reorder, tmp_path):
  rows = [
    {"text": f"In {1900 + n} came Ada{n}. She had 3.5 or 3 ideas. They met Ada{n}."}
    for n in range(40)
  ]
  support.write_rows(corpus := tmp_path / "corpus.jsonl", rows)
  keys = f"env.name=cloze tools.search.corpus={corpus} tools.search.encoder=words"
  env, turns = support.environment(
    "smoke", f"{keys} env.cloze.reorder={reorder} env.cloze.places=3"
  )
  check_environment(env, turns)
  seen = [{env._puzzle(task).source for task in env.tasks(x)[:200]} for x in ("train", "eval")]
  assert all(seen) and not seen[0] & seen[1]
  for task in env.tasks("train")[:20]:
    text, answers = env.question(task), env.gold(task).split(" ; ")
    if reorder:
      text = " ".join(text.splitlines()[int(number) - 1][2:] for number in answers)
    for letter, word in zip("abc", answers, strict=True):
      text = text.replace(f"_{letter}_", word)
    assert text == env._puzzle(task).source
    assert env.rewards(task, ";".join([*answers[:2], "no"]), False) == {"correct": 2 / 3}
  with pytest.raises(InputError, match="Only 0 passage"):
    support.environment("smoke", f"{keys} env.cloze.places=8")


def test_a_rejected_result_leaves_the_context_and_an_accepted_one_stays(chatml):
  env, _ = support.environment("two_hops", "env.verdicts=true rollout.max_turns=9")
  task, oracle = env.tasks("train")[0], players(env)["oracle"]
  first = ["<search> nobody </search>", "<judge> no </judge>"]
  shown = demonstrate(
    env, task, lambda *x: first.pop(0) if first else oracle(*x), random.Random(0), 9
  )
  episode = tokenize_whole(shown, chatml, 9999, env.stop_strings)
  contexts = [chatml.decode(support.context_of(turn)) for turn in episode.turns]
  assert ["nothing found" in text for text in contexts] == [False, True, *[False] * 5]
  assert "rejected" in contexts[2] and f"<result> {env.gold(task)} </result>" in contexts[-1]
  infos = [turn.feedback.info for turn in episode.turns[1::2]]
  assert [(x["accepted"], x["useful"]) for x in infos] == [
    (False, False),
    (True, True),
    (True, True),
  ]
  assert episode.success


@pytest.mark.parametrize(
  ("overrides", "message"),
  [
    ("method=reseek", "Set env.verdicts=true"),
    ("env.name=lookup env.verdicts=true", "`progress` or `gold`"),
    ("method=vpo", "reads 'candidates' in Feedback.info"),
    ("method=rank_reward mixture.members={'a':{'env.name':'rewrite'},'b':{}}", "GraphSearch did"),
    ("method=gui_g1", "reads 'grounding' in Feedback.info, which GraphSearch"),
    ("method=caprl env.name=charts model.image_size=32", "reads 'questions'"),
    ("method=vrag env.name=zoom model.image_size=32", "reads 'retrieved'"),
    ("method=rex_rag filter.rounds=2", "Choose one"),
    ("method=rex_rag probes.share=0.5", "at or below loss.clip_high"),
    ("method=ppo_pp rollout.max_turns=1", "whole turns"),
    ("method=dw_grpo reward.weights.ikea=1", "replaces the reward"),
    ("method=duration_aware", "reads 'seconds'"),
    ("method=latr branching.roots=0.5", "Choose one"),
    ("method=aggrevated advantage.lam=0.9", "advantage.lam=1"),
    ("method=rex_rag probes.hints=[]", "one text or more"),
    ("method=hard_focus curriculum.focus=[5,9]", "a falling list"),
    ("method=ur2 curriculum.pool=0", "never recur"),
    ("reward.weights.masa=1", "guidance.closed_book"),
  ],
)
def test_a_recipe_says_what_it_lacks(overrides, message):
  with pytest.raises(InputError, match=message):
    checked(overrides)


@pytest.mark.parametrize(
  "overrides",
  [
    "method=dynamic_iou mixture.members={'a':{},'b':{'env.name':'click'}}",
    "method=caprl env.name=charts env.charts.questions=value,largest,smallest,caption",
  ],
)
def test_a_term_that_leaves_other_tasks_alone_needs_only_some_to_report(overrides):
  checked(f"{overrides} model.image_size=32")
