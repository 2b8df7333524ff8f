"""This module declares the keys that choose an environment, and builds it with its data."""

import copy
import difflib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from agentrl_jax.core import plugins
from agentrl_jax.core import settings as rules
from agentrl_jax.core.errors import InputError
from agentrl_jax.core.parts import Factory, Missing, Part, Slot, nested
from agentrl_jax.core.records import Task
from agentrl_jax.core.settings import Rule, Scope, Setting, declared, one_of, setting
from agentrl_jax.data import conversations, preferences, questions, steps
from agentrl_jax.data.files import FORMATS
from agentrl_jax.envs import ENVIRONMENTS, Environment, checked
from agentrl_jax.envs.agent import Agent
from agentrl_jax.envs.blocks import Blocks
from agentrl_jax.envs.checkers import gold_of
from agentrl_jax.envs.judging import Judging, pairs_to_judge
from agentrl_jax.envs.levels import Levels
from agentrl_jax.envs.mixture import Mixture, check_weights, mixture_in
from agentrl_jax.envs.open_ended import OpenEnded
from agentrl_jax.envs.teams import TEAMS
from agentrl_jax.envs.verdicts import Verdicts
from agentrl_jax.envs.visual.pixels import Pixels
from agentrl_jax.envs.visual.shuffled import ShuffledImages
from agentrl_jax.envs.wrappers import TimeLimited
from agentrl_jax.parts.model import IMAGE_SIZE, SOURCE, sees
from agentrl_jax.parts.own_environment import Splits, create_own
from agentrl_jax.text.calls import SYNTAXES
from agentrl_jax.text.native_calls import syntax_named

ENVIRONMENT = Slot(
  "search",
  rules.PART,
  "A [built-in environment](environments.md), or your own.",
  "env.name",
  parts=ENVIRONMENTS,
  is_on=lambda values: not values["mixture.members"],
  own=lambda chooser, _, key, target: Factory(key, target, chooser.options_for("env", target)),
)
TEAM = Slot(
  "none",
  one_of("none", *TEAMS),
  "A [team](teams.md) of several roles, which works on the environment's tasks.",
  "env.team",
  parts={"none": None, **TEAMS},
)
_FROM_FILES = "agent", "open_ended", "qa", "verl_tool"  # These always read their tasks from files.
_READERS = *(f"env.name={name}" for name in _FROM_FILES), "env.sql.databases", "your own env.name"
_READERS += ("env.name=rewrite/rerank with tools.search.corpus",)
_FILE = Setting("", rules.TEXT, "", strict=True, readers=_READERS)
_COLUMNS = list({**questions.FIELDS.names, **conversations.FIELDS.names, **steps.FIELDS.names})
_COLUMN_NAMES = Setting(
  {},
  Rule(dict, f"a dict with keys among {', '.join(_COLUMNS)}", lambda x: {*x} <= {*_COLUMNS}),
  "Your files' own names for `question`, `answer` and the other fields.",
  "data.columns",
)
_FILE_KEYS = "data.train", "cold_start.data", "prm.data", "prm.eval", "offline.data"
_SYNTAX = Setting(
  "tags",
  one_of(*SYNTAXES, "auto"),
  "The [syntax of tool calls](tools.md). `auto` is the model's own.",
)


def _has_calls(values: Mapping[str, Any]) -> bool:
  kind = isinstance(name := values["env.name"], str) and ENVIRONMENTS.get(name)
  takes_syntax = not kind or "syntax" in plugins.keywords_of(kind, 0, ())
  return takes_syntax or any(map(values.get, _FILE_KEYS[1:]))


def _default_instructions(values: Mapping[str, Any]) -> bool | None:
  if not (isinstance(name := values["env.name"], str) and name in ENVIRONMENTS):
    return None
  is_pretrained = values["model.source"] != "scratch" or bool(values["rollout.endpoint"])
  return issubclass(ENVIRONMENTS[name], Agent) or is_pretrained


