"""Prints the table of keys in docs/configuration.md: python -m agentrl_jax.config.reference"""

from agentrl_jax.config.settings import SETTINGS


def table() -> str:
  rows = (
    f"| `{key}` | {'' if s.default in (None, '') else f'`{s.default}`'} | {s.meaning} |"
    for key, s in SETTINGS.items()
  )
  return "\n".join(["| Key | Default | Meaning |", "| --- | --- | --- |", *rows])


if __name__ == "__main__":
  print(table())
