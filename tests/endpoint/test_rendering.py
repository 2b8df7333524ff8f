"""A request becomes the tokens that training and transformers give, and tokens become a reply."""

import itertools
import json
import random

import pytest

from agentrl_jax.core.records import Origin, Segment
from agentrl_jax.data.conversations import Conversation
from agentrl_jax.endpoint import ApiError, Renderer, parse_request
from agentrl_jax.envs.tool_use import HOW_TO_ANSWER
from agentrl_jax.rollout.demonstrations import tokenize
from agentrl_jax.text.calls import SYNTAXES
from agentrl_jax.text.chat import SCRATCH_SPECIALS, scratch_chat
from agentrl_jax.text.native_calls import TEMPLATE_FREE, resolve_syntax
from agentrl_jax.text.tokenizer import train_sentencepiece
from tests.text.test_thinking import BUDGETS, NATIVE, TASK, TOOLS, chat_of, questions, reference

USER = {"role": "user", "content": "Half of 8?"}


def request_of(messages=(USER,), **fields):
  return parse_request({"messages": list(messages), **fields})


def call(identity, text):
  function = {"name": "echo", "arguments": json.dumps({"text": text})}
  return {"id": identity, "type": "function", "function": function}


def action_of(chat, text, context=()):
  tokens = tuple(chat.encode(text))
  return Segment(tokens, Origin.POLICY, Segment(context, Origin.PROMPT), (-1.0,) * len(tokens))


def read(chat, syntax, text, stopped=True, **fields):
  return Renderer(chat, syntax).reply(request_of(**fields), action_of(chat, text), stopped)


def test_a_final_message_is_continued_on_request(chatml):
  renderer, messages = Renderer(chatml, "tags"), [USER, {"role": "assistant", "content": "It is"}]
  request = request_of(messages, continue_final_message=True, add_generation_prompt=False)
  assert renderer.prompt(request) == renderer.prompt(request_of()) + chatml.encode("It is")
  for fields in {"continue_final_message": True}, {"add_generation_prompt": False}:
    with pytest.raises(ApiError, match="continue_final_message"):
      request_of(**fields)


@pytest.mark.parametrize("syntax", TEMPLATE_FREE)
@pytest.mark.parametrize("model", ["chatml", "scratch"])
def test_a_conversation_has_the_tokens_of_the_same_episode_in_training(chatml, model, syntax):
  chat = chatml
  if model == "scratch":
    chat = scratch_chat(train_sentencepiece(["<echo> a </echo> <result> a"], 400, SCRATCH_SPECIALS))
  env, renderer = questions(syntax), Renderer(chat, syntax)
  (state, prompt), exchanges = env.reset(TASK), []
  for text in [env.write_call("echo", text="a"), "Hm.", env.write_call("echo", text="b"), "4"]:
    state, feedback = env.step(state, text, random.Random(0))
    exchanges.append((text, feedback))
  # In the fenced syntax a sampled call goes on to the stop string, which a client never sees.
  stops = ("```",) if syntax == "fenced" else env.stop_strings
  turns = tokenize(Conversation("", tuple(prompt), tuple(exchanges)), chat, BUDGETS, stops).turns
  assert len(turns) == 4

  messages = [{"role": "system", "content": HOW_TO_ANSWER}, USER]
  for turn, following in itertools.pairwise(turns):
    assert renderer.prompt(request_of(messages, tools=TOOLS)) == [*turn.action.parent.all_tokens()]
    said = renderer.reply(request_of(messages, tools=TOOLS), turn.action, True).message
    calls = [call(each["id"], each["arguments"]["text"]) for each in said.tool_calls]
    messages.append({"role": "assistant", "content": said.content, "tool_calls": calls})
    start = len(messages)
    messages += [{"role": "tool", "content": each.result} for each in turn.feedback.calls] or [
      {"role": "user", "content": turn.feedback.observation}
    ]
    closed, request = turn.action.tokens[-1] == chat.end_token, request_of(messages, tools=TOOLS)
    added = renderer.follow_up(request, start, turn.text, closed=closed)
    assert added == [*following.action.parent.tokens]
  assert renderer.prompt(request) == [*turns[-1].action.parent.all_tokens()]


