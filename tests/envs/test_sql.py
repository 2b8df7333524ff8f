import contextlib
import itertools
import random
import sqlite3

import pytest

from agentrl_jax import InputError
from agentrl_jax.envs import TextToSql, check_environment
from agentrl_jax.rewards.tables import execution_match, partial_match
from agentrl_jax.tools import Database
from tests import support


@pytest.fixture
def file(tmp_path):
  path = tmp_path / "a shop?" / "a shop?.sqlite"
  path.parent.mkdir()
  with contextlib.closing(sqlite3.connect(path)) as connection:
    connection.executescript("CREATE TABLE t (x, y); INSERT INTO t VALUES (1, 'a'), (2, NULL)")
  return path


@pytest.mark.parametrize(
  "query",
  [
    "DROP TABLE t",
    "UPDATE t SET x = 0 RETURNING x",
    "SELECT 1; DELETE FROM t",
    "ATTACH '{folder}/new' AS other",
    "VACUUM INTO '{folder}/new'",
    "UPDATE sqlite_master SET sql = NULL RETURNING 1",
    "PRAGMA journal_mode = wal",
    "SELECT load_extension('{folder}/new')",
    "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n) SELECT max(i) FROM n",
    "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i FROM n) SELECT zeroblob(1e6) FROM n",
    "SELECT zeroblob(1e9)",
    "SELECT '\0\ud800'",
    "-- nothing",
  ],
)
def test_a_query_can_only_read_and_only_so_much(file, query):
  before = file.read_bytes()
  with pytest.raises(ValueError, match=r"\w"):
    Database(str(file), seconds=0.3).rows(query.format(folder=file.parent))
  assert file.read_bytes() == before and list(file.parent.iterdir()) == [file]


def test_the_tool_shows_the_first_rows(file):
  tool = Database(str(file))
  assert tool("```sql\nSELECT * FROM t;\n```") == "1 | a\n2 | NULL"
  assert tool("SELECT name FROM pragma_table_info('t') JOIN json_each('[1]')") == "x\ny"
  endless = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n) SELECT i FROM n"
  assert tool(endless).endswith("19\n20\nand more")
  for path in (file.parent / "absent", __file__):
    with pytest.raises(InputError, match="as a SQLite database"):
      Database(str(path))


def test_execution_match_equals_trying_every_order_of_columns():
  rng, verdicts = random.Random(0), []
  for _ in range(2000):
    ours, gold = ([tuple(rng.choices([0, 1], k=3)) for _ in range(3)] for _ in range(2))
    tables = [
      [tuple(row[i] for i in order) for row in ours] for order in itertools.permutations(range(3))
    ]
    assert execution_match(ours, gold, ordered=True) == (gold in tables)
    verdicts.append(sorted(gold) in map(sorted, tables))
    assert execution_match(ours, gold, ordered=False) == verdicts[-1]
  assert sum(verdicts) > 50
  assert not execution_match([("a",), ("a",), ("b",)], [("a",), ("b",)], ordered=False)
  assert execution_match([(0.1 + 0.2, None, 1)], [(1.0, 0.3, None)], ordered=False)


def test_partial_match_counts_gold_columns():
  gold = [(1, "a"), (2, "b")]
  assert partial_match([(2, 0, 0), (1, 0, 0)], gold) == 0.5
  assert partial_match([(1, 1), (2, 2)], gold) == 0.5
  assert partial_match([("b", 1), ("a", 2)], gold) == 1  # Though the rows are wrong.
  assert partial_match([(1, "a")], gold) == 0


def test_a_result_copied_into_the_answer_is_wrong():
  env = TextToSql()
  task = next(task for task in env.tasks("train") if "total" in env.question(task))
  gold = env.oracle(env.reset(task)[0]).split(">", 1)[1].rsplit("<", 1)[0]
  [result] = support.played(env, task, f"<sql>{gold}</sql>")[1][0].calls
  assert env.is_correct(task, gold) and not env.is_correct(task, f"select {result.result}")


def test_ones_own_questions_in_spiders_layout(file, tmp_path):
  def questions(name):
    row = {"db_id": file.stem, "question": name, "query": "SELECT x, y FROM t ORDER BY x"}
    return support.write_rows(tmp_path / name, [row | {"sql": {"select": []}}])

  data = f"data.train={questions('train')} data.eval={questions('eval')}"
  env, _ = support.environment("sql", f"env.sql.databases={tmp_path} env.sql.match=partial {data}")
  check_environment(env)
  for answer, reward, success in [
    ("SELECT y, x FROM t", 1, True),
    ("SELECT x, y FROM t ORDER BY x DESC", 1, False),
    ("SELECT x FROM t", 0.5, False),
    ("SELECT 1", 0.05, False),
    ("SELECT", 0, False),
  ]:
    [feedback] = support.played(env, env.tasks("eval")[0], f"<answer>{answer}</answer>")[1]
    assert (feedback.reward["columns"], feedback.success) == (reward, success)
