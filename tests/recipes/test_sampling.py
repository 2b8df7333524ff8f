"""Lookahead trees, probes, guides, focus and A*, on policies that are tables."""

import dataclasses
import math
import random
from concurrent.futures import Future
from types import SimpleNamespace

import numpy as np
import pytest

from agentrl_jax import Step
from agentrl_jax.core.records import Feedback, Group, Origin, Segment, Source, Task
from agentrl_jax.core.sampling import Sampling
from agentrl_jax.core.step import next_step
from agentrl_jax.envs.protocol import Simulator
from agentrl_jax.inference.engine import Engine, Sample
from agentrl_jax.prm import search
from agentrl_jax.rollout import filters, probes, requests
from agentrl_jax.rollout.context import RolloutContext, collect, independent
from agentrl_jax.rollout.curriculum import Curriculum
from agentrl_jax.rollout.episode import Budgets
from agentrl_jax.rollout.guides import Guided
from agentrl_jax.rollout.lookahead import Lookahead
from agentrl_jax.rollout.runner import EpisodeSpec
from agentrl_jax.rollout.worker import RolloutWorker
from tests import support
from tests.prm.test_forking import TURNS, coins_worker, context_for, requests_for
from tests.rewards.test_terms import lost, won

BUDGETS = Budgets(3, 320, 24, 32)


class TableEngine(Engine):
  """`table` gives the next character's probabilities after a reply's text. A full stop ends it."""

  capacity = 64

  def __init__(self, chat, table):
    self.chat, self.table, self.waiting = chat, table, []
    self.ids = {piece: token for token, piece in enumerate(chat.pieces) if len(piece) == 1}

  def generate(self, context, stop, budget, seed, sampling, *, begun=None, top_logprobs=0, **_):
    rng, begun = random.Random(seed), begun or Sample(Segment((), Origin.POLICY), False)
    tokens, logprobs, top = map(
      list, (begun.action.tokens, begun.action.logprobs, begun.top_logprobs)
    )
    assert not self.chat.decode(tokens).endswith(".") and len(tokens) < budget
    while not (text := self.chat.decode(tokens)).endswith(".") and len(tokens) < budget:
      odds = sorted(self.table(text).items(), key=lambda pair: -pair[1])
      pairs = [(self.ids[x.encode()], math.log(p)) for x, p in odds]
      chosen = rng.choices(pairs, [p for _, p in odds])[0] if sampling.temperature else pairs[0]
      tokens, logprobs, top = (
        [*tokens, chosen[0]],
        [*logprobs, chosen[1]],
        [*top, pairs[:top_logprobs]],
      )
    action = Segment(tuple(tokens), Origin.POLICY, context, tuple(logprobs), (0.0,) * len(tokens))
    self.waiting.append(
      (future := Future(), Sample(action, text.endswith("."), top_logprobs=tuple(top)))
    )
    return future

  def step(self, waiting=0, *, max_tokens=None):
    while self.waiting:
      future, sample = self.waiting.pop(0)
      future.set_result(sample)


class Spelling(Simulator):
  """It takes so many replies, and is won if the last has a "W"."""

  stop_strings = (".",)

  def __init__(self, turns=1):
    self.turns = turns

  def reset(self, task):
    return 0, "go"

  def step(self, state, action, rng):
    done = state + 1 == self.turns
    return state + 1, Feedback("on", float(done and "W" in action), done, done and "W" in action)


def rolled(chat, strategy, table, size=4, turns=1, tasks=1, progress=0.0):
  worker = RolloutWorker(EpisodeSpec(Spelling(turns), chat, BUDGETS))
  wanted = [dataclasses.replace(x, progress=progress) for x in requests_for(BUDGETS, tasks, size)]
  with RolloutContext(worker, TableEngine(chat, table), Sampling(), lambda _: None) as context:
    return [episode for each in collect(context, strategy, wanted) for episode in each.episodes]


def texts(episodes):
  return [" ".join(turn.text for turn in episode.turns) for episode in episodes]


def words(text):
  """Only "b" and "y" are close runners-up, and "b" then goes on as "a" does."""
  choices = {"": {"a": 0.5, "b": 0.4, "c": 0.1}, "a1": {"2": 0.7, "q": 0.3}}
  choices |= {"a123": {"x": 0.5, "y": 0.45, "z": 0.05}}
  for word in ("a123xxxx.", "a123yyyy.", "b123xxxx."):
    if text not in choices and word.startswith(text):
      return {word[len(text)]: 1.0}
  return choices.get(text, {".": 1.0})


LATR = Lookahead(0.5, 0.25, 0.15, 3, 0.4)


