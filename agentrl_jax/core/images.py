"""This module defines `Image`, and reads one from an array, a Pillow image or a file's bytes."""

import base64
import contextlib
import dataclasses
import functools
import hashlib
import io
import re
import weakref
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import PIL.Image
import PIL.ImageOps

MAX_PIXELS = 1 << 25  # That is 8192 by 4096, and takes 100 MB when it is decoded.
MAX_FILE_BYTES = 1 << 27
FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF")
IMAGE_MARK = "\ufffc"  # Unicode's object replacement character marks an image's place in a text.


@dataclasses.dataclass(frozen=True)
class Image:
  """An image is RGB pixels with their hash. Make one with `Image.of` or `Image.decode`.

  Two images are equal if their sizes and pixels are, and a process holds only one copy of them.
  """

  sha256: str
  pixels: np.ndarray = dataclasses.field(compare=False, repr=False)  # [H, W, 3] uint8, read-only.

  @classmethod
  def of(cls, source: Any) -> "Image":
    """This copies a Pillow image, or a uint8 array [H, W], [H, W, 3] or [H, W, 4], as it looks.

    Transparency is laid over white, and a photograph is turned upright by its EXIF tag.
    """
    if isinstance(source, Image):
      return source
    if isinstance(source, ImageFile):
      return source.open()
    pixels = _pixels_of(source) if isinstance(source, PIL.Image.Image) else _checked(source)
    digest = hashlib.sha256(b"%d %d " % pixels.shape[:2] + pixels.tobytes()).hexdigest()
    pixels.flags.writeable = False
    return _HELD.setdefault(digest, Image(digest, pixels))

  @classmethod
  def decode(cls, content: bytes) -> "Image":
    """This reads the bytes of an image file, or of an animation's first frame.

    It raises `ValueError` for a broken file, and for one of over `MAX_PIXELS` before decoding it.
    """
    with _opened(content) as image:
      return cls.of(image)

  @property
  def height(self) -> int:
    """This is the number of rows of pixels."""
    return self.pixels.shape[0]

  @property
  def width(self) -> int:
    """This is the number of columns of pixels."""
    return self.pixels.shape[1]

  def to_pillow(self) -> PIL.Image.Image:
    """This returns a copy that Pillow can crop, draw on or show."""
    return PIL.Image.fromarray(self.pixels)

  def to_png(self) -> bytes:
    """This returns the bytes of a PNG file, which `decode` turns back into an equal image."""
    self.to_pillow().save(file := io.BytesIO(), "PNG", compress_level=3)
    return file.getvalue()


_HELD = weakref.WeakValueDictionary[str, Image]()


@dataclasses.dataclass(frozen=True)
class ImageFile:
  """An image file is an image of a data set, which is decoded only while it is in use.

  It may be given wherever an image is taken.
  """

  sha256: str  # This is the hash of the file's bytes.
  source: bytes | Path = dataclasses.field(compare=False, repr=False)

  @classmethod
  def checked(cls, source: bytes | Path) -> "ImageFile":
    """This raises `ValueError` for a file that is missing, broken or too large."""
    with _opened(content := _read(source), source) as image:
      _check_size(image.height, image.width)
      image.draft(None, (1, 1))  # A JPEG is read whole at an eighth of its size.
      _pixels_of(image)
    return cls(hashlib.sha256(content).hexdigest(), source)

  @functools.lru_cache(64)  # noqa: B019
  def open(self) -> Image:
    """This decodes the image. The episodes of a group share the result."""
    if hashlib.sha256(content := _read(self.source)).hexdigest() != self.sha256:
      raise ValueError(f"{self.source!s} has changed since the run read it")
    return Image.decode(content)

  def __str__(self) -> str:
    return f"{len(self.source)} bytes" if isinstance(self.source, bytes) else str(self.source)


def _read(source: bytes | Path) -> bytes:
  if isinstance(source, bytes):
    return source
  try:
    if not source.is_file():
      raise ValueError(
        f"there is no image file {source!s:.200}. A path starts from its data file's folder"
      )
    if source.stat().st_size > MAX_FILE_BYTES:
      raise ValueError(f"{source} is larger than {MAX_FILE_BYTES >> 20} MiB. Scale it down")
    return source.read_bytes()
  except OSError as error:
    raise ValueError(f"cannot read the image {source!s:.200} ({error.strerror})") from error


