"""Files with images read as people save them, and a bad image is named by its row."""

import json

import pyarrow
import pyarrow.parquet
import pytest

from agentrl_jax import InputError, cli
from agentrl_jax.core.images import IMAGE_MARK, data_url
from agentrl_jax.data.conversations import read_conversations
from agentrl_jax.data.questions import read_questions, read_tasks
from agentrl_jax.data.steps import read_examples
from agentrl_jax.envs import QuestionAnswering
from agentrl_jax.text.calls import SYNTAXES
from tests import support
from tests.vision.checkpoints import PHOTOGRAPH
from tests.vision.test_records import A, B, huge_png

ROW, TAGS = {"question": "What?", "answer": "it"}, SYNTAXES["tags"]
PART, TEXT = {"type": "image"}, {"type": "text", "text": "What?"}


def sees():
  return True


@pytest.fixture
def folder(tmp_path):
  (tmp_path / "my pictures").mkdir()
  for name, image in {"a.png": A, "my pictures/b.png": B}.items():
    (tmp_path / name).write_bytes(image.to_png())
  return tmp_path


def prompt_of(file, **options):
  env = QuestionAnswering({"train": read_questions(str(file), **{"sees": sees, **options})})
  [message] = [x for x in env.reset(env.tasks("train")[0])[1] if x.role == "user"]
  return message.content, message.images


def user(*parts):
  return {"role": "user", "content": list(parts)}


@pytest.mark.parametrize(
  ("row", "text", "images"),
  [
    ({"image": "a.png"}, "What?", (A,)),
    ({"Image Path": "my pictures\\b.png"}, "What?", (B,)),
    ({"images": ["my pictures/b.png", "a.png"]}, "What?", (B, A)),
    ({"image": data_url(A)}, "What?", (A,)),
    ({"image": {"path": "a.png", "bytes": None}}, "What?", (A,)),
    ({"image": "", "image_path": "a.png"}, "What?", (A,)),
    ({"images": []}, "What?", ()),
    ({"image": "a.png", "question": "Is <image> it?"}, f"Is {IMAGE_MARK} it?", (A,)),
    ({"images": ["a.png"], "question": [user(TEXT, PART)]}, f"What?{IMAGE_MARK}", (A,)),
    ({"question": [user(PART | {"image": "a.png"}, TEXT)]}, f"{IMAGE_MARK}What?", (A,)),
    (
      {"question": [user({"type": "image_url", "image_url": {"url": data_url(B)}}, TEXT)]},
      f"{IMAGE_MARK}What?",
      (B,),
    ),
  ],
)
def test_each_layout_gives_the_questions_images(folder, row, text, images):
  assert prompt_of(support.write_rows(folder / "rows.jsonl", [ROW | row])) == (text, images)


def test_a_csv_has_a_path_or_a_list_of_them(folder):
  (folder / "t.csv").write_text(
    "question;answer;Photo\nWhat?;it;a.png\nWho?;he;\nHow?;so;\"['a.png']\""
  )
  tasks = read_questions(str(folder / "t.csv"), {"image": "Photo"})
  assert [[x.open() for x in task.data.get("images", ())] for task in tasks] == [[A], [], [A]]


@pytest.mark.parametrize(
  "cell", [A.to_png(), {"bytes": A.to_png(), "path": "gone.png"}, [{"bytes": A.to_png()}]], ids=type
)
def test_parquet_holds_bytes_as_hugging_face_writes_them(tmp_path, cell):
  pyarrow.parquet.write_table(
    pyarrow.Table.from_pylist([ROW | {"image": cell}]), tmp_path / "t.parquet"
  )
  assert prompt_of(tmp_path / "t.parquet") == ("What?", (A,))


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize(
  ("row", "problem"),
  [
    ({"image": "gone.png"}, "there is no image file .*gone.png"),
    ({"image": "my pictures"}, "there is no image file"),
    ({"image": "cut.jpg"}, "cut.jpg is broken"),
    ({"image": "rows.jsonl"}, "none of PNG"),
    ({"image": "huge.png"}, "10000 by 10000"),
    ({"image": "https://example.invalid/a.png"}, "is not fetched"),
    ({"image": 3}, "a path or a file's bytes"),
    ({"image": "a.png", "question": "<image> or <image>?"}, r"2 place\(s\) for 1"),
    (
      {"images": ["a.png"] * 3, "choices": ["<image>", "<image> too"], "answer": "A"},
      r"2 place\(s\) for 3",
    ),
    ({"photo": "a.png", "question": "Is <image> it?"}, "data.columns.image"),
    ({"question": [user(PART, TEXT)]}, "an image that it lacks"),
  ],
)
def test_a_bad_image_is_named_by_its_row(folder, row, problem):

  (folder / "cut.jpg").write_bytes(PHOTOGRAPH.read_bytes()[:-9000])
  (folder / "huge.png").write_bytes(huge_png())
  with pytest.raises(InputError, match=f"rows.jsonl, line 2: .*{problem}"):
    prompt_of(support.write_rows(folder / "rows.jsonl", [ROW, ROW | row]))