class DataFiles(Part):
  """This part names the sources of an environment's tasks."""

  train: str = _FILE.field(meaning="Training tasks: [files or a dataset's name](data.md).")
  eval: str = _FILE.field(meaning="Held-out tasks, given in the same way.")

  def read(self, reader: Callable[[str], list[Task]]) -> Splits:
    """This reads both splits. An error's message names the key."""
    splits = {}
    for split, source in vars(self).items():
      try:
        splits[split] = reader(source)
      except InputError as error:
        raise InputError(f"data.{split}: {error}") from error
    return splits


class Mixing(Part):
  """These settings make the environment a mixture. `Parts.members` holds the members' parts."""

  section = "mixture"
  members: Mapping[str, Mapping[str, Any]] = setting(
    {},
    rules.VARIANTS,
    "A [mixture's](mixtures.md) environments by name, each with its keys of `env` and `data`.",
    switch=True,
  )
  weights: Mapping[str, Any] = setting(
    {},
    rules.OPTIONS,
    "Each member's weight in RL, or its (step, weight) pairs. The default is 1.",
    scope=Scope.RL,
    strict=True,
  )

  def conflicts(self, parts: Any) -> Iterator[str]:
    try:
      check_weights(self.weights, list(self.members))
    except InputError as error:
      yield f"mixture.weights: {error}"


