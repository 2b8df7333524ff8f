"""This module is the commands `agentrl list` and `agentrl describe`."""

import difflib
import json
import re
import textwrap
from argparse import Namespace
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from agentrl_jax.ablation.plan import STUDIES
from agentrl_jax.config import filling, loading
from agentrl_jax.config.schema import SETTINGS
from agentrl_jax.core.errors import InputError
from agentrl_jax.core.parts import Chooser, Needs, Part, settings_of
from agentrl_jax.envs import ENVIRONMENTS
from agentrl_jax.methods import FAMILIES, METHODS, descriptions
from agentrl_jax.parts.prms import PRMS
from agentrl_jax.parts.tree import Parts
from agentrl_jax.tools import TOOLS

_WIDTH = 100
_FAMILY_NEEDS = {
  "Images": "A policy that sees, and an environment that shows images.",
  "Self-play": "An environment with several roles, as in the config below.",
  "In-context RL": "Blocks of episodes, as in the config below.",
  **dict.fromkeys(("Teams", "Search teams"), "The environment and the team of the config below."),
}


def list_names(args: Namespace) -> None:
  """This prints the built-in methods by family with a line each, and then the other names."""
  names = {
    "prms": [name for name, kind in PRMS.parts.items() if kind],
    "envs": list(ENVIRONMENTS),
    "tools": list(TOOLS),
    "studies": list(loading.bundled(STUDIES)),
    "configs": list(loading.bundled("configs")),
  }
  if args.json:
    families = {family: list(own) for family, own in FAMILIES.items()}
    print(json.dumps({"methods": list(METHODS), **names, "families": families}))
    return
  for family, own in FAMILIES.items():
    print(family, *(f"  {x:<22} {descriptions.notes()[x]['summary']}" for x in own), "", sep="\n")
  for kind, items in names.items():
    print(textwrap.fill(f"{kind}: {', '.join(items)}", _WIDTH, subsequent_indent="  "))
  print("\n`agentrl describe METHOD` gives a method's settings, its evidence and a command to try.")


def describe(args: Namespace) -> None:
  """This prints a method's paper, settings, needs and evidence, and a command that runs it."""
  found = description_of(args.method)
  if args.json:
    print(json.dumps(found))
    return
  settings = (f"{x['key']}={_shown(x['value'])}: {x['meaning']}" for x in found["settings"])
  changes = (f"{key}={_shown(value)}" for key, value in found["changes"].items())
  print(f"{found['name']}: {found['summary']}")
  _section("Paper", [found["paper"], f"Its formula follows: {found['source']}."])
  _section("Departures from it", [found["departures"]])
  _section(
    "Changes from GRPO",
    list(changes) or ["None. Its config and environment make it."] * (found["name"] != "grpo"),
  )
  _section("Further settings", settings)
  _section("Needs", found["needs"] or ["Nothing beyond an environment with a reward."])
  _section("Evidence", [f"One run with a small policy, on {found['run']}.", *found["studies"]])
  print(f"\nTry it\n  {found['command']}")


def description_of(name: str) -> dict[str, Any]:
  """This returns all that `agentrl describe` prints, as JSON values."""
  if name not in METHODS:
    close = difflib.get_close_matches(name.lower().replace("-", "_"), METHODS, n=3)
    hint = f" Did you mean {' or '.join(close)}?" * bool(close)
    for key, names, page in (
      ("prm.name", PRMS.parts, "prms"),
      ("env.name", ENVIRONMENTS, "environments"),
    ):
      hint = f" It is a value of {key}, which docs/{page}.md describes." if name in names else hint
    raise InputError(f"There is no method {name!r}.{hint} `agentrl list` names them all.")
  (values, parts), (plain, usual) = _chosen(name), _chosen("grpo")
  stated = {**METHODS["grpo"].settings, **METHODS[name].settings}
  changes = {key: values[key] for key in stated if values[key] != plain[key]}
  own = [part for _, part in parts if type(part) not in {type(each) for _, each in usual}]
  keys = [
    x.key for part in own for x in settings_of(type(part), part.section) if isinstance(part, Part)
  ]
  unstated = (key for key in dict.fromkeys(keys) if key in values and key not in changes)
  settings = [
    {"key": key, "value": values[key], "meaning": _plain(SETTINGS[key].meaning)}
    for key in unstated
    if values[key] is not None and not key.endswith(".options")
  ]
  evidence, notes = descriptions.evidence()[name], descriptions.notes()[name]
  family = next(family for family, members in FAMILIES.items() if name in members)
  written = filter(None, [_FAMILY_NEEDS.get(family), notes.get("needs")])
  return {
    "name": name,
    "family": family,
    "paper": METHODS[name].paper,
    **notes,
    "changes": changes,
    "settings": settings,
    "needs": [*written, *dict.fromkeys(_needs([part.needs for _, part in parts]))],
    **evidence,
    "studies": list(map(_plain, evidence["studies"])),
  }


def _chosen(method: str) -> tuple[Mapping[str, Any], list[tuple[str, Part]]]:
  """This returns the default config's values and parts under a method, without checking them."""
  values = filling.filled(
    {**loading.flatten(loading.default_config()), "method": method}, stored=False
  )
  (chooser := Chooser(values)).fill(Parts)
  return values, chooser.chosen


def _needs(all_needs: list[Needs]) -> Iterator[str]:
  if (size := max(needs.group_size for needs in all_needs)) > 1:
    yield f"Groups of {size} episodes or more."
  for needs in all_needs:
    yield from (f"An environment with the method `{name}`." for name in needs.environment)
    yield from (f"An environment that reports {name!r} in Feedback.info." for name in needs.reports)
    yield from ["Tasks that recur, from a file or with curriculum.pool."] * needs.recurring_tasks
    yield from ["Memory for the reference model."] * bool(needs.models)
    yield from [f"Memory for {len(needs.copies)} further model(s)."] * bool(needs.copies)


def _section(title: str, lines: Iterable[str]) -> None:
  if wrapped := [
    textwrap.fill(x, _WIDTH, initial_indent="  ", subsequent_indent="    ") for x in lines
  ]:
    print(f"\n{title}", *wrapped, sep="\n")


def _shown(value: Any) -> str:
  return value if isinstance(value, str) and value.isidentifier() else json.dumps(value)


def _plain(markdown: str) -> str:
  return re.sub(r"\[([^]]*)\]\([^)]*\)", r"\1", markdown).replace("**", "")
