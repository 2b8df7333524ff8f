"""This module puts SentencePiece and Hugging Face tokenizers behind one interface."""

import abc
import functools
import io
import json
import re
from collections.abc import Callable, Iterable, Mapping, Sequence

import sentencepiece
import tokenizers

_SURROGATE = re.compile("[\ud800-\udfff]")
CACHED_TEXTS, MAX_CACHED_CHARACTERS = 1024, 1024  # These bound each cache of encoded texts.
_BYTE_PIECE = re.compile(r"<0x([0-9A-F]{2})>")


class Tokenizer(abc.ABC):
  """A tokenizer converts between text and token ids, and knows the bytes of each token."""

  pieces: Sequence[bytes]  # [vocabulary], the text of each id; empty for special tokens.
  specials: Mapping[str, int]  # The id of each special token, by name.

  @abc.abstractmethod
  def encode(self, text: str) -> list[int]:
    """This encodes plain text for the middle of a sequence. It never gives a special token."""

  @abc.abstractmethod
  def encode_markup(self, text: str) -> list[int]:
    """This encodes a chat template's output, in which special tokens' names become their ids."""

  @abc.abstractmethod
  def to_json(self) -> str:
    """This returns the same tokenizer as the text of a Hugging Face tokenizer.json."""

  def decode(self, tokens: Iterable[int]) -> str:
    """This returns the tokens' text, leaving out special tokens and replacing invalid UTF-8."""
    return b"".join(self.pieces[token] for token in tokens).decode(errors="replace")


class SentencePieceTokenizer(Tokenizer):
  """This tokenizer wraps a serialized SentencePiece model, as `train_sentencepiece` makes."""

  def __init__(self, model: bytes) -> None:
    self._processor = processor = sentencepiece.SentencePieceProcessor(model_proto=model)
    names = [processor.id_to_piece(i) for i in range(processor.vocab_size())]
    self.specials = {
      name: i for i, name in enumerate(names) if processor.is_control(i) or processor.is_unknown(i)
    }
    self.pieces = [b"" if name in self.specials else _metaspace_bytes(name) for name in names]
    self._special = re.compile(f"({'|'.join(map(re.escape, self.specials))})")
    self._encode = _cached(lambda text: processor.encode(well_formed(text)))

  def encode(self, text: str) -> list[int]:
    return self._encode(text)

  def encode_markup(self, text: str) -> list[int]:
    tokens = []
    for part in filter(None, self._special.split(text)):
      tokens += [self.specials[part]] if part in self.specials else self.encode(part)
    return tokens

  def to_json(self) -> str:
    processor = self._processor
    ids = {processor.id_to_piece(i): i for i in range(processor.vocab_size())}
    words = {name for name in ids if name not in self.specials and not _BYTE_PIECE.fullmatch(name)}
    # SentencePiece joins any two pieces that make a third, and prefers the lowest id.
    splits = ((word[:n], word[n:]) for word in ids if word in words for n in range(1, len(word)))
    merges = [pair for pair in splits if words.issuperset(pair)]
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(ids, merges, byte_fallback=True))
    tokenizer.normalizer = tokenizers.normalizers.Replace(" ", "\u2581")
    decoders = tokenizers.decoders
    steps = [decoders.Replace("\u2581", " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence(steps)
    tokenizer.add_special_tokens(list(self.specials))
    return tokenizer.to_str()


def train_sentencepiece(texts: Iterable[str], max_size: int, specials: Sequence[str]) -> bytes:
  """This trains a SentencePiece BPE model on the texts, and returns it serialized.

  The model merges up to whole words, splits digits and can encode any byte.
  """
  model = io.BytesIO()
  sentencepiece.SentencePieceTrainer.train(
    sentence_iterator=(line for text in texts for line in well_formed(text).splitlines()),
    model_writer=model,
    model_type="bpe",
    vocab_size=max_size,
    hard_vocab_limit=False,
    control_symbols=list(specials),
    bos_id=-1,
    eos_id=-1,
    byte_fallback=True,
    split_digits=True,
    split_by_unicode_script=False,  # So that a tag such as <search> can be one token.
    normalization_rule_name="identity",
    remove_extra_whitespaces=False,
    add_dummy_prefix=False,
    max_sentence_length=1 << 16,
    num_threads=1,
    minloglevel=2,
  )
  return model.getvalue()


class HuggingFaceTokenizer(Tokenizer):
  """This tokenizer wraps the text of a Hugging Face tokenizer.json."""

  def __init__(self, tokenizer_json: str) -> None:
    self._markup = tokenizers.Tokenizer.from_str(tokenizer_json)
    self._markup.no_truncation()
    self._markup.no_padding()
    self._plain = tokenizers.Tokenizer.from_str(self._markup.to_str())
    self._plain.encode_special_tokens = True

    added = self._markup.get_added_tokens_decoder()
    self.specials = {token.content: i for i, token in added.items() if token.special}
    byte_level = '"ByteLevel"' in json.dumps(json.loads(tokenizer_json).get("decoder"))
    to_bytes = _byte_level_bytes if byte_level else _metaspace_bytes
    pieces = {i: to_bytes(name) for name, i in self._markup.get_vocab(False).items()}
    added_bytes = str.encode if byte_level else _metaspace_bytes  # Gemma adds runs of spaces.
    pieces |= {
      i: b"" if token.special else added_bytes(token.content) for i, token in added.items()
    }
    self.pieces = [pieces.get(i, b"") for i in range(max(pieces) + 1)]

    # Llama 2's tokenizer puts a space before any text. A newline in front absorbs it.
    anchor = "\n" if self.decode(self._encode_plain("a")) == " a" else ""
    skipped = len(self._encode_plain(anchor))
    self._encode = _cached(lambda text: self._encode_plain(anchor + text)[skipped:])

  def _encode_plain(self, text: str) -> list[int]:
    return self._plain.encode(well_formed(text), add_special_tokens=False).ids

  def encode(self, text: str) -> list[int]:
    return self._encode(text)

  def encode_markup(self, text: str) -> list[int]:
    return self._markup.encode(well_formed(text), add_special_tokens=False).ids

  def to_json(self) -> str:
    return self._markup.to_str()


def _cached(encode: Callable[[str], list[int]]) -> Callable[[str], list[int]]:
  """This keeps the tokens of the latest short texts, since observations and prompts recur."""
  kept = functools.lru_cache(CACHED_TEXTS)(encode)
  return lambda text: encode(text) if len(text) > MAX_CACHED_CHARACTERS else kept(text).copy()


def well_formed(text: str) -> str:
  """This replaces lone surrogates, which UTF-8 cannot encode, with U+FFFD."""
  return _SURROGATE.sub("\ufffd", text)


def _metaspace_bytes(piece: str) -> bytes:
  byte = _BYTE_PIECE.fullmatch(piece)
  return bytes.fromhex(byte[1]) if byte else piece.replace("\u2581", " ").encode()


# Byte-level BPE writes printable bytes as themselves and the others as U+0100 onwards.
_UNPRINTABLE = [*range(33), *range(127, 161), 173]
_FROM_BYTE_LEVEL = {256 + rank: byte for rank, byte in enumerate(_UNPRINTABLE)}


def _byte_level_bytes(piece: str) -> bytes:
  return piece.translate(_FROM_BYTE_LEVEL).encode("latin-1", errors="replace")
