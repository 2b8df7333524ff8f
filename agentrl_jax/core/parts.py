"""This module defines parts, the pieces of a run that a config chooses and gives settings to.

A part is a frozen dataclass. Its fields are settings, slots that take another part by name, or
nested parts, so all the parts of a run form one tree. `settings_of` reads the config's schema from
the classes in that tree, and `Chooser` fills the tree with a config's values.
"""

import dataclasses
import functools
import inspect
import pkgutil
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from typing import Any, ClassVar, Self, TypeVar, dataclass_transform

from agentrl_jax.core import plugins
from agentrl_jax.core.copies import ModelCopy
from agentrl_jax.core.errors import InputError
from agentrl_jax.core.settings import OPTIONS, PART, Scope, Setting, declared

Kind = TypeVar("Kind", bound=type)


@dataclasses.dataclass(frozen=True)
class Needs:
  """A part's needs are what it requires of the rest of a run. They are checked before training."""

  group_size: int = 1  # The part works only if `rollout.group_size` is at least this.
  environment: tuple[str, ...] = ()  # It calls these optional methods, such as "oracle".
  models: tuple[str, ...] = ()  # With "reference" here, the run keeps the policy from before RL.
  recurring_tasks: bool = False  # It learns from a task's earlier groups.
  otherwise: str = "turn that part off"  # An error offers this, if the environment lacks a method.
  copies: tuple[ModelCopy, ...] = ()  # The run keeps these further models, in `Step.models`.
  reports: tuple[str, ...] = ()  # It reads these names in `Feedback.info`,
  from_any_member: bool = False  # and with this, one member of a mixture is enough to give them.

  def __post_init__(self) -> None:
    if not isinstance(self.copies, tuple | list) or not all(
      isinstance(x, ModelCopy) for x in self.copies
    ):
      raise InputError('Needs(copies=...) takes a tuple, such as (ModelCopy("critic"),).')


@dataclass_transform(frozen_default=True)
class Part:
  """This is the base class of built-in parts. It makes each subclass a frozen dataclass."""

  section: ClassVar[str] = ""  # A field's key is this, a dot and the field's name.
  scope: ClassVar[Scope | None] = None  # By default it is that of the part that holds this one.
  resumable: ClassVar[bool] = False  # All of its settings may change when a run is resumed.
  function: ClassVar[str] = ""  # `build` imports this "module:attribute" from the package.
  needs: Any = Needs()

  def __init_subclass__(cls) -> None:
    dataclasses.dataclass(frozen=True)(cls)

  def conflicts(self, parts: Any) -> Iterable[str]:
    """This gives a message for each reason why the part cannot work with the run's others."""
    return ()

  def build(self, resources: Any) -> Any:
    """This returns what the loop calls: by default `function`, with the fields bound in order.

    Only this method may import JAX, so that a mistake in a config is reported at once.
    """
    return functools.partial(self.load(), *vars(self).values())

  def own_hooks(self, resources: Any) -> list[Any]:
    """This returns the update hooks that the part needs besides what it builds."""
    return []

  def load(self) -> Any:
    """This imports and returns the attribute that `function` names."""
    return pkgutil.resolve_name(f"agentrl_jax.{self.function}")


class Factory(Part):
  """A factory stands for a class or an object that is not a `Part`, with the options for it."""

  key: str  # Messages name this config key.
  target: Any
  options: Mapping[str, Any]

  def create(self, **more: Any) -> Any:
    """This returns the class's instance, or the object with the options applied to it."""
    target, options = self.target, {**self.options, **more}
    if isinstance(target, type):
      return target(**options)
    if options and dataclasses.is_dataclass(target):
      return dataclasses.replace(self.target, **options)
    return functools.partial(target, **options) if options else target

  def build(self, resources: Any) -> Any:
    """This returns what `create` does."""
    return self.create()


class OwnFunction(Factory):
  """This wraps a user's function or class. A class may have `needs`, and a `build` method."""

  takes: tuple[str, ...] = ()  # The loop passes these arguments.

  @functools.cached_property
  def _instance(self) -> Any:
    try:
      return self.create()
    except (TypeError, ValueError) as error:
      raise InputError(f"{self.key}: {plugins.name_of(self.target)}: {error}") from error

  @property
  def needs(self) -> Needs:
    """These are the needs that the user's class declares, if it does."""
    needs = getattr(self._instance, "needs", None)
    return needs if isinstance(needs, Needs) else Needs()

  def conflicts(self, parts: Any) -> Iterable[str]:
    if not self._builds:
      self.build(None)  # It raises now, before any model is loaded.
    for name in set(self.needs.models) - {"reference"}:
      yield (
        f"{self.key}: Needs(models=...) can only name 'reference', not {name!r}. Declare other "
        "models in Needs(copies=...)."
      )

  @property
  def _builds(self) -> bool:
    """A callable object is the function itself, even if it has a method called `build`."""
    is_function = callable(self.target) and not inspect.isclass(self.target)
    return hasattr(self._instance, "build") and not is_function

  def build(self, resources: Any) -> Any:
    """This returns the user's function, once it is known to take the right arguments."""
    function = self._instance.build(resources) if self._builds else self._instance
    return plugins.checked_function(self.key, function, self.takes)