def test_latr_branches_on_a_close_runner_up_and_prunes_a_child_that_stays_alike(chatml):
  root, child, *sampled = rolled(chatml, LATR, words)
  assert texts([root, child]) == ["a123xxxx.", "a123yyyy."] and child.source is Source.RUNNER_UP
  np.testing.assert_allclose(np.exp(child.turns[0].action.logprobs[:6]), [0.5, 1, 0.7, 1, 0.45, 1])
  assert texts(sampled) == texts(rolled(chatml, independent, words))[2:]
  unpruned = rolled(chatml, dataclasses.replace(LATR, distance=0.3), words)  # One edit in three.
  assert texts(unpruned[:3]) == ["a123xxxx.", "b123xxxx.", "a123yyyy."]


def test_a_full_tree_is_finished_by_sampling_and_its_share_falls_to_nothing(chatml):
  wide = dataclasses.replace(LATR, distance=0.3)
  pairs = texts(rolled(chatml, wide, words, size=2, tasks=12))
  assert {x[:3] for x in pairs[::2]} == {"a12"} and {x[:3] for x in pairs[1::2]} == {"b12"}
  assert len(set(pairs[::2])) > 1
  half = rolled(chatml, wide, words, progress=0.25)
  assert [e.source for e in half] == [Source.OWN, Source.RUNNER_UP, Source.OWN, Source.OWN]
  assert texts(rolled(chatml, wide, words, progress=0.5)) == texts(
    rolled(chatml, independent, words)
  )


def test_a_tree_goes_on_in_later_turns_and_a_runner_up_may_end_its_turn(chatml):
  def table(text):
    return {"a": {"b": 0.5, ".": 0.45, "c": 0.05}, "": {"a": 1.0}}.get(text, {".": 1.0})

  episodes = rolled(chatml, LATR, table, turns=2)
  assert texts(episodes) == ["ab. ab.", "a. ab.", "ab. a.", "a. a."]
  assert [episode.inherited for episode in episodes] == [0, 0, 1, 1]


def test_a_probe_replaces_a_wrong_answer_by_a_hint(chatml):
  def table(text):
    if text.endswith("!"):
      return {"W": 1.0}
    if len(text) < 10 and "!" not in text:
      return {"so<answer>"[len(text)]: 1.0}
    return {"n": 0.5, "W": 0.5} if len(text) == 10 else {".": 1.0}

  strategy = probes.Probing(1.0, [chatml.encode("!")])
  episodes = rolled(chatml, strategy, table, size=8, turns=2)
  own, added = episodes[:8], episodes[8:]
  assert texts(own) == texts(rolled(chatml, independent, table, size=8, turns=2))
  assert 0 < len(added) == sum(not episode.success for episode in own) < 8
  for probe, wrong in zip(added, (e for e in own if not e.success), strict=True):
    assert probe.source is Source.PROBE and probe.success and probe.inherited == 1
    assert probe.turns[0].action is wrong.turns[0].action and probe.turns[1].text == "so!W."
    assert np.isnan(probe.turns[1].action.logprobs).tolist() == [0, 0, 1, 0, 0]
  assert len(rolled(chatml, dataclasses.replace(strategy, chance=0), table, size=8)) == 8


def test_the_probes_with_the_likeliest_hints_are_kept():
  def probe():
    episode = support.episode([1], [2, 3])
    action = dataclasses.replace(episode.turns[0].action, logprobs=(math.nan, -1.0))
    return dataclasses.replace(
      episode, turns=(dataclasses.replace(episode.turns[0], action=action),), source=Source.PROBE
    )

  added, scores = [probe() for _ in range(3)], np.array([[-3, 0], [-1, -9], [-2, 0]])
  step = Step(models={"policy": SimpleNamespace(logprobs=lambda episodes: scores)})
  [kept] = probes.likeliest(0.25, [support.group(*[lost()] * 9, *added)], step)
  assert [id(e) for e in kept.episodes[9:]] == [id(added[1]), id(added[2])]


@pytest.mark.parametrize("rolls_in", [True, False])
def test_a_guide_takes_the_first_or_the_last_turns_which_are_masked(chatml, rolls_in):
  worker, counts = coins_worker(chatml), set()

  def roll(strategy, progress=0.0):
    wanted = requests_for(worker.spec.budgets, 12)
    with context_for(worker) as context:
      return collect(context, strategy, [dataclasses.replace(x, progress=progress) for x in wanted])

  strategy = Guided(lambda state, rng: "g", rolls_in, 1.0, 0.5)
  for each in roll(strategy):
    [guided] = {tuple(bool(t.masked) and all(t.masked) for t in e.turns) for e in each.episodes}
    counts.add(count := sum(guided))
    assert list(guided) == sorted(guided, reverse=rolls_in) and len(guided) == TURNS
    for episode in each.episodes:
      assert episode.source is (Source.ASSISTED if count or not rolls_in else Source.OWN)
      assert all(turn.text == "g" for turn in episode.turns if turn.masked)
  assert counts == {0, 1, 2} and worker.spec.env.open == 0
  plain = [texts(each.episodes) for each in roll(independent)]
  assert [texts(each.episodes) for each in roll(strategy, 0.5)] == plain