@contextlib.contextmanager
def _opened(content: bytes, source: object = None) -> Iterator[PIL.Image.Image]:
  """This reads a file's header, and turns Pillow's errors, also in decoding, into `ValueError`."""
  name = source if isinstance(source, Path) else "the image"
  try:
    yield PIL.Image.open(io.BytesIO(content), formats=FORMATS)
  except PIL.UnidentifiedImageError:
    raise ValueError(f"{name} is none of {', '.join(FORMATS)}. Convert it") from None
  except PIL.Image.DecompressionBombError:
    raise ValueError(f"{name} has over {MAX_PIXELS:,} pixels. Scale it down") from None
  except (OSError, SyntaxError, EOFError) as error:
    raise ValueError(f"{name} is broken ({error}). Save it again") from error


def stored_name(sha256: str) -> str:
  """This returns where a run's directory keeps an image."""
  if not re.fullmatch("[0-9a-f]{64}", str(sha256)):
    raise ValueError(f"{sha256!r:.80} is not an image's hash")
  return f"images/{sha256}.png"


def stored_image(workdir: Path, sha256: str) -> Image:
  """This reads an image of a run's transcripts, and raises `ValueError` if it cannot."""
  return Image.decode(_read(workdir / stored_name(sha256)))


def bytes_of_data_url(url: str) -> bytes:
  """This returns the file in a URL such as data:image/png;base64,..., or raises `ValueError`."""
  header, _, text = url.partition(",")
  if not (header.startswith("data:") and header.endswith(";base64")):
    raise ValueError("an image must be inline, as data:image/png;base64,... Nothing is fetched")
  return base64.b64decode("".join(text.split()), validate=True)


def data_url(image: Image) -> str:
  """This returns an image as a URL that holds its PNG file."""
  return f"data:image/png;base64,{base64.b64encode(image.to_png()).decode()}"


class Tile(NamedTuple):
  """A tile is what a vision encoder reads at once. Most models take a whole image as one."""

  image: Image
  number: int = 0


class Media(NamedTuple):
  """This says that a run of a segment's tokens are placeholders, which a tile's features fill."""

  tile: Tile
  start: int
  length: int


def is_image(value: Any) -> bool:
  """This says whether a value is an image of ours or Pillow's, or a uint8 array of colours."""
  if isinstance(value, np.ndarray):
    return value.dtype == np.uint8 and value.ndim == 3 and value.shape[2] in (3, 4)
  return isinstance(value, Image | ImageFile | PIL.Image.Image)


def as_images(sources: Iterable[Any], name: str) -> tuple[Image, ...]:
  """This converts what a user gave for the field `name`, and raises `TypeError` if it cannot."""
  if not isinstance(sources, list | tuple):
    raise TypeError(f"{name} must be a list of images, even for one, not {sources!r:.80}")
  return tuple(map(Image.of, sources))


def with_marks(text: str, count: int) -> str:
  """This returns a text with exactly one mark for each of `count` images.

  Images that have no mark come before the text, and a mark that has no image becomes U+FFFD.
  """
  *marked, rest = text.split(IMAGE_MARK, count)
  pieces = [""] * (count - len(marked)) + marked
  return IMAGE_MARK.join([*pieces, rest.replace(IMAGE_MARK, "\ufffd")])


def _check_size(height: int, width: int) -> None:
  if not 0 < height * width <= MAX_PIXELS:
    raise ValueError(
      f"the image is {width} by {height}, and may have 1 to {MAX_PIXELS:,} pixels. Scale it"
    )


def _checked(source: Any) -> np.ndarray:
  """This copies an array as [H, W, 3]."""
  array = np.asarray(source) if hasattr(source, "__array__") else None
  if array is None:
    raise TypeError(f"an image must be a Pillow image or an array, not {source!r:.80}")
  if array.dtype != np.uint8 or array.ndim < 2 or array.shape[2:] not in ((), (1,), (3,), (4,)):
    raise TypeError(
      "an image's array must be uint8 from 0 to 255, and [height, width] or [height, width, 3 or "
      f"4], not {array.dtype} {list(array.shape)}. Convert 0 to 1 with (255 * x).astype(np.uint8)"
    )
  _check_size(*array.shape[:2])
  if array.shape[2:] == (3,):
    return np.array(array, order="C")
  return _pixels_of(PIL.Image.fromarray(array[..., 0] if array.shape[2:] == (1,) else array))


def _pixels_of(image: PIL.Image.Image) -> np.ndarray:
  _check_size(image.height, image.width)
  image = PIL.ImageOps.exif_transpose(image)
  if image.mode.startswith("I;16"):  # Pillow would clip these at 255, and not scale them.
    image = PIL.Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
  if image.mode in ("I", "F"):
    raise ValueError("the image has 32-bit pixels, whose range is unknown. Convert it to 8 bits")
  if image.has_transparency_data:
    white = PIL.Image.new("RGBA", image.size, "white")
    image = PIL.Image.alpha_composite(white, image.convert("RGBA"))
  return np.array(image.convert("RGB"))
