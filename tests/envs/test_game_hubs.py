"""TextArena and GEM, against the real packages."""

import importlib.util
import random
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import agentrl_jax
from agentrl_jax import InputError
from agentrl_jax.envs import Gem, Task, TextArena, check_environment
from agentrl_jax.envs.conformance import score
from tests import support


def needs(name):
  """Importing GEM here would configure logging."""
  return pytest.mark.skipif(not importlib.util.find_spec(name), reason=f"needs the {name} extra")


GEM, TEXTARENA = needs("gem"), needs("textarena")
# Each move adds a tile at random. Sokoban's rooms come from NumPy's generator too.
RANDOM_GAMES = [
  pytest.param(Gem, "game:Game2048-v0-easy", r"\boxed{%s}", marks=GEM),
  pytest.param(Gem, "game:Sokoban-v0-easy", r"\boxed{%s}", marks=GEM),
  pytest.param(TextArena, "2048-v0-easy", "[%s]", marks=TEXTARENA),
]


@pytest.mark.parametrize(("kind", "name", "form"), RANDOM_GAMES)
def test_interleaved_episodes_equal_those_played_alone_and_leave_the_hosts_draws(kind, name, form):
  def episode(seed):
    state, prompt = env.reset(Task("", seed))
    yield prompt
    for turn, move in enumerate(["up", "left", "down", "right"] * 2):
      state, feedback = env.step(state, form % move, random.Random(turn))
      yield feedback
      if feedback.done:
        return

  env, seeds = kind(name), range(3)
  alone = [list(episode(seed)) for seed in seeds]
  assert alone[0] != alone[1] and min(map(len, alone)) > 2
  random.seed(1)
  np.random.seed(1)
  running, interleaved, drawn = [*map(episode, seeds)], [[] for _ in seeds], []
  for _ in range(9):
    for each, seen in zip(running, interleaved, strict=True):
      seen += filter(None, [next(each, None)])
      drawn.append((random.random(), np.random.random()))
  assert interleaved == alone
  own, numpys = random.Random(1), np.random.RandomState(1)
  assert drawn == [(own.random(), numpys.random()) for _ in drawn]
  interval = sys.getswitchinterval()
  sys.setswitchinterval(1e-6)
  try:
    with ThreadPoolExecutor(3) as pool:
      assert list(pool.map(list, map(episode, seeds))) == alone
  finally:
    sys.setswitchinterval(interval)


@pytest.mark.parametrize(("kind", "name", "form"), RANDOM_GAMES[::2])
def test_a_group_shares_its_world_but_not_its_luck(kind, name, form):
  env = kind(name)
  starts = [env.reset(Task("", 5)) for _ in range(8)]
  steps = (env.step(s, form % "down", random.Random(n)) for n, (s, _) in enumerate(starts))
  assert len({prompt for _, prompt in starts}) == 1 < len({f.observation for _, f in steps})


@pytest.mark.slow
@pytest.mark.ci
@GEM
@TEXTARENA
def test_nothing_is_downloaded_and_the_hosts_logging_and_warnings_stay(tmp_path):
  script = f"""
import logging, sys, warnings, nltk
from agentrl_jax import InputError
from agentrl_jax.envs import Gem, TextArena
nltk.data.path[:] = [{str(tmp_path)!r}]
nltk.download = download = lambda *args, **options: sys.exit("It downloaded.")
for kind, name in [(Gem, "game:Hangman-v0-easy"), (TextArena, "Hangman-v0")]:
  try:
    kind(name)
  except InputError as error:
    print(error)
assert nltk.download is download and not logging.root.handlers and logging.root.level == 30
assert "InsecureRequestWarning" not in str(warnings.filters)
"""
  printed = subprocess.check_output([sys.executable, "-c", script], text=True)
  assert printed.count("python -m nltk.downloader words") == 2


@GEM
@pytest.mark.parametrize(
  "name", ["game:GuessTheNumber-v0-easy", "game:Minesweeper-v0-easy", "rg:chain_sum"]
)
def test_gem_conforms(name):
  assert "forks are independent" in check_environment(Gem(name), 6, 4)


@GEM
def test_gem_gives_its_own_texts_and_rewards():
  env = Gem(options={"max_turns": 2})
  theirs = sys.modules["gem"].make(env.id, max_turns=2)
  text, info = theirs.reset(seed=8)
  assert env.reset(Task("", 8))[1] == text + info["suffix"]
  right, near = theirs.game_number, theirs.game_number + 1
  boxed = r"\boxed{%d}"
  wrong, won = support.played(env, Task("", 8), boxed % near, boxed % right)[1]
  assert wrong.observation == f"{theirs.step(boxed % near)[0]}\n{info['suffix']}"
  assert (wrong.done, won.done, won.success, won.reward) == (False, True, True, 1)
  _, late = support.played(env, Task("", 8), boxed % near, boxed % near)[1]
  assert (late.done, late.success, late.reward) == (True, False, pytest.approx(8 / 9))
  [void] = support.played(env, Task("", 8), f"<think>{boxed % right}</think>no")[1]
  assert (void.done, void.valid, void.reward) == (True, False, -0.1)


