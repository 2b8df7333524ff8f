"""Tables, Parquet, and the layouts of well-known datasets."""

import json

import pyarrow.parquet
import pytest

from agentrl_jax import InputError
from agentrl_jax.data.conversations import read_conversations
from agentrl_jax.data.passages import read_passages
from agentrl_jax.data.questions import read_questions
from agentrl_jax.envs.questions import QuestionAnswering
from agentrl_jax.text.calls import SYNTAXES
from tests.support import write_rows

CLEAN = 'question,answer\n"Say ""é"", twice;\nplease",3\nHalf?,0.5\n'
SEMICOLONS = 'question;answer\n"Say ""é"", twice;\nplease";3\nHalf?;0,5\n'
EXPECTED = [("0", 'Say "é", twice;\nplease', ["3"]), ("1", "Half?", ["0.5"])]


def read(path, content, **columns):
  path.write_bytes(content.encode() if isinstance(content, str) else content)
  tasks = read_questions(str(path), columns)
  return [(task.id, task.data["question"], task.data["answers"]) for task in tasks]


@pytest.mark.parametrize(
  "content",
  [
    CLEAN,
    CLEAN.encode("utf-8-sig"),
    CLEAN.replace("\n", "\r\n"),
    SEMICOLONS,
    f"sep=;\n{SEMICOLONS}",
    SEMICOLONS.replace(";a", "\ta").replace(";3", "\t3").replace(";0,", "\t0.").encode("utf-16"),
    CLEAN.replace("question,answer", ' "Problem", Final Answer,,'),
    f"My questions, and more\n\n,\n{CLEAN}".replace("Half", ",\n\nquestion,answer\nHalf"),
    CLEAN.replace(",3", ",3.0"),
    CLEAN.replace(",3", ",\uff13"),
    json.dumps({"version": 1, "data": [{"question": q, "answer": a} for _, q, a in EXPECTED]}),
  ],
)
def test_tables_as_people_save_them(tmp_path, content):
  assert read(tmp_path / "tasks", content) == EXPECTED


@pytest.mark.parametrize(
  ("content", "message"),
  [
    (f"{CLEAN}Big?,1,000", "line 5: 3 cells under 2 headings"),
    ("question,answer,label\n2+2?,,easy", "line 2: no answer"),
    (f'{CLEAN}"Open,1\nNext,2', "line 5: unexpected end"),
    (f"{SEMICOLONS}Big?;1.000", "line 5: .* thousands or a fraction"),
    (
      "Title\nFrage,Antwort\na,b",
      r"line 2: no question among \['frage', 'antwort'\].*data.columns",
    ),
    ("question,answer,Answer\na,b,c", "two columns are called answer"),
    ("question,answer\n", "no rows"),
    ('question,schema\nq,"{""age"": ""int""}"', "line 2: .* accepts any JSON"),
    (b"PK\x03\x04", "save it as CSV"),
    (b"PAR1 cut short", "not a whole Parquet file"),
  ],
)
def test_an_ambiguous_table_is_named_with_its_line(tmp_path, content, message):
  with pytest.raises(InputError, match=f"tasks.csv.*{message}"):
    read(tmp_path / "tasks.csv", content)


def test_other_column_names_and_lists_in_cells(tmp_path):
  table = "Frage,Die Antwort,answer\na,b,c"
  assert read(tmp_path / "f", table, question="Frage", answer="die antwort") == [("0", "a", ["b"])]
  assert read(tmp_path / "f", "question,answers\nq,\"['a', 'b']\"")[0][2] == ["a", "b"]
  assert read(tmp_path / "f", "question,answers\nq,['a' 'b c']")[0][2] == ["a", "b c"]
  assert read(tmp_path / "f", "question,body\nq,a", answer="body") == [("0", "q", ["a"])]
  assert read(tmp_path / "f", 'question,answer\nq,"[1, 2]"')[0][2] == ["[1, 2]"]  # An interval.


@pytest.mark.parametrize(
  ("gold", "answers"), [("72", ["72"]), ({"target": ["a", "b"]}, ["a", "b"])]
)
def test_verls_parquet(tmp_path, gold, answers):
  prompt = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Well?"}]
  row = {"data_source": "x", "prompt": prompt, "extra_info": {"index": 0, "answer": None}}
  row["reward_model"] = {"style": "rule", "ground_truth": gold}
  pyarrow.parquet.write_table(pyarrow.Table.from_pylist([row]), tmp_path / "f.parquet")
  [task] = read_questions(str(tmp_path / "f.parquet"))
  system, user = QuestionAnswering({}).reset(task)[1]
  assert system.content.startswith("Be brief.\n\nGive your final answer")
  assert (user.content, task.data["answers"]) == ("Well?", answers)


def test_humanevals_check_is_called(tmp_path):
  row = {"task_id": "H/0", "prompt": "def f():\n", "canonical_solution": "  return 1"}
  row |= {"test": "def check(c): assert c()", "entry_point": "f"}
  [task] = read_questions(write_rows(tmp_path / "f", [row]))
  assert task.data["answers"] == ["def check(c): assert c()\ncheck(f)"]
  assert (task.id, task.data["solution"]) == ("H/0", "def f():\n  return 1")


@pytest.mark.parametrize(
  "content",
  [
    "Prompt;Response\nhi;ho",
    'messages\n"[{""role"": ""user"", ""content"": ""hi""},'
    '{""role"": ""gpt"", ""content"": ""ho""}]"',
    '{"conversations": [{"from": "human", "value": "hi"}, {"from": "gpt", "value": "ho"}]}',
    '{"instruction": "hi", "input": "", "output": "ho"}',
    '{"prompt": [{"role": "user", "content": "hi"}], "completion": "ho"}',
  ],
)
def test_layouts_of_demonstrations(tmp_path, content):
  (tmp_path / "f").write_text(content)
  [talk] = read_conversations(str(tmp_path / "f"), SYNTAXES["tags"])
  assert ([m.content for m in talk.prompt], [a for a, _ in talk.exchanges]) == (["hi"], ["ho"])


def test_passages_from_a_tsv_with_bare_quotes(tmp_path):
  (tmp_path / "f").write_text('id\ttext\ttitle\n1\t"No", he said.\tA\n')
  assert read_passages(str(tmp_path / "f")) == [("A", '"No", he said.')]
