import random

from agentrl_jax.text.stops import STOPPED, stop_automaton


def test_agrees_with_a_substring_search():
  rng = random.Random(0)
  stops_seen = 0
  for _ in range(60):
    words = ["".join(rng.choices("abé", k=rng.randint(2, 5))) for _ in range(rng.randint(0, 3))]
    pieces = [bytes(rng.choices("abé".encode(), k=rng.randint(0, 3))) for _ in range(30)]
    table = stop_automaton(pieces, words, end_tokens={1, 7})
    for _ in range(20):
      state, tokens = 0, []
      for token in rng.choices(range(30), k=10):
        state, tokens = table[state, token], [*tokens, token]
        text = b"".join(pieces[t] for t in tokens)
        by_string = any(word.encode() in text for word in words)
        assert (state == STOPPED) == (by_string or 1 in tokens or 7 in tokens)
        stops_seen += by_string
  assert stops_seen > 100
