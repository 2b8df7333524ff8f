"""Programs written against a release keep working, and what a release stored still opens."""

import ast
import hashlib
import inspect
import json
import operator
import pkgutil
import re
import runpy
import shutil
from pathlib import Path

import numpy as np
import pytest

import agentrl_jax
from agentrl_jax import cli
from agentrl_jax.core import storage
from agentrl_jax.runs import directory
from tests import support, surface
from tests.fixtures.make_format_fixture import MESSAGES

FIXTURES = Path(__file__).with_name("fixtures")
FORMATS = sorted(FIXTURES.glob("format_*"))
RELEASED = FIXTURES / "surface_a85795b.txt"
EXAMPLES = FIXTURES / "examples_a85795b"
CONFIGS = ["own_dataset", "own_environment", "own_tool"]
RENAMED_PARAMETERS = {
  "pictures": "frames",
  "restraints": "kl_weights",
  "slopes": "cotangents",
  "start": "reference",
  "worth": "prm_score",
}


def test_the_public_surface_is_the_listed_one():
  """The next release's frozen list is a copy of this one."""
  assert surface.lines() == Path(__file__).with_name("surface.txt").read_text().splitlines()


def test_the_releases_list_is_unchanged():
  digest = hashlib.sha256(RELEASED.read_bytes()).hexdigest()
  assert digest == "4fbf1cb2d68c1fb5cdff164e6fd8b85eadb4699868e4865d19eb133c176ada0e"


def released(pattern):
  return re.findall(f"^{pattern}$", RELEASED.read_text(), re.MULTILINE)


def check_call(value, parameters):
  """This checks that each call which the released parameters allowed still means the same."""
  enums_as_values = re.sub(r"<[\w.]+: (.*?)>", r"\1", parameters)
  then = inspect.signature(eval(f"lambda {enums_as_values}: 0")).parameters.values()
  today = inspect.signature(value).parameters
  now = inspect.Signature([each for name, each in today.items() if name != "self"])
  unnamed = [None for name in today if name.startswith("_")]  # The library passes private ones.
  required, by_position = {}, []
  for old in then:
    if old.kind in (old.VAR_POSITIONAL, old.VAR_KEYWORD):
      assert old.kind in {each.kind for each in today.values()}
      continue
    if old.kind is old.POSITIONAL_ONLY:
      unnamed.append(None)
      by_position.append(None)
      continue
    new = today.get(old.name) or today[RENAMED_PARAMETERS[old.name]]
    if new.name != old.name:
      # Python names the first keyword that it refuses, and runs no body.
      with pytest.raises(TypeError, match="'no_such_keyword'"):
        value(**{old.name: None}, no_such_keyword=None)
      assert not inspect.isclass(value) or hasattr(value, old.name)
    assert new.kind in (old.kind, new.POSITIONAL_OR_KEYWORD)
    if old.kind is old.POSITIONAL_OR_KEYWORD:
      by_position.append(new.name)
      assert now.bind_partial(*by_position).arguments[new.name] == new.name
    if old.default is old.empty:
      required[new.name] = None
    elif old.default is not ...:
      assert new.default == old.default
  now.bind(*unnamed, **required)


def test_each_released_name_resolves_and_takes_its_released_calls():
  lines = released(r"(agentrl_jax[\w.]*)(?:\((.*)\)| = (.*))?")
  assert len(lines) == len(released("agentrl_jax.*")) > 150
  calls = set(released(r"(agentrl_jax[\w.]*)\(.*"))
  for path, parameters, enum_value in lines:
    print(path)  # A failure shows the last one.
    value = pkgutil.resolve_name(path)
    module, _, name = path.rpartition(".")
    if inspect.ismodule(home := pkgutil.resolve_name(module)):
      assert name in home.__all__
    if path in calls:
      check_call(value, parameters)
    assert not enum_value or value.value == enum_value


@pytest.mark.parametrize(
  "changed",
  [
    lambda b, a=0: 0,
    lambda a, c=1: 0,
    lambda a, b=2: 0,
    lambda a, b: 0,
    lambda a, *, b=1: 0,
    lambda a, /, b=1: 0,
    lambda a, c=0, b=1: 0,
    lambda a, b=1, *, c: 0,
  ],
)
def test_the_check_of_calls_allows_only_a_new_optional_parameter(changed):
  check_call(lambda a, b=1, c=0: 0, "a, b=1")
  with pytest.raises((AssertionError, KeyError, TypeError)):
    check_call(changed, "a, b=1")