@GEM
def test_a_win_in_gem_need_not_pay_1_at_once():
  env = Gem("game:Sudoku-v0-easy")
  game, _ = env.reset(Task(""))
  cells = [(r, c) for r in range(4) for c in range(4) if not game.board[r][c]]
  moves = [rf"\boxed{{{r + 1} {c + 1} {game.full_grid[r][c]}}}" for r, c in cells]
  *earlier, last = support.played(env, Task(""), *moves)[1]
  assert last.success and last.reward < 1 and not any(f.success for f in earlier)


@GEM
def test_gem_refuses_datasets_and_unknown_names():
  with pytest.raises(InputError, match=r"data\.train=hf:axon-rl/GSM-8k"):
    Gem("math:GSM8K")
  with pytest.raises(InputError, match="not found in registry"):
    Gem("game:Absent")


@TEXTARENA
@pytest.mark.parametrize(
  ("name", "opponent"),
  [("GuessTheNumber-v0", ""), ("FrozenLake-v0", ""), ("KuhnPoker-v0", "random")],
)
def test_textarena_conforms(name, opponent):
  assert "forks are independent" in check_environment(TextArena(name, {}, opponent), 12, 8)


@TEXTARENA
def test_textarena_shows_only_new_messages_and_pays_at_the_end():
  env, secret, hints = TextArena(), random.Random(3).randint(1, 20), ("lower", "higher")
  _, seen = support.played(env, Task("", 3), "[20]", "no", "1", f"<think>[2]</think>[{secret}]")
  assert [f.observation for f in seen[::2]] == [f"The target number is {x}." for x in hints]
  assert [(f.valid, f.done, f.reward) for f in seen] == [(1, 0, 0), (0, 0, 0), (1, 0, 0), (1, 1, 1)]
  assert seen[-1].success and seen[-1].observation.startswith("Congratulations")
  _, last = support.played(env, Task("", 3), "no", "no")[1]
  assert (last.valid, last.done, last.success) == (False, True, False)
  [added] = support.played(TextArena("Countdown-v0"), Task(""), "[0 1 +]")[1]
  assert added.valid and "175" in added.observation and "[0 1 +]" not in added.observation


@TEXTARENA
def test_random_players_of_tic_tac_toe_win_as_often_as_they_should():
  """The first wins 58.5% of random games, and the second 28.8%."""
  env, turns = support.environment("textarena")
  result = score(env, env.random_action, turns, 300)
  assert result.success == pytest.approx((0.585 + 0.288) / 2, abs=0.1)
  assert result.reward == pytest.approx(0, abs=0.18)


@TEXTARENA
def test_your_own_opponent_reads_its_side_of_the_game():
  def first_free(text, rng):
    texts.append(text)
    return re.findall(r"Available Moves: '(\[\d\])", text)[-1]

  env, texts = TextArena("TicTacToe-v0", opponent=first_free), []
  tasks = {env.reset(task)[0].seat: task for task in env.tasks("train")[:8]}
  *_, won = support.played(env, tasks[0], "[6]", "[7]", "[8]")[1]
  assert "You are Player 1" in texts[-1] and "[Player 0] [7]" in texts[-1]
  *_, lost = support.played(env, tasks[1], "[6]", "[7]")[1]
  assert [(f.done, f.success, f.reward) for f in (won, lost)] == [(1, 1, 1), (1, 0, -1)]


@TEXTARENA
def test_textarena_refuses_what_it_cannot_play():
  for name, opponent, message in [
    ("Absent-v0", "", "not found in registry"),
    ("TicTacToe-v0", "", "cannot be played by 1"),
    ("QuantumTicTacToe-v0", "", "cannot be played by 1"),
    ("GuessTheNumber-v0", "random", "cannot be played by 2"),
    ("ConnectFour-v0", "random", "Give a function"),
  ]:
    with pytest.raises(InputError, match=message):
      TextArena(name, opponent=opponent)


@pytest.mark.slow
@pytest.mark.parametrize(
  "name", [pytest.param("gem", marks=GEM), pytest.param("textarena", marks=TEXTARENA)]
)
def test_the_configs_run(name, tmp_path):
  config = agentrl_jax.load_config(name)
  config.steps, config.cold_start.steps, config.eval.tasks, config.rollout.tasks = 1, 2, 4, 1
  assert agentrl_jax.train(config, tmp_path)["eval_failed_episodes"] == 0
