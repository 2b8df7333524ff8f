"""Each shortcut that a turn takes on the host gives what the plain way gives."""

import dataclasses
import gc

import pytest

from agentrl_jax.core.garbage import rare_collections
from agentrl_jax.core.records import Feedback, Message, replaced
from agentrl_jax.rollout import threads
from agentrl_jax.text.chat import SCRATCH_SPECIALS, ChatFormat, scratch_chat
from agentrl_jax.text.tokenizer import MAX_CACHED_CHARACTERS, train_sentencepiece
from tests import support


def test_replaced_is_dataclasses_replace():
  @dataclasses.dataclass(frozen=True)
  class Shouted(Feedback):
    def __post_init__(self):
      object.__setattr__(self, "observation", self.observation.upper())

  for record in (Feedback("a", done=True), Shouted("a", done=True)):
    assert replaced(record, observation="b") == dataclasses.replace(record, observation="b")
    assert record.observation.lower() == "a"
    with pytest.raises(TypeError, match="observatoin"):
      replaced(record, observatoin="b")


@pytest.mark.parametrize("text", ["who is", "who is " * MAX_CACHED_CHARACTERS], ids=len)
def test_a_caller_cannot_change_cached_tokens(chatml, text):
  for chat in (chatml, scratch_chat(train_sentencepiece(["who is"], 512, SCRATCH_SPECIALS))):
    messages = [Message("user", text)]
    for _ in range(2):
      tokens, prompt = chat.encode(text), chat.prompt(messages)
      assert chat.decode(tokens) == text
      assert prompt == chat.tokenizer.encode_markup(chat.render(messages))
      tokens.clear()
      prompt.clear()


def test_a_prompt_follows_a_tool_that_was_changed_in_place(chatml):
  chat = ChatFormat(chatml.tokenizer, "{{ tools | tojson }}" + support.CHATML)
  messages = [Message("system", "Rules.", tools=(tool := {},)), Message("user", "?")]
  for name in ("first", "second"):
    tool["name"] = name
    assert name in chat.decode(chat.prompt(messages))


@pytest.mark.parametrize("count", [0, 2])
def test_inline_calls_give_what_threads_give(count):
  with threads.executor(count, "test") as pool:
    assert list(pool.map(abs, [-1, 2, -3])) == [1, 2, 3]
    assert (future := pool.submit(abs, -4)).result() == 4 and future.done()


@pytest.mark.parametrize(("before", "during"), [(700, 50_000), (0, 0), (90_000, 90_000)])
def test_a_users_garbage_collection_is_restored_and_never_turned_on(before, during, request):
  original = gc.get_threshold()
  request.addfinalizer(lambda: gc.set_threshold(*original))
  gc.set_threshold(before)
  with rare_collections():
    assert gc.get_threshold()[0] == during
  assert gc.get_threshold() == (before, *original[1:])
