"""This module chooses the transcripts that a report shows."""

import base64
import contextlib
import dataclasses
import functools
import io
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from agentrl_jax.analysis.runs import Run
from agentrl_jax.core.images import Image, stored_image
from agentrl_jax.text.terminal import message_text

_THUMBNAIL = 384  # A report scales an image down to this many pixels along a side.


@dataclasses.dataclass(frozen=True)
class Sample:
  """A sample holds the logged episodes of one step, which a report shows under one title."""

  title: str
  episodes: Sequence[dict[str, Any]]
  workdir: Path | None = None  # It holds their images.

  @functools.cached_property
  def images(self) -> dict[str, str]:
    """This has a small copy of each image that the episodes show, in base64, by its hash."""
    sides = (side for each in self.episodes for side in (each, *each.get("sides", ())))
    turns = (turn for side in sides for turn in side["turns"])
    found = {}
    for name in {x: 0 for t in turns for x in (*t.get("input_images", ()), *t.get("images", ()))}:
      with contextlib.suppress(ValueError):  # The page marks an image whose file is missing.
        found[name] = _thumbnail(stored_image(self.workdir or Path(), name))
    return found

  @functools.cached_property
  def largest_advantages(self) -> list[float]:
    """This gives each episode's largest absolute advantage.

    The page opens the episode with the largest one, and scales its colours to it.
    """
    turns = (episode["turns"] for episode in self.episodes)
    return [max((abs(a) for turn in own for a in turn["advantages"]), default=0) for own in turns]

  @functools.cached_property
  def largest_score(self) -> float:
    """This is the largest absolute PRM score of a turn. The page scales its colours to it."""
    turns = (turn for episode in self.episodes for turn in episode["turns"])
    return max((abs(turn.get("score") or 0) for turn in turns), default=0)


def _thumbnail(image: Image) -> str:
  (small := image.to_pillow()).thumbnail((_THUMBNAIL, _THUMBNAIL))
  small.save(file := io.BytesIO(), "WEBP", lossless=max(small.size) <= 128)
  return base64.b64encode(file.getvalue()).decode()


def shown_before(side: dict[str, Any], index: int) -> str | None:
  """This returns what a script or another model was shown before a turn of its side of a match.

  It is None for a turn whose input was recorded as tokens.
  """
  if "agent" not in side or side["turns"][index]["input_text"]:
    return None
  last = side["turns"][index - 1] if index else {"observation": "", "context": side["prompt"]}
  return "\n".join(map(message_text, last["context"])) if last["context"] else last["observation"]


def samples_of(run: Run, name: str = "") -> list[Sample]:
  """This returns a run's last and first logged episodes, from evaluation and from training.

  A `name` means that the run is shown beside others, so only the last of each are returned.
  """
  samples = []
  for split, label in (("eval", "held out"), ("train", "training")):
    steps = run.transcript_steps(split)
    for step in dict.fromkeys(steps[-1:] + ([] if name else steps[:1])):
      title = f"{name}: " * bool(name) + f"{label}, step {step}"
      samples.append(Sample(title, run.transcripts(split, step)[: 8 if name else 16], run.path))
  return samples
