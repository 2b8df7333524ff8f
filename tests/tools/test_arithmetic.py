import random

import pytest

from agentrl_jax.tools import calculator


@pytest.mark.parametrize(
  ("expression", "result"),
  [
    ("48/2", "24"),
    ("0.1 + 0.2", "0.3"),
    ("1/3", "0.3333333333"),
    ("-2**2", "-4"),
    ("2^10", "1024"),
    ("2**-2", "0.25"),
    ("9**.5", "3"),
    ("$1,200 \u00d7 05", "6000"),
    ("7//2 + 7%4\n", "6"),
    ("1e-9/4", "0.00000000025"),
    ("10**20 + 0.5", "100000000000000000000.5"),
    ("1000*1.05**360", "42476396408.68"),
  ],
)
def test_results(expression, result):
  assert calculator(expression) == result


@pytest.mark.parametrize(
  ("expression", "problem"),
  [
    ("1/0", "division by zero"),
    ("9**9**9**9", "too large"),
    ("1e999*1e999", "too large"),
    ("(-8)**.5", "no real root"),
    ("abs(1)", "use only numbers"),
    ("'1'", "use only numbers"),
    ("1,5", "use only numbers"),
    ("1 2", "not an arithmetic"),
    ("1.2.3", "not an arithmetic"),
    ("()", "not an arithmetic"),
    ("", "not an arithmetic"),
    ("(" * 399, "not an arithmetic"),
    ("1+" * 300, "longer than"),
  ],
)
def test_refusals(expression, problem):
  with pytest.raises(ValueError, match=problem):
    calculator(expression)


def test_random_expressions_agree_with_float_arithmetic():
  rng = random.Random(0)

  def grow(depth):
    if depth == 0:
      value = rng.randint(1, 999) / rng.choice([1, 10])
      return str(value), value
    (left, a), (right, b), sign = grow(depth - 1), grow(rng.randrange(depth)), rng.choice("+-*/")
    return f"({left}){sign}({right})", {"+": a + b, "-": a - b, "*": a * b, "/": a / b}[sign]

  for _ in range(200):
    text, value = grow(3)
    assert float(calculator(text)) == pytest.approx(value, rel=1e-8)