class EnvironmentParts(Part):
  """This part describes a run's environment, with its tools, its data and its levels.

  It reads no file and constructs nothing until `build` is called.
  """

  section = "env"

  env: Factory | Missing = ENVIRONMENT.field()  # A mixture does not read it.
  mixture: Mixing | None = nested(Mixing)
  team: Factory | None = TEAM.field()
  judging: Factory | None = nested(Judging, "env.judging")
  verdicts: Factory | None = nested(Verdicts, "env")
  pixels: Factory | None = nested(Pixels, "env.pixels")
  shuffled: Factory | None = nested(ShuffledImages, "env")
  block: Factory | None = nested(Blocks, "env.block")
  data: DataFiles | None = nested(DataFiles, "data")  # It is None if `env` reads no files.
  syntax: str = _SYNTAX.when("tools or a file of episodes", _has_calls).field()
  instructions: bool | None = setting(
    None,
    rules.FLAG,
    "Prompts have rules and natural language, not terse text. Unset: for pretrained models and "
    "agents.",
    derive=_default_instructions,
  )
  columns: Mapping[str, str] = _COLUMN_NAMES.when(
    ", ".join(_FILE_KEYS), lambda values: any(map(values.get, _FILE_KEYS))
  ).field()
  levels: Mapping[str, Sequence[Any]] = setting(
    {},
    rules.LEVELS,
    "For settings of the environment, a value at each [level](environments.md#curricula).",
    key="curriculum.levels",
  )
  source: str = SOURCE.field()
  image_size: int = IMAGE_SIZE.field()

  def sees(self) -> bool:
    """This says whether the policy sees, and so whether the images of data files are read."""
    return sees(self.source, self.image_size)

  def __post_init__(self) -> None:
    """This drops the nested parts that have no effect, so that their keys count as unread."""
    if self.mixture:  # Its members read these keys, unless they have their own.
      vars(self).update(team=None, judging=None, block=None, data=None, levels={})
      vars(self).update(pixels=None, shuffled=None, verdicts=None)
    block = self.block and self.block.options
    if block and block["episodes"] == 1 and block["context"] != "window":
      object.__setattr__(self, "block", None)
    if (env := self._built_in) and not _reads_files(env):
      object.__setattr__(self, "data", None)

  @property
  def _built_in(self) -> Factory | None:
    """This is the factory of a built-in environment, whose key is env.NAME, or else None."""
    return self.env if isinstance(self.env, Factory) and self.env.key != ENVIRONMENT.key else None

  def conflicts(self, parts: Any) -> Iterator[str]:
    if self.mixture:
      return
    if self.judging and self.team:
      yield "env.judging is for one agent. Unset it, or env.team."
    env, files = self._built_in, vars(self.data) if self.data else {}
    reason = f"env.name={env.key.removeprefix('env.')}" if env else "the other split"
    for split, source in files.items():
      if not source and (env or any(files.values())):
        yield f"data.{split} is needed with {reason}. Give {FORMATS}."
    if env and env.target is Agent and bool(env.options["run"]) == bool(env.options["command"]):
      yield "env.name=agent needs either env.agent.run, a function, or env.agent.command."
    if env:
      yield from (f"curriculum.levels: {problem}" for problem in _level_problems(env, self.levels))
    elif isinstance(self.env, Missing) and self.env.problem:
      return  # The name may be a misspelt built-in one.
    elif self.instructions is not None or (
      self.syntax != "tags" and not (parts.cold_start.data or parts.plan.offline)
    ):
      yield "env.syntax and env.instructions are for built-in environments. Set them on your class."

  def build(  # type: ignore[override]
    self, max_turns: int, call_seconds: float, resolve: Callable[[str], str] = str
  ) -> Environment[Any]:
    """This reads the data, starts the tools and returns the environment.

    Each call into it may take `call_seconds`. It must be winnable in `max_turns` turns.
    `resolve` matches the name of a call syntax with the model's chat template.
    """
    if isinstance(self.env, Missing):
      raise InputError(self.env.problem)
    (resolve := functools.cache(resolve))(self.syntax)  # This fails before any data is read.
    create = self._built_in_creator(self.env) if self._built_in else self._own_creator(self.env)

    def prepared(env: Environment[Any]) -> Environment[Any]:
      if isinstance(env, Mixture):  # Each member is treated as if it were the only environment.
        members = {name: prepared(member) for name, member in env.envs.items()}
        object.__setattr__(env := copy.copy(env), "envs", members)
        return env
      name = getattr(env, "syntax", self.syntax)  # Files of conversations are written in it too.
      if name in (*SYNTAXES, "auto") and resolve(name) != name:
        object.__setattr__(env := copy.copy(env), "syntax", resolve(name))  # It may be frozen.
      checked.check_attributes(env, call_seconds)
      given = self.instructions
      in_words = getattr(env, "instructions", True) if given is None else given
      for wrapper in filter(None, (self.pixels, self.shuffled)):
        env = wrapper.create(env=env)
      if self.verdicts:
        env = self.verdicts.create(env=env, instructions=in_words)
      if self.judging:
        env = self.judging.create(env=env, max_turns=max_turns, instructions=in_words)
      if self.team:
        env = self.team.create(env=env, max_turns=max_turns, instructions=in_words)
      return TimeLimited(env, call_seconds)

    def wrapped(changes: Mapping[str, Any]) -> Environment[Any]:
      with checked.stopping_on_faults():
        env = prepared(create(**changes))
      return self.block.create(env=env) if self.block else env

    env = wrapped({})
    if (self.levels or self.block) and mixture_in(env):
      raise InputError(
        "curriculum.levels and env.block do not apply to a Mixture as a whole. List its members in "
        "mixture.members, which each take those keys."
      )
    if self.levels:
      names = [_field_names(self.env).get(name, name) for name in self.levels]
      levels = zip(*self.levels.values(), strict=True)
      env = Levels(env, tuple(wrapped(dict(zip(names, level, strict=True))) for level in levels))
    if max_turns < env.turns_needed:
      raise InputError(
        f"rollout.max_turns={max_turns} is too low: with the settings under "
        f"{self.env.key if self._built_in else 'env.options'} and env.block, an episode needs "
        f"{env.turns_needed}."
      )
    return env

  def _built_in_creator(self, env: Factory) -> Callable[..., Environment[Any]]:
    """This builds the tools, the checker and the tasks once, for all levels to share."""
    checker, checkers = env.options.get("checker"), env.options.get("checkers", {})
    gold = "sql" if env.key == "env.sql" else gold_of(checker)
    golds = {source: gold_of(each) for source, each in checkers.items()}
    shared: dict[str, Any] = {"syntax": self.syntax, "instructions": self.instructions}
    shared["shows_solutions"] = gold not in (None, "answer")
    shared["shows_solutions_of"] = {name: x not in (None, "answer") for name, x in golds.items()}
    shared["checkers"] = {source: each.build(None) for source, each in checkers.items()}
    if "toolset" in env.options:
      made = [tool.build(None) for tool in env.options["toolset"]]
      shared["toolset"] = [tool for x in made for tool in (x if isinstance(x, list) else [x])]
    if checker:
      shared["checker"] = checker.build(None)
    if run := env.options.get("run"):
      shared["run"] = run.build(None)
    if self.data and env.target is Agent:
      read = functools.partial(questions.read_tasks, columns=self.columns, keep_rows=True)
      shared["splits"] = self.data.read(read)
    elif self.data and env.target is OpenEnded:
      shared["splits"] = self.data.read(self._open_tasks)
    elif self.data:
      shared["splits"] = self.data.read(
        lambda source: questions.read_questions(source, self.columns, gold, golds, self.sees)
      )
      _check_sources(checkers, shared["splits"])
      _check_image_tools(shared.get("toolset", ()), shared["splits"])
    taken = plugins.keywords_of(env.target, 0, ())
    return functools.partial(env.create, **{k: v for k, v in shared.items() if k in taken})

  def _open_tasks(self, source: str) -> list[Task]:
    """A pair's prompt is a task too, even where only its two conversations hold it."""
    if not self.judging:
      tasks, fields = self._tasks(source), steps.FIELDS.renamed(self.columns)
      if all("question" in x.data or not preferences.is_pair({**x.data}, fields) for x in tasks):
        return tasks
    syntax = syntax_named(self.syntax)
    return pairs_to_judge(steps.read_examples(source, syntax, self.columns, self.sees))

  def _tasks(self, source: str) -> list[Task]:
    return questions.read_tasks(source, self.columns, sees=self.sees)

  def _own_creator(self, env: Factory) -> Callable[..., Environment[Any]]:
    splits, options = None, dict(env.options)
    if self.data and self.data.train:
      splits = self.data.read(self._tasks)
      if "splits" in plugins.keywords_of(env.target, 0, ()):
        splits, options["splits"] = None, splits
    return lambda **changes: create_own(env.target, options | changes, splits)