class Missing(Part):
  """This stands for a user's part that was not imported, or that a stored run only names."""

  problem: str  # It is empty if no import was tried.

  def build(self, resources: Any) -> Any:
    """This raises the reason why the part cannot be loaded."""
    raise InputError(self.problem)


@dataclasses.dataclass(frozen=True)
class Slot(Setting):
  """A slot is a setting that takes a part: a registered name, "module:attribute" or an object.

  If its value is a list or a dict, it takes a part for each item. It is unrelated to the slots of
  the inference engine, which are rows of the KV cache.
  """

  takes: tuple[str, ...] = ()  # A user's function must accept these arguments.
  parts: dict[str, Any] = dataclasses.field(default_factory=dict)  # A name may stand for None.
  section: str = ""  # A part's keys are SECTION.NAME.FIELD. By default it starts the slot's key.
  own: Callable[["Chooser", "Slot", str, Any], Part] | None = None  # It wraps a user's object.

  def register(self, name: str) -> Callable[[Kind], Kind]:
    """This returns a class decorator that offers the class in this slot, under `name`."""

    def decorate(kind: Kind) -> Kind:
      assert name not in self.parts, f"{self.key} already has a part called {name}"
      self.parts[name] = kind
      return kind

    return decorate

  def with_functions(self, module: str, *names: str) -> Self:
    """This registers functions of a module of the package, as parts that have no settings."""
    for name in names:
      self.register(name)(type(name, (Part,), {"function": f"{module}:{name.replace('-', '_')}"}))
    return self

  @property
  def prefix(self) -> str:
    """This is the section that holds the keys of the slot's parts, and a user's `options`."""
    return self.section or self.key.partition(".")[0]


@dataclasses.dataclass(frozen=True)
class _Nested(Setting):
  """This declares a field that holds a part of one class. Its `key` is that part's section."""

  kind: type = Part


@dataclasses.dataclass(frozen=True)
class _InOrder(Setting):
  """This declares a field that holds several parts."""

  members: tuple[Setting, ...] = ()


def nested(kind: type, section: str = "", scope: Scope | None = None) -> Any:
  """This declares a field that holds another part, or None while that part is switched off."""
  return _Nested(None, PART, "", section, scope, kind=kind).field()


def when(is_on: Callable[[Mapping[str, Any]], Any], choice: str, kind: type) -> Setting:
  """This declares a part that is on only if the config passes a test, which `choice` names."""
  return _Nested(None, PART, "", kind=kind).when(choice, is_on)


def in_order(*members: type | Setting, scope: Scope | None = None) -> Any:
  """This declares a field that holds a tuple of those of some parts and slots that are on."""
  each = (_Nested(None, PART, "", kind=x) if isinstance(x, type) else x for x in members)
  return _InOrder((), PART, "", scope=scope, members=tuple(each)).field()


@functools.cache
def _keyed(kind: type, section: str) -> dict[str, Setting]:
  section, resumable = getattr(kind, "section", "") or section, getattr(kind, "resumable", False)
  return {
    name: each
    if isinstance(each, _Nested | _InOrder)
    else each.but(key=each.key or f"{section}.{name}", resumable=each.resumable or resumable)
    for name, each in declared(kind).items()
  }


def settings_of(
  kind: type, section: str = "", scope: Scope = Scope.RUN, reader: str = ""
) -> Iterator[Setting]:
  """This yields the settings of a part's class and of all the parts that it can hold.

  Each has its full key and its scope, and in `readers` the choice under which it is read. A key
  comes once for each part that reads it.
  """
  settings, scope = _keyed(kind, section).values(), getattr(kind, "scope", None) or scope
  switches = " or ".join(each.key for each in settings if each.switch)
  for each in settings:
    yield from _within(each, each.scope or scope, reader if each.switch else switches or reader)


