"""This module applies chat templates so that a conversation's tokens are only ever appended to."""

import dataclasses
import datetime
import functools
import itertools
import json
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NoReturn

import jinja2
import jinja2.sandbox

from agentrl_jax.core.errors import InputError
from agentrl_jax.core.images import IMAGE_MARK, Image, with_marks
from agentrl_jax.core.records import Message
from agentrl_jax.text import calls, thoughts
from agentrl_jax.text.image_formats import FixedSize, ImageFormat, with_tiles
from agentrl_jax.text.tokenizer import (
  CACHED_TEXTS,
  MAX_CACHED_CHARACTERS,
  SentencePieceTokenizer,
  Tokenizer,
  well_formed,
)

SCRATCH_SPECIALS = ("<|system|>", "<|user|>", "<|assistant|>", "<|end|>")
_SCRATCH_TEMPLATE = (
  "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}"
  "{% if m.role == 'assistant' %}<|end|>{% endif %}{% endfor %}"
  "{% if add_generation_prompt %}<|assistant|>{% endif %}"
)
# A model that sees gets each message's content as a list of texts and images.
_SCRATCH_PARTS = "{% for x in m.content %}{{ x.get('text', '<|image|>') }}{% endfor %}"
CANNOT_SEE = (
  "The conversation has an image, and the model reads only text. Set model.image_size=32 for a "
  "policy from scratch, or give a model that sees, such as HuggingFaceTB/SmolVLM-256M-Instruct."
)
# Well-formed text holds no surrogate, so these two marks cannot be forged.
_QUOTE = "\ud800"
_REPLY = "\ud801"
_TEMPLATE_DATE = datetime.datetime(2025, 1, 1)  # Pinned, or a resumed run would see other prompts.
# A policy writes these in its replies, so they are read as text even if they are special tokens.
_TAGS = ("think", "tool_call", "tool_response", "answer")
_MARKS = [f"<{slash}{tag}>" for tag in _TAGS for slash in ("", "/")]
_MARKS += ["[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"]
_TEXT_OF = {mark: mark for mark in _MARKS} | {"[THINK]": thoughts.OPEN, "[/THINK]": thoughts.CLOSE}
_HEADER_TOKENS = 32  # A thought that a header opens or closes is within this many of its end.
_CALL_ID = re.compile(r'(?:\}, "id": "|\[CALL_ID\])([A-Za-z0-9]{9})\b')


