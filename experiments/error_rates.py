"""This simulates how often the rule for comparisons errs: python -m experiments.error_rates

Each cell has the rule's rate, and in brackets that of Student's bounds without the guard.
"""

import functools
import json
from collections.abc import Callable
from pathlib import Path

import numpy as np
from scipy import special

from agentrl_jax.analysis.results import up_to_date
from agentrl_jax.analysis.tables import Table
from agentrl_jax.analysis.verdicts import ERROR_RATE, POWER, Outcome, Rule

SEEDS, TRIALS = (5, 10, 20, 30), 20_000
Draw = Callable[[np.random.Generator, tuple[int, int]], np.ndarray]  # Gains [trials, seeds].


def collapses(share: float) -> Draw:
  """These gains have a mean of 0 and a spread of 0.05, but a share of the seeds loses 0.4 more."""
  return lambda rng, shape: rng.normal(0, 0.05, shape) - 0.4 * ((rng.random(shape) < share) - share)


def recorded(rng: np.random.Generator, shape: tuple[int, int]) -> np.ndarray:
  """Each trial resamples the centred gains of one bundled comparison, or those of its reverse."""
  pools = [sign * (gains - gains.mean()) for gains in _recorded_gains() for sign in (1, -1)]
  return np.concatenate([rng.choice(pool, (shape[0] // len(pools), shape[1])) for pool in pools])


@functools.cache
def _recorded_gains() -> list[np.ndarray]:
  paths = sorted(Path(__file__).parent.glob("results/*.json"))
  studies = (up_to_date(json.loads(path.read_bytes())) for path in paths)
  return [np.array(c["gains"]) for x in studies for c in x["comparisons"] if None not in c["gains"]]


def detectable(rng: np.random.Generator, shape: tuple[int, int]) -> np.ndarray:
  """These normal gains have the mean at which Student's bounds have a power of 80%."""
  freedom = shape[1] - 1
  shift = special.nctdtrinc(freedom, 1 - POWER, special.stdtrit(freedom, 1 - ERROR_RATE))
  return rng.normal(shift / shape[1] ** 0.5, 1, shape)


GAINS: dict[str, Draw] = {
  "Normal": lambda rng, shape: rng.normal(size=shape),
  "The bundled studies' own, centred": recorded,
  "Exponential losses": lambda rng, shape: 1 - rng.exponential(size=shape),
  "Log-normal losses": lambda rng, shape: np.exp(0.5) - rng.lognormal(size=shape),
  **{f"{share:.0%} of runs collapse": collapses(share) for share in (0.05, 0.1, 0.2)},
  "Normal, with a true gain": detectable,
}


def rates(draw: Draw, seeds: int, comparisons: int = 1) -> list[float]:
  """This returns the share of studies with a `better` comparison, with the guard and without."""
  gains = draw(np.random.default_rng(seeds), (TRIALS, seeds))
  rules = (Rule(ERROR_RATE / comparisons, guarded=guarded) for guarded in (True, False))
  each = (np.mean(rule.outcomes(rule.bounds(gains)) == Outcome.BETTER) for rule in rules)
  return [float(1 - (1 - rate) ** comparisons) for rate in each]  # They are independent.


def table() -> Table:
  """This returns the rates for each kind of gains and each number of seeds."""
  cases = [(name, draw, 1) for name, draw in GAINS.items()]
  cases[-1:-1] = [(f"{n}, in 4 comparisons", GAINS[n], 4) for n in ("Normal", "Exponential losses")]
  rows = [
    [name, *("{:.1%} ({:.1%})".format(*rates(draw, seeds, count)) for seeds in SEEDS)]
    for name, draw, count in cases
  ]
  return Table(["Gains", *(f"{seeds} seeds" for seeds in SEEDS)], rows)


if __name__ == "__main__":
  print(table().text())
