"""Attention over a packed tree and over a KV cache. No score is kept for a pair of tokens.

Shapes: B rows, T tokens, H key-value heads, G query heads for each, D head size. Queries arrive as
[B, T, H, G, D], already scaled; keys and values as [B, T, H, D]. With a `window`, a token sees only
keys less than that many positions back.
"""