@pytest.mark.parametrize("family", [name for name in NATIVE if name != "smollm3"])
def test_a_models_own_syntax_is_rendered_as_in_transformers(tmp_path, family):
  chat = chat_of(tmp_path, family)
  ids = ["abcdefgh1", "abcdefgh2"][: 1 if family == "llama3" else 2]
  said = {"role": "assistant", "content": "", "tool_calls": [call(x, x) for x in ids]}
  results = [{"role": "tool", "content": x, "tool_call_id": x} for x in ids]
  opening = [{"role": "system", "content": "Rules."}, USER]
  request = request_of([*opening, said, *reversed(results)], tools=TOOLS)
  tokens = Renderer(chat, resolve_syntax("auto", chat)).prompt(request)
  for each in said["tool_calls"]:
    each["function"]["arguments"] = json.loads(each["function"]["arguments"])
  expected = reference(tmp_path).apply_chat_template(
    [*opening, said, *results], tools=TOOLS, add_generation_prompt=True, return_dict=False
  )
  assert tokens == expected


def test_without_instructions_the_prompt_leaves_the_tools_out(chatml):
  prompt = Renderer(chatml, "tags", instructions=False).prompt(request_of(tools=TOOLS))
  assert prompt == Renderer(chatml, "tags").prompt(request_of())


def test_a_reply_that_results_would_continue_cannot_come_last(chatml):
  said = {"role": "assistant", "tool_calls": [call("1", "a")]}
  with pytest.raises(ApiError, match="cannot start or end with a reply"):
    Renderer(chatml, "tags").prompt(request_of([USER, said]))


@pytest.mark.parametrize("name", SYNTAXES)
def test_every_syntax_gives_reasoning_content_and_calls(chatml, name):
  syntax, content = SYNTAXES[name], "" if name == "llama" else "Wait é."
  arguments = [{"text": "é"}, {"text": "```", "times": 2}]
  text = syntax.write_reply(content, [syntax.write_call("echo", each) for each in arguments])
  reply = read(chatml, name, f"<think>\nWhy?\n</think>\n\n{text}", tools=TOOLS)
  said = reply.message
  assert (said.reasoning, said.content, reply.finish_reason) == ("Why?", content, "tool_calls")
  assert [(c["name"], c["arguments"]) for c in said.tool_calls] == [("echo", x) for x in arguments]
  assert len({each["id"] for each in said.tool_calls}) == 2
  assert read(chatml, name, text).message.content == text  # Without tools it is only text.
  assert (
    len(read(chatml, name, text, tools=TOOLS, parallel_tool_calls=False).message.tool_calls) == 1
  )


def test_a_malformed_call_stays_text_and_a_cut_reply_says_so(chatml):
  reply = read(chatml, "hermes", text := 'A <tool_call>{"name": "ec', stopped=False, tools=TOOLS)
  assert (reply.message.content, reply.message.tool_calls) == (text, ())
  assert (reply.finish_reason, reply.problem) == ("length", "<tool_call> is not closed")
  assert read(chatml, "tags", "<b>x</b>", tools=TOOLS).message.content == "<b>x</b>"


def test_a_clients_stop_string_is_cut_off_but_not_inside_a_thought(chatml):
  said = read(chatml, "tags", "<think>a END</think> b END c", stop="END").message
  assert (said.reasoning, said.content) == ("a END", "b ")
  renderer = Renderer(chatml, "tags", stop_strings=["="])
  stops = renderer.stop_strings(request_of(tools=TOOLS, stop=["END"]))
  assert stops == ("</echo>", "</answer>", "=", "END")


def test_a_thought_that_the_template_opened_is_reasoning(tmp_path):
  renderer = Renderer(chat := chat_of(tmp_path, "qwen3_thinking"), "hermes")
  action = action_of(chat, "Why?\n</think>\n\n4", tuple(renderer.prompt(request_of())))
  said = renderer.reply(request_of(), action, True).message
  assert (said.reasoning, said.content) == ("Why?", "4")


@pytest.mark.parametrize("name", SYNTAXES)
def test_an_unfinished_reply_only_ever_grows_into_the_finished_one(chatml, name):
  written = SYNTAXES[name].write_call("echo", {"text": "é"})
  words = [written, written[:5], *"<think> </think> <thi </ é 😀 END EN { a `".split(), " ", "\n"]
  renderer, rng, shown = Renderer(chatml, name), random.Random(0), 0
  for _ in range(150):
    request = request_of(tools=rng.choice([TOOLS, None]), stop=["END"])
    tokens = tuple(chatml.encode("".join(rng.choices(words, k=6))))
    last = renderer.reply(request, Segment(tokens, Origin.POLICY), True).message
    for count in reversed(range(len(tokens) + 1)):
      said = renderer.unfinished_reply(request, Segment(tokens[:count], Origin.POLICY)).message
      assert last.content.startswith(said.content) and last.reasoning.startswith(said.reasoning)
      last, shown = said, shown + bool(said.content)
  assert shown > 1000