class ChatFormat:
  """A chat format turns messages into tokens, with a tokenizer and a Jinja chat template.

  `end_token` is the token that the template puts after an assistant's reply, and `end_tokens` holds
  every token that ends one. A special token's name inside a message is encoded as plain text,
  unless it marks a thought or a call. `pieces` has each token's text in a reply, with such marks.

  A model that sees has an `images` format. Make its segments with `context_segment`, which records
  where their images are.
  """

  images: ImageFormat | None = None

  def __init__(
    self,
    tokenizer: Tokenizer,
    template: str,
    variables: Mapping[str, str] | None = None,
    end_tokens: Iterable[int] = (),
    images: ImageFormat | None = None,
  ) -> None:
    self.tokenizer, self.template, self.images = tokenizer, template, images
    if images and images.placeholder not in tokenizer.specials:
      raise InputError(f"model.source: the tokenizer has no special token {images.placeholder}.")
    environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
      trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = _to_json
    environment.globals.update(
      variables or {}, raise_exception=_refuse, strftime_now=_TEMPLATE_DATE.strftime
    )
    try:
      # `generation` blocks only mark spans for transformers' masks.
      self._template = environment.from_string(
        re.sub(r"(\{%-?\s*)endgeneration\b", r"\1endif", template)
        .replace("{% generation ", "{% if true ")
        .replace("{%- generation ", "{%- if true ")
      )
    except jinja2.TemplateError as error:
      raise InputError(f"model.source: the chat template does not parse: {error}") from error
    self._special_names = list(tokenizer.specials)
    self._marks = {_TEXT_OF[name]: i for name, i in tokenizer.specials.items() if name in _TEXT_OF}
    self._mark = re.compile(f"({'|'.join(map(re.escape, self._marks)) or '(?!)'})")
    self.pieces = list(tokenizer.pieces)
    for text, token in self._marks.items():
      self.pieces[token] = text.encode()
    self.thinks = "think>" in template or "THINK]" in template  # The template knows of thoughts.
    longest_first = sorted(tokenizer.specials.keys() - _TEXT_OF, key=len, reverse=True)
    self._special = re.compile("|".join(map(re.escape, longest_first)) or "(?!)")

    # The first special token that the template writes after a reply is the end-of-turn token.
    after_reply = self._after_reply([Message("user", "?")])
    closer = self._special.search(after_reply)
    if closer is None:
      raise InputError(
        "model.source: the chat template puts no special token after a reply, so turns "
        "could not end. Use an instruction-tuned checkpoint."
      )
    self.end_token = tokenizer.specials[closer[0]]
    self.end_tokens = frozenset({self.end_token, *end_tokens})
    self._closer_length = closer.end()
    self._message = functools.lru_cache(512)(self._encode_message)  # Simulators repeat themselves.
    self._prompt = functools.lru_cache(CACHED_TEXTS)(self._encode_prompt)
    self._header = functools.lru_cache(CACHED_TEXTS)(self._read_header)

  def has_tokens_of(self, other: "ChatFormat") -> bool:
    """This says whether every token id stands for the same text in both formats."""
    return list(self.tokenizer.pieces) == list(other.tokenizer.pieces)

  def encode(self, reply: str) -> list[int]:
    """This returns the tokens with which the policy would write a reply."""
    if len(parts := self._mark.split(reply)) == 1:  # Texts and marks alternate.
      return self.tokenizer.encode(reply)
    encoded = ([self._marks[x]] if n % 2 else self.tokenizer.encode(x) for n, x in enumerate(parts))
    return [token for tokens in encoded for token in tokens]

  def decode(self, tokens: Iterable[int]) -> str:
    """This returns the text of a reply's tokens."""
    return b"".join([self.pieces[token] for token in tokens]).decode(errors="replace")

  def open_thought(self, context: Sequence[int]) -> str:
    """This returns the text with which a context's last tokens open a thought, or else ""."""
    return self._header(*context[:-_HEADER_TOKENS:-1])[0]

  def continuation(self, context: Sequence[int], reply: str) -> str:
    """This adapts a written reply to any thought that the template has put before it."""
    opened, closed = self._header(*context[:-_HEADER_TOKENS:-1])
    return thoughts.after_header(reply, opened, closed=closed)

  def _read_header(self, *backwards: int) -> tuple[str, bool]:
    """This reads the text after a context's last special token, given its tokens from the end.

    It returns the text that opens a thought there, if any, and whether a thought is closed there.
    """
    text = self.decode(reversed(list(itertools.takewhile(self.pieces.__getitem__, backwards))))
    found = re.search(rf"{thoughts.OPEN}\s*\Z", text)
    return found[0] if found else "", text.rstrip().endswith(thoughts.CLOSE)

  def prompt(self, messages: Sequence[Message]) -> list[int]:
    """This returns the tokens of the opening messages, followed by the assistant's header."""
    # Calls and tools are dicts, which may change while a cache holds them, and images are large.
    is_plain = not any(each.tools or each.tool_calls or each.images for each in messages)
    if is_plain and sum(len(m.content + m.reasoning) for m in messages) <= MAX_CACHED_CHARACTERS:
      return self._prompt(tuple(messages)).copy()
    return self._encode_prompt(messages)

  def _encode_prompt(self, messages: Sequence[Message]) -> list[int]:
    if any(message.tools for message in messages) and not re.search(r"\btools\b", self.template):
      raise InputError("A message has tools, but the chat template of model.source lists none.")
    return self._encode(self.render(messages), messages)

  def conversation(self, messages: Sequence[Message]) -> list[int]:
    """This returns the tokens of a whole conversation, without a header for a further reply."""
    return self._encode(self.render(messages, is_whole=True), messages)

  @functools.cached_property
  def closing(self) -> list[int]:
    """These are the tokens with which the template ends a conversation's last reply."""
    entries = self._entries([Message("user", "?"), Message("assistant", "")])
    entries[-1]["content"] = _REPLY
    markup = self._render(entries, (), is_whole=True).partition(_REPLY)[2]
    # Some tokenizers treat the start of a text specially, so encode it behind a special token.
    return self._encode(self._special_names[0] + markup)[1:] or [self.end_token]

  def follow_up(
    self,
    text: str,
    *,
    closed: bool,
    role: str = "user",
    reply: str = "",
    system: Message | None = None,
    images: Sequence[Image] = (),
  ) -> list[int]:
    """This returns the tokens after a reply: a user's message or tools' results, then the header.

    `closed` says that the policy ended its `reply` with an end token, which is then not repeated.
    The results repeat any ids of the reply's calls. The header may depend on the `system` message.
    """
    ids = tuple(_CALL_ID.findall(reply)) if role == "tool" else ()
    if images:
      tokens = self._encode_messages([Message(role, text, images=images)], ids, system)
      return [self.end_token] * (not closed) + tokens
    return [self.end_token] * (not closed) + self._message(text, role, ids, system)

  def inline(self, text: str, images: Sequence[Image] = ()) -> list[int]:
    """This returns the tokens of an observation that continues the policy's own message."""
    if not images:
      return self.tokenizer.encode(text)
    first, *later = map(self.tokenizer.encode, with_marks(text, len(images)).split(IMAGE_MARK))
    for image, tokens in zip(images, later, strict=True):
      first += self._encode(self._sight.marker, [Message("user", "", images=[image])]) + tokens
    return first

  @property
  def _sight(self) -> ImageFormat:
    if not self.images:
      raise InputError(CANNOT_SEE)
    return self.images

  def follow_ups(
    self, messages: Sequence[Message], closed: bool, reply: str, system: Message | None
  ) -> list[int]:
    """This is `follow_up` for any number of messages."""
    tokens = self._encode_messages(messages, _CALL_ID.findall(reply), system)
    return [self.end_token] * (not closed) + tokens

  def _encode_message(
    self, text: str, role: str, ids: tuple[str, ...], system: Message | None
  ) -> list[int]:
    return self._encode_messages([Message(role, text)], ids, system)

  def _encode_messages(
    self, messages: Sequence[Message], ids: Sequence[str], system: Message | None
  ) -> list[int]:
    markup = self._after_reply(messages, ids, system)
    # Some tokenizers treat the start of a text specially, so encode it behind a special token.
    return self._encode(self._special_names[0] + markup[self._closer_length :], messages)[1:]

  def _after_reply(
    self, messages: Sequence[Message], ids: Sequence[str] = (), system: Message | None = None
  ) -> str:
    # The history is a placeholder, because templates may rewrite replies. Qwen3's drops reasoning.
    history = [*filter(None, [system]), Message("user", "?"), Message("assistant", "")]
    entries = self._entries([*history, *messages], ids)
    entries[len(history) - 1]["content"] = _REPLY
    _, found, markup = self._render(entries, system.tools if system else ()).partition(_REPLY)
    if not found:
      raise InputError("model.source: the chat template leaves out earlier replies.")
    # Mistral's template moves the system message to the newest user's, but it has been shown.
    is_repeated = system and system.content in markup
    return self._after_reply(messages, ids) if is_repeated else markup

  def render(self, messages: Sequence[Message], *, is_whole: bool = False) -> str:
    """This returns the template's text, which ends in the assistant's header unless `is_whole`."""
    shown = [each for each in messages if each.content or each.images or not each.tools]
    schemas = [schema for each in messages for schema in each.tools]
    return self._render(self._entries(shown), schemas, is_whole=is_whole)

  def _entries(self, messages: Sequence[Message], ids: Sequence[str] = ()) -> list[dict[str, Any]]:
    """This puts messages in the form that templates read. `ids` are those of the first results."""
    entries, answered = list[dict[str, Any]](), 0
    if self.images:
      messages = [_with_text(x, with_marks(x.content, len(x.images))) for x in messages]
    for message in itertools.chain.from_iterable(map(_one_result_each, messages)):
      entry: dict[str, Any] = {"role": message.role, "content": message.content}
      if message.reasoning:
        entry["reasoning_content"] = message.reasoning
      made = [{"name": c["name"], "arguments": c.get("arguments", {})} for c in message.tool_calls]
      if made and "tool_calls" in self.template:
        ids = [c.get("id") or calls.call_id(n) for n, c in enumerate(message.tool_calls)]
        pairs = zip(ids, made, strict=True)
        entry["tool_calls"] = [{"type": "function", "id": i, "function": f} for i, f in pairs]
      elif made:  # SmolLM3's template, for one, expects calls as part of the content.
        hermes = calls.SYNTAXES["hermes"]
        written = [hermes.write_call(call["name"], call["arguments"]) for call in made]
        entry["content"] = hermes.write_reply(message.content, written)
      if message.role == "tool":
        entry["tool_call_id"] = ids[answered] if answered < len(ids) else calls.call_id(answered)
      answered = answered + 1 if message.role == "tool" else 0
      entries.append(self._quote(entry))
    return entries

  def _render(
    self, entries: list[dict[str, Any]], schemas: Sequence[calls.Schema], *, is_whole: bool = False
  ) -> str:
    tools = [x if "function" in x else {"type": "function", "function": x} for x in schemas]
    if self.images:
      entries = [entry | {"content": _parts(entry["content"])} for entry in entries]
    try:
      return self._template.render(
        messages=entries, tools=self._quote(tools) or None, add_generation_prompt=not is_whole
      )
    except (jinja2.TemplateError, TypeError) as error:
      _refuse(str(error))

  def _quote(self, value: Any) -> Any:
    """This hides special tokens' names from `encode_markup`, so that they stay plain text."""
    if isinstance(value, Mapping):
      return {self._quote(key): self._quote(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
      return list(map(self._quote, value))
    if not isinstance(value, str):
      return value
    return self._special.sub(
      lambda match: f"{_QUOTE}{self._special_names.index(match[0])}{_QUOTE}", well_formed(value)
    )

  def _encode(self, markup: str, shown: Sequence[Message] = ()) -> list[int]:
    """This encodes markup that has a marker for each image of the messages that it has `shown`."""
    if images := [image for message in shown for image in message.images]:
      form = self._sight
      first, *later = markup.split(form.marker)
      if len(later) != len(images):
        _refuse(f"it shows {len(later)} of its {len(images)} image(s). Put them in user messages.")
      markup = first + "".join(form.markup(x) + text for x, text in zip(images, later, strict=True))
      placeholder = self.tokenizer.specials[form.placeholder]
      return with_tiles(self._encode(markup), placeholder, images, form)
    tokens = []
    for index, part in enumerate(markup.split(_QUOTE)):
      if index % 2:
        tokens += self.tokenizer.encode(self._special_names[int(part)])
      else:
        tokens += self.tokenizer.encode_markup(part)
    return tokens


def scratch_specials(*, sees: bool) -> tuple[str, ...]:
  """This lists the special tokens of a policy that is trained from scratch."""
  return SCRATCH_SPECIALS + (FixedSize.placeholder, FixedSize.closing) * sees


def scratch_chat(sentencepiece_model: bytes, images: FixedSize | None = None) -> ChatFormat:
  """This returns the chat format of a policy trained from scratch, with one token for each role."""
  content = "{{ m.content }}"
  template = _SCRATCH_TEMPLATE.replace(content, _SCRATCH_PARTS if images else content)
  return ChatFormat(SentencePieceTokenizer(sentencepiece_model), template, images=images)


def with_variables(template: str, variables: Mapping[str, Any]) -> str:
  """This returns a template in which the variables are defaults, so that an export keeps them."""
  for name, value in variables.items():
    if not name.isidentifier() or not re.search(rf"\b{name}\b", template):
      raise InputError(
        f"model.template_variables: the model's chat template has no variable {name!r}, so it "
        "would have no effect. Check its spelling, or leave it out."
      )
    if isinstance(value, str) and value.lower() in ("true", "false"):
      raise InputError(f"model.template_variables: write {name} as {value.title()}, unquoted.")
  line = "{{% set {0} = {0} if {0} is defined else {1!r} %}}"
  return (
    "".join(line.format(*pair) for pair in variables.items()) + "\n" * bool(variables) + template
  )


def _with_text(message: Message, content: str) -> Message:
  return message if content == message.content else dataclasses.replace(message, content=content)


def _parts(content: str) -> list[dict[str, str]]:
  """This splits a text at its images' marks, into the parts that a template reads."""
  first, *later = ({"type": "text", "text": text} for text in content.split(IMAGE_MARK))
  parts = [first, *(part for text in later for part in ({"type": "image"}, text))]
  return [part for part in parts if part.get("text") != ""] or [first]


def _one_result_each(message: Message) -> list[Message]:
  if message.role != "tool":
    return [message]
  return [Message("tool", text) for text in message.content.split(calls.RESULT_SEPARATOR)]


def _to_json(value: Any, **options: Any) -> str:
  """This is transformers' `tojson` filter. Jinja's own escapes HTML and sorts keys."""
  return json.dumps(value, **{"ensure_ascii": False, **options})


def _refuse(message: str) -> NoReturn:
  raise InputError(f"The model's chat template refuses this conversation: {message}")
