"""This module compares the points and boxes that a policy gives with their targets."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

GROUNDING = "grounding"


class Region(NamedTuple):
  """A region is a labelled point or box, in fractions of the image from its top left.

  For an action on a screen, the label is its type, and it may have a text in place of a place.
  """

  label: str
  coordinates: tuple[float, ...] = ()  # These are x and y, or left, top, right and bottom.
  text: str = ""

  @property
  def box(self) -> tuple[float, ...]:
    """These are its left, top, right and bottom edges. A point's enclose nothing."""
    return (self.coordinates * 2)[:4] or (0.0,) * 4

  @property
  def area(self) -> float:
    """This is the share of the image that it covers."""
    left, top, right, bottom = self.box
    return max(right - left, 0) * max(bottom - top, 0)

  def holds(self, other: "Region", *, strictly: bool = False) -> bool:
    """This says whether the other's centre is in this box. Unless `strictly`, the edges count."""
    (left, top, right, bottom), theirs = self.box, other.box
    x, y = (theirs[0] + theirs[2]) / 2, (theirs[1] + theirs[3]) / 2
    margin = min(x - left, right - x, y - top, bottom - y)
    return bool(other.coordinates) and (margin > 0 if strictly else margin >= 0)

  def iou(self, other: "Region") -> float:
    """This returns the area of two boxes' intersection over that of their union."""
    pairs = list(zip(self.box, other.box, strict=True))
    shared = Region("", (*map(max, pairs[:2]), *map(min, pairs[2:]))).area
    return shared / (self.area + other.area - shared) if shared else 0.0


class Grounding(NamedTuple):
  """This is what the grounding rewards know of an episode."""

  targets: Sequence[Region]
  guesses: Sequence[Region]  # There are none if the reply could not be read.
  weight: float = 1.0  # GUI-G1 weights the task by this.

  @classmethod
  def of(cls, info: Mapping[str, Any]) -> "Grounding | None":
    """This reads a result of `grounding_info`, and returns None for any other `info`."""
    if GROUNDING not in info:
      return None
    *lists, weight = info[GROUNDING]
    targets, guesses = ([Region(x, tuple(xy), text) for x, xy, text in each] for each in lists)
    return cls(targets, guesses, weight)

  def matched_iou(self, threshold: float = 0.0) -> float:
    """This pairs guesses with targets greedily by IoU, and returns the mean over the longer list.

    A pair counts only if its labels agree and its IoU reaches the threshold.
    """
    pairs = (
      (x.iou(y), i, j) for i, x in enumerate(self.targets) for j, y in enumerate(self.guesses)
    )
    total, targets, guesses = 0.0, set(), set()
    for iou, i, j in sorted(pairs, key=lambda pair: -pair[0]):
      if i not in targets and j not in guesses:
        targets.add(i)
        guesses.add(j)
        total += iou * (iou >= threshold and self.targets[i].label == self.guesses[j].label)
    return total / max(len(self.targets), len(self.guesses), 1)


def grounding_info(
  targets: Sequence[Region], guesses: Sequence[Region], weight: float = 1.0
) -> dict[str, Any]:
  """This returns the last turn's `Feedback.info` from which the grounding rewards are computed.

  If boxes were guessed, it also has their `iou`, and the first one's `area_ratio` to its target.
  """
  info: dict[str, Any] = {GROUNDING: [list(targets), list(guesses), weight]}
  if any(len(guess.coordinates) == 4 for guess in guesses) and targets and targets[0].area:
    info |= {"iou": Grounding(targets, guesses).matched_iou()}
    info |= {"area_ratio": guesses[0].area / targets[0].area}
  return info