def _reads_files(env: Factory) -> bool:
  has_corpus = env.key in ("env.rewrite", "env.rerank") and env.options["search"].corpus
  return bool(
    env.key.removeprefix("env.") in _FROM_FILES or env.options.get("databases") or has_corpus
  )


def _check_sources(checkers: Mapping[str, Part], splits: Splits) -> None:
  """A misspelt source would leave its tasks to the default checker."""
  sources = {task.data.get("data_source") for tasks in splits.values() for task in tasks} - {None}
  if unknown := [name for name in checkers if name not in sources]:
    raise InputError(
      f"env.qa.checkers: no task has the data_source {unknown[0]!r}. The files have "
      f"{sorted(map(str, sources))[:20]}. Use those names, or set data.columns.data_source."
    )


def _check_image_tools(toolset: Sequence[Any], splits: Splits) -> None:
  has_images = any(task.data.get("images") for tasks in splits.values() for task in tasks)
  if not has_images and (tools := [x for x in toolset if hasattr(x, "with_images")]):
    raise InputError(
      f"env.qa.tools: {tools[0].__name__} needs images, and no task has one. Name their column "
      "with data.columns.image, and set model.image_size=32 for a policy from scratch."
    )


def _field_names(env: Factory) -> dict[str, str]:
  """This maps the last word of each key under env.NAME to the field that declares it."""
  own = {each.key or f"{env.key}.{name}": name for name, each in declared(env.target).items()}
  section = f"{env.key}."
  return {key.removeprefix(section): name for key, name in own.items() if key.startswith(section)}


def _level_problems(env: Factory, levels: Mapping[str, Sequence[Any]]) -> Iterator[str]:
  fields = _field_names(env)
  for name, values in levels.items():
    if name not in fields:
      close = [f"{env.key}.{x}" for x in difflib.get_close_matches(name, fields, n=2) or fields]
      hint = f" Did you mean {' or '.join(close)}?" if close else ""
      yield f"Unknown config key {env.key}.{name}.{hint}"
      continue
    rule = declared(env.target)[fields[name]].rule
    if wrong := [x for x in map(rule.plain, values) if not rule.allows(x)]:
      yield f"{env.key}.{name} must be {rule.description}, not {wrong[0]!r}."
