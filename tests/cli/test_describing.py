"""`agentrl list` and `agentrl describe` cover every method, and their commands are valid."""

import json
import re
import shlex

import pytest

from agentrl_jax import cli
from agentrl_jax.cli import arguments
from agentrl_jax.cli.configs import config_of
from agentrl_jax.cli.describing import description_of
from agentrl_jax.config import validation
from agentrl_jax.methods import FAMILIES, METHODS, descriptions
from tests.further_keys import FURTHER_KEYS


def test_the_list_has_a_line_for_each_method_under_its_family(capsys):
  assert cli.main(["list"]) == 0
  blocks = [block.splitlines() for block in capsys.readouterr().out.split("\n\n")[: len(FAMILIES)]]
  found = {title: [line.split()[0] for line in lines] for title, *lines in blocks}
  assert found == {family: list(own) for family, own in FAMILIES.items()}
  assert list(descriptions.notes()) == list(METHODS) and sum(map(len, found.values())) == len(
    METHODS
  )


def test_a_description_has_the_changes_from_grpo_the_needs_and_the_evidence(capsys):
  assert cli.main(["describe", "replay_grpo", "--json"]) == 0
  found = json.loads(capsys.readouterr().out)
  assert found["changes"] == {"replay.per_task": 8, "curriculum.pool": 256, "loss.clip_high": 0.3}
  assert [each["key"] for each in found["settings"]] == ["replay.capacity", "replay.oracle"]
  assert any("recur" in need for need in found["needs"])
  assert found["studies"] == ["`replay`: replay was higher than GRPO in success."]


@pytest.mark.parametrize("name", METHODS)
def test_each_method_is_described_with_a_valid_command(name, capsys):
  assert cli.main(["describe", name]) == 0
  text = capsys.readouterr().out
  assert METHODS[name].paper in " ".join(text.split()) and not re.search(r"\]\(|\*\*", text)
  args = arguments.parse(shlex.split(text.splitlines()[-1])[1:])
  config = config_of(args.config, args.overrides)
  assert config.method == name and validation.choose_parts(config)


def test_a_misspelt_name_gets_the_nearest(capsys):
  assert cli.main(["describe", "Dr-GRPO"]) == 2
  assert "Did you mean dr_grpo" in capsys.readouterr().err
  assert cli.main(["describe", "rudder"]) == 2
  assert "a value of prm.name" in capsys.readouterr().err


@pytest.mark.parametrize("name", sorted(FURTHER_KEYS.keys() - {"mars2"}))
def test_a_key_without_which_a_method_is_refused_is_among_its_needs(name):
  assert FURTHER_KEYS[name].partition("=")[0] in " ".join(description_of(name)["needs"])
