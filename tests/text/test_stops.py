import random

from agentrl_jax.text.stops import STOPPED, THINKING, StopMatcher, stop_automaton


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


def test_the_hosts_matcher_stops_where_the_table_does():
  rng, stops_seen = random.Random(0), 0
  texts = ["<think>", "</think>", "<a>", "</a>", "</", "a>", "<", "think>", " ", "\n", "a", "é", ""]
  pieces = [text.encode() for text in texts] + [b"\xc3", b"\xa9a ", b"a></think> a"]
  for _ in range(60):
    words = {"".join(rng.choices(texts[:-1], k=rng.choice([1, 1, 2, 3]))) for _ in range(3)}
    words, ends = sorted(words), {12} if rng.random() < 0.2 else set()
    table = stop_automaton(pieces, words, ends)
    for _ in range(30):
      matcher = StopMatcher(pieces, words, ends)
      state = own = rng.choice([0, THINKING])
      while state != STOPPED and rng.random() < 0.9:
        tokens, count = rng.choices(range(len(pieces)), k=3), 0
        while count < 3 and state != STOPPED:
          state, count = table[state, tokens[count]], count + 1
        own, read = matcher.read(own, tokens)
        assert (read, own == STOPPED) == (count, state == STOPPED)
      stops_seen += state == STOPPED
  assert 500 < stops_seen < 1500