def test_a_guide_that_raises_fails_only_the_episodes_that_it_plays(chatml):
  worker = coins_worker(chatml)
  with context_for(worker) as context:
    groups = collect(
      context, Guided(lambda *_: 1 / 0, False, 1.0, 1.0), requests_for(worker.spec.budgets)
    )
  assert all("ZeroDivision" in e.error for each in groups for e in each.episodes)


def test_hard_focus_keeps_the_least_solved_tasks_and_repeats_each():
  tasks, step = [Task(str(n)) for n in range(6)], Step(1, 3)
  curriculum = Curriculum([tasks], keeps_records=True, focus=[3, 1], repeats=2)

  def played(wins):
    return [
      Group(tasks[n], tuple(x(task=str(n)) for x in [won] * k + [lost] * (4 - k)))
      for n, k in wins.items()
    ]

  assert len({task.id for task in curriculum.draw(step, 6)}) == 6
  curriculum.observe(played({0: 4, 1: 0, 2: 3, 3: 1, 4: 4}), step)  # The task 5 counts as a half.
  drawn = curriculum.draw(step := next_step(step), 6)
  assert sorted(task.id for task in drawn) == [*"113355"] and drawn[::2] == drawn[1::2]
  merged = filters.merge_tasks([Group(task, (won(), lost())) for task in drawn], step)
  assert [len(each.episodes) for each in merged] == [4, 4, 4]
  curriculum.observe(played({1: 4, 3: 0, 5: 2}), step)
  assert {task.id for task in curriculum.draw(next_step(step), 6)} == {"3"}


def test_ur2_measures_a_task_before_it_lets_it_search():
  step, [hard, easy] = Step(), requests_for(BUDGETS, 2)

  def limits(request):
    episodes = requests.open_if_hard("now", 0.3, request, step).episodes
    return {(e.source, e.budgets.max_turns, e.hint) for e in episodes}

  closed = {(Source.CLOSED_BOOK, 1, "now")}
  assert limits(hard) == limits(easy) == closed
  right, wrong = won(source=Source.CLOSED_BOOK), lost(source=Source.CLOSED_BOOK)
  groups = [Group(hard.task, (right, *[wrong] * 3)), Group(easy.task, (right, wrong))]
  assert requests.note_closed_book_rates(groups, step) == []
  assert (limits(hard), limits(easy)) == ({(Source.OWN, 3, "")}, closed)
  assert requests.note_closed_book_rates(groups[1:], step) == groups[1:]


def test_a_stars_cost():
  def node(parent, score, proposals, turns, finished=False):
    runner = SimpleNamespace(episode=finished, turns=[None] * turns)
    return search.Node(runner, score, parent, tries=4, proposals=proposals)

  first = node(node(None, 0, 0, 0), 0.75, 3, 1)
  assert search.a_star_cost(first, 4, 0.5) == pytest.approx(0.25 + 0.75)
  assert search.a_star_cost(node(first, 0.36, 0, 2), 4, 0.5) == pytest.approx(0.25 + 0.8 + 0.5)
  assert search.a_star_cost(node(first, 0.9, 1, 2, True), 4, 0.0) == pytest.approx(0.25 + 0.75)
  assert search.a_star_cost(node(first, -math.inf, 1, 2, True), 4, 0.5) == math.inf


def test_a_star_backtracks_from_a_step_whose_children_all_score_badly(chatml):
  scores = {"a.": 0.9, "b.": 0.6, "b. a.": 0.95}

  def guide(episodes):
    return [scores.get(text, 0.0) for text in texts(episodes)]

  def found(run):
    worker = RolloutWorker(EpisodeSpec(Spelling(2), chatml, Budgets(2, 320, 24, 32)))
    engine = TableEngine(chatml, lambda text: {".": 1.0} if text else {"a": 0.5, "b": 0.5})
    with RolloutContext(worker, engine, Sampling(), lambda _: None) as context:
      run(forest := search.Forest(context, guide, {(0,): Task("0")}))
      return texts([forest.trees[0].best()])[0], forest.trees[0].steps

  assert found(lambda forest: search.a_star(forest, 99, 16, 1.0)) == ("b. a.", 2 + 3 * 16)
  assert found(lambda forest: search.beam_search(forest, 16, 16))[0].startswith("a.")
  assert found(lambda forest: search.a_star(forest, 6, 6, 1.0))[0].startswith("a.")  # It ran out.