def _within(each: Setting, scope: Scope, reader: str) -> Iterator[Setting]:
  if isinstance(each, _InOrder):
    for member in each.members:
      yield from _within(member, scope, reader)
  elif isinstance(each, _Nested):
    yield from settings_of(each.kind, each.key, scope, (*each.readers, reader)[0])
  else:
    yield each.but(scope=scope, readers=each.readers or (reader,))
  if isinstance(each, Slot):
    key, meaning = f"{each.prefix}.options", "Keyword arguments for your own parts in this section."
    readers = (f"your own part in {each.prefix}",)
    strict = key == "env.options"
    yield Setting({}, OPTIONS, meaning, key, scope, each.resumable, strict=strict, readers=readers)
    for name, kind in ((name, kind) for name, kind in each.parts.items() if kind):
      yield from settings_of(kind, f"{each.prefix}.{name}", scope, f"{each.key}={name}")


class Chooser:
  """A chooser fills a tree of parts with a config's values, given by their full keys.

  Without `imports` it loads none of the user's modules, which could start JAX.
  """

  def __init__(self, values: Mapping[str, Any], *, imports: bool = True) -> None:
    self.values, self._imports = values, imports
    self.chosen: list[tuple[str, Part]] = []  # Each part comes with the choice that turned it on.
    self.offered: dict[str, set[str]] = {}  # The user's parts take these options, by section.
    self.resumable: set[tuple[str, str]] = set()  # These options, by key and name, may change.

  def fill(self, kind: type, section: str = "", choice: str = "") -> Any:
    """This returns the part, a `Factory` for any other class, or None if it is switched off."""
    switches = [each for each in _keyed(kind, section).values() if each.switch]
    on = [each.key for each in switches if self.values[each.key] != each.default]
    if switches and not on:
      return None
    fields = self.fields(kind, section)
    part = kind(**fields) if issubclass(kind, Part) else Factory(section, kind, fields)
    self.chosen.append((on[0] if on else choice or getattr(kind, "section", ""), part))
    return part

  def fields(self, kind: type, section: str = "", without: Container[str] = ()) -> dict[str, Any]:
    """This returns the values of a class's declared fields, with None for those in `without`."""
    settings = _keyed(kind, section).items()
    return {name: None if name in without else self._value(each) for name, each in settings}

  def options_for(self, section: str, target: Any, skip: int = 0) -> dict[str, Any]:
    """This returns the checked keyword arguments that a config has for a user's class or function.

    They are the entries of SECTION.options that it takes, after its first `skip` parameters, and
    any built-in keys that a class declares.
    """
    given, own = self.values[f"{section}.options"], declared(target)
    names = plugins.keywords_of(target, skip, given)
    self.offered.setdefault(section, set()).update(names)
    options = {name: value for name, value in given.items() if name in names}
    for name, each in own.items():
      if each.key and each.key not in self.values and not isinstance(each, _Nested):
        raise InputError(
          f"{plugins.name_of(target)}.{name} reads {each.key}, which is no config key."
        )
      if each.resumable:
        self.resumable.add((f"{section}.options", name))
      if name in options and not each.rule.allows(value := options[name]):
        raise InputError(
          f"{section}.options.{name} must be {each.rule.description}, not {value!r}."
        )
      if each.key in self.values and isinstance(target, type) and not isinstance(each, Slot):
        options.setdefault(name, self.values[each.key])
    return {name: value for name, value in options.items() if value is not None or name in given}

  def _value(self, each: Setting) -> Any:
    if not each.is_on(self.values):
      return each.default
    if isinstance(each, _InOrder):
      return tuple(filter(None, map(self._value, each.members)))
    if isinstance(each, _Nested):
      return self.fill(each.kind, each.key, *each.readers)
    value = self.values[each.key]
    if not isinstance(each, Slot):
      return value
    if each.rule.type is dict:
      return {name: self._part(each, f"{each.key}.{name}", x) for name, x in value.items()}
    if each.rule.type is list:
      return [self._part(each, each.key, x) for x in value]
    return self._part(each, each.key, value)

  def _part(self, slot: Slot, key: str, value: Any) -> Part | None:
    if isinstance(value, str) and value in slot.parts:
      kind = slot.parts[value]
      return kind and self.fill(kind, f"{slot.prefix}.{value}", f"{key}={value}")
    try:
      if isinstance(value, str) and ":" in value and not self._imports:
        raise InputError("")
      target = plugins.resolve(key, value, filter(None, slot.parts))
    except InputError as error:
      part: Part = Missing(str(error))
      self.offered.setdefault(slot.prefix, set()).update(self.values[f"{slot.prefix}.options"])
    else:
      part = (slot.own or own_function)(self, slot, key, target)
    self.chosen.append((key, part))
    return part


def own_function(chooser: Chooser, slot: Slot, key: str, target: Any) -> Part:
  """This wraps a user's function or class with its options, unless the slot has its own way."""
  skip = 0 if inspect.isclass(target) else len(slot.takes)
  return OwnFunction(key, target, chooser.options_for(slot.prefix, target, skip), slot.takes)