def test_each_released_key_has_its_default_and_may_still_change_on_resuming():
  config, (today, _) = agentrl_jax.default_config(), surface.config_tables()
  lines = released(rf"config\.(\S+) = (.*?)({surface.RESUMES})?")
  assert len(lines) == 294
  for key, default, resumable in lines:
    value = operator.attrgetter(key)(config)
    value = value.to_dict() if hasattr(value, "to_dict") else value
    assert today[key][0] == ast.literal_eval(default), key
    assert value in (today[key][0], None), key  # It is None until the method has set it.
    assert today[key][1] or not resumable, key


def test_each_released_flag_and_built_in_name_is_still_offered():
  lines = released(r"(?!agentrl_jax|config\.).+")
  assert len(lines) > 300 and not set(lines) - set(surface.lines())


@pytest.mark.parametrize("name", CONFIGS)
def test_a_released_example_loads_and_its_environment_passes_the_checks(name, capsys):
  assert cli.main(["check", f"--config={EXAMPLES / name}.py", "--tasks=2"]) == 0
  assert "same seed, same episode" in capsys.readouterr().out


def test_the_released_study_loads_and_its_estimator_gives_advantages():
  study = runpy.run_path(str(EXAMPLES / "own_method.py"))["get_study"]()
  batch = support.experience([[1, 1], [1, 0], [1, 1]], returns=[0, 1, 5])
  estimate = study.arms["median"]["advantage.name"](batch)
  assert isinstance(estimate, agentrl_jax.algos.AdvantageEstimate)
  np.testing.assert_array_equal(estimate.advantages, [[-1, -1], [0, 0], [4, 4]])


@pytest.mark.slow
@pytest.mark.parametrize("name", CONFIGS)
def test_a_released_example_runs_whole(name, tmp_path):
  config = agentrl_jax.load_config(EXAMPLES / f"{name}.py")
  agentrl_jax.train(config, tmp_path)
  rows = support.read_rows(tmp_path / "metrics.jsonl")
  assert len(rows) == config.steps and any(row["success"] for row in rows)
  # The released `own_environment` itself raises on a rare reply such as "\x1e2".
  failed, played = (sum(row[key] for row in rows) for key in ("failed_episodes", "episodes"))
  assert failed <= played / 100 * (name == "own_environment")


@pytest.mark.slow
def test_the_released_study_runs_whole(tmp_path):
  flags = [f"--study={EXAMPLES / 'own_method.py'}", f"--workdir={tmp_path}", "--seeds=1"]
  assert cli.main(["ablate", *flags]) == 0
  summaries = [json.loads(path.read_text()) for path in tmp_path.glob("runs/*/*/summary.json")]
  assert len({summary["params_sha256"] for summary in summaries}) == 2


def test_each_current_format_has_a_fixture():
  files = {"run/config.json": storage.RUN_FORMAT, "prm/prm.json": storage.PRM_FORMAT}
  for name, version in (files | {"study/study.json": storage.STUDY_FORMAT}).items():
    assert json.loads((FORMATS[-1] / name).read_text())["format_version"] == version


@pytest.fixture(params=FORMATS, ids=lambda path: path.name)
def stored(request, tmp_path):
  return shutil.copytree(request.param, tmp_path / "stored")


def test_a_stored_run_opens_whole_and_goes_on(stored, caplog):
  run = stored / "run"
  summary, rows = (
    json.loads((run / "summary.json").read_text()),
    support.read_rows(run / "metrics.jsonl"),
  )
  config = directory.read_config(run)
  # The summary has the hash of the restored weights. Later releases add fields to it.
  assert agentrl_jax.train(config, run).items() >= summary.items()
  config.steps += 1
  agentrl_jax.train(config, run)
  *earlier, newest = support.read_rows(run / "metrics.jsonl")
  memory = json.loads((run / "checkpoints/2/manifest.json").read_text())["memory"]
  assert earlier == rows and newest["kl_coef"] == memory["_kl_coef"] != config.loss.kl_coef
  later = json.loads((run / "checkpoints/3/manifest.json").read_text())["memory"]
  assert memory["_replay"] and memory["_replay"].items() <= later["_replay"].items()
  assert "damaged" not in caplog.text and "held out, step 0" in (run / "report.html").read_text()


def test_a_stored_prm_scores_as_it_did(stored):
  steps, prm_score = json.loads((stored / "expected.json").read_text())
  for source in ("run", "prm"):
    scores = agentrl_jax.load_prm(stored / source).score(MESSAGES)
    assert [*scores.steps, scores.prm_score] == pytest.approx(
      [*steps, prm_score], abs=1e-5
    ) and steps[0]


def test_a_stored_study_is_reported_from_its_runs_and_from_its_results(stored, capsys):
  printed = []
  for source in ("study", "study/results.json"):
    assert cli.main(["report", str(stored / source), f"--out={stored / 'page.html'}"]) == 0
    printed.append(capsys.readouterr().out)
  assert printed[0] == printed[1] and "only" in printed[0] and "n/a" not in printed[0]