def test_a_file_that_changes_during_a_run_is_not_read_as_another_image(folder):
  (folder / "new.png").write_bytes(A.to_png() + b"unseen")
  file = support.write_rows(folder / "rows.jsonl", [ROW | {"image": "new.png"}])
  [task] = read_questions(file, sees=sees)
  (folder / "new.png").write_bytes(B.to_png())
  with pytest.raises(ValueError, match="has changed"):
    task.data["images"][0].open()


def test_a_policy_that_reads_only_text_leaves_the_column_as_it_was(folder, caplog):
  file = support.write_rows(folder / "rows.jsonl", [ROW | {"image": "python:3.11"}])
  assert read_tasks(file)[0].data["image"] == "python:3.11"
  assert "images" not in read_questions(file)[0].data and "like images" not in caplog.text


@pytest.mark.parametrize(("column", "seeing"), [("image", bool), ("photo", sees)])
def test_images_that_are_not_read_draw_a_warning(folder, caplog, column, seeing):
  read_tasks(support.write_rows(folder / "rows.jsonl", [ROW | {column: "a.png"}]), sees=seeing)
  assert f"the column {column} looks like images" in caplog.text


def test_check_tells_tasks_by_their_images_and_asks_for_a_policy_that_sees(folder, capsys):
  train = support.write_rows(folder / "train.jsonl", [ROW | {"image": "a.png"}])
  held_out = support.write_rows(folder / "eval.jsonl", [ROW | {"image": "my pictures/b.png"}])
  flags = ["check", "--config=quickstart", "--config.env.name=qa", f"--config.data.train={train}"]
  flags += [f"--config.data.eval={held_out}"]
  assert not cli.main([*flags, "--config.model.image_size=32"])
  assert cli.main([*flags, "--config.data.columns.image=image"])
  assert "reads only text" in capsys.readouterr().err
  assert cli.main([*flags, "--config.env.qa.tools=['crop']"])
  assert "crop needs images" in capsys.readouterr().err


def test_rows_with_one_id_and_question_but_other_images_are_other_tasks(folder):
  rows = [ROW | {"id": 1, "image": x, "reward": 1} for x in ("a.png", "my pictures/b.png")]
  file = support.write_rows(folder / "rows.jsonl", rows)
  assert len({task.id for task in read_questions(file, sees=sees)}) == 2
  assert len({each.task for each in read_examples(file, TAGS, sees=sees)}) == 2


def test_a_conversations_images_go_to_their_turns(folder):
  turns = [("human", "<image>What?"), ("gpt", "It."), ("human", "And <image>?"), ("gpt", "That.")]
  row = {"conversations": [{"from": role, "value": text} for role, text in turns]}
  row["images"] = ["a.png", "my pictures/b.png"]
  [read] = read_conversations(support.write_rows(folder / "rows.jsonl", [row]), TAGS, sees=sees)
  opened = read.opened()
  assert (opened.prompt[0].images, opened.exchanges[0][1].images) == ((A,), (B,))


@pytest.mark.parametrize("is_repeated", [False, True])
def test_both_sides_of_a_pair_have_its_image(folder, is_repeated):
  prompt, row = [user(PART, TEXT)], {"chosen": "Yes.", "rejected": "No."}
  whole = {side: [*prompt, {"role": "assistant", "content": x}] for side, x in row.items()}
  row = (whole if is_repeated else row | {"prompt": prompt}) | {"images": ["a.png"]}
  pair = read_examples(support.write_rows(folder / "rows.jsonl", [row]), TAGS, sees=sees)
  assert [each.conversation.opened().prompt[0].images for each in pair] == [(A,), (A,)]


def test_the_data_command_prints_the_paths(folder, capsys):
  cli.main(
    ["data", support.write_rows(folder / "rows.jsonl", [ROW | {"image": "a.png"}]), "--images"]
  )
  assert json.loads(capsys.readouterr().out)["images"] == [str(folder / "a.png")]
