"""Every method through the real loop: its mechanism fires, turns off, combines and resumes."""

import dataclasses
import functools
import json
import os
import signal

import jax
import numpy as np
import pytest

from agentrl_jax import InputError, Step, cli
from agentrl_jax.algos import AdvantageEstimate
from agentrl_jax.analysis import metrics
from agentrl_jax.config.validation import resolve
from agentrl_jax.core.step import next_step
from agentrl_jax.core.store import RunStore
from agentrl_jax.envs import GraphSearch
from agentrl_jax.learner.optimizer import init_state
from agentrl_jax.methods import METHODS
from agentrl_jax.parts import prms
from agentrl_jax.runs import directory, saved
from agentrl_jax.training.assembly import assemble
from agentrl_jax.training.policy import choose_policy
from agentrl_jax.training.run import run
from agentrl_jax.training.start import with_new_models
from experiments.survey_configs import TRIALS
from tests import support
from tests.parts.test_requirements import NOISY, checked

pytestmark = [pytest.mark.slow, pytest.mark.ci]  # Each of these makes whole runs.
# So hot that episodes differ in their calls, and that some turns are void.
COMMON = "rollout.temperature=1.5 optimizer.learning_rate=3e-3 optimizer.decay_steps=4"
RECUR = "curriculum.pool=4"
WINDOW = "env.block.context=window env.block.window=1"
DEAR = f"env.name={__name__}:Lenient"


@dataclasses.dataclass(frozen=True)
class Lenient(GraphSearch):
  """Any answer is right, so successes differ in their calls."""

  hops: int = 1
  instructions: bool = False

  def is_correct(self, task, answer):
    return True

  def rubric(self, task):
    return super().rubric(task)[:1]


def briefer(first, second):
  return float(first.policy_tokens < second.policy_tokens)


@pytest.fixture(scope="module")
def train(tmp_path_factory):
  """Runs share their cold start."""
  root = tmp_path_factory.mktemp("cold")

  def train(overrides, workdir):
    return run(resolve(support.smoke(f"{COMMON} {overrides}")), workdir, root)["params_sha256"]

  return train


@pytest.fixture(scope="module")
def trained(train, tmp_path_factory):
  train("", workdir := tmp_path_factory.mktemp("grpo"))
  return workdir


@pytest.fixture(scope="module")
def steps(trained):
  """The metrics of three steps of the loop, without a run's files."""
  plain, tokenizer = support.parts_of(support.smoke()), directory.saved_tokenizer(RunStore(trained))
  policy = choose_policy(plain.model, plain.mesh, plain.seed, tokenizer, ())
  start = saved.load_policy(trained, 0).params

  @functools.cache
  def steps(overrides):
    parts, env = checked(f"{COMMON} {overrides.replace('TEACHER', str(trained))}")
    built = assemble(parts, env, policy, support.demonstrator_of(parts, env))
    loop, step, rows = built.loop, Step(0, 4), []
    state = init_state(
      loop.learner.decoder, loop.learner.optimizer, jax.tree.map(jax.numpy.copy, start)
    )
    states = with_new_models(built, {"policy": state})
    for _ in range(3):
      states, outcome = loop.step(step := next_step(step), states, start)
      rows.append(metrics.of_step(outcome.rewarded, outcome.trained, outcome.batch.trained, step))
    assert not any(row["failed_episodes"] or row["skipped_updates"] for row in rows)
    return rows

  return steps


def norms(rows):
  return [row.get("grad_norm", 0) for row in rows]


# A method, what it needs here, settings that change its mechanism, and a metric that shows it.
MECHANISMS = [
  *((name, "", "advantage.name=grpo", "") for name in ("dr_grpo", "reinforce_pp", "lite_ppo")),
  *((name, "", "advantage.name=grpo", "") for name in ("bn_gspo", "stratified_grpo", "gigpo")),
  ("dgrpo", "", "advantage.name=grpo", "kl"),
  ("dapo", "", "filter.rounds=0", "sampling_rounds"),
  ("dapo", "reward.overlong_share=1", "reward.weights.overlong=0", "reward/overlong"),
  ("grpo_tcr", "", "reward.weights.tool_rounds=0", "reward/tool_rounds"),
  ("gspo", "", "loss.objective=clip loss.clip_low=0.2 loss.clip_high=0.2", "clip_fraction"),
  ("cispo", "", "loss.objective=clip loss.clip_low=0.2", ""),
  ("loop", "", "loss.min_advantage=0", "clip_fraction"),
  ("kimi_k15", "", "learner.reset_optimizer=false", "reward/relative_length"),
  ("flow_grpo", WINDOW, "loss.aggregation=seq-mean-token-mean", "kl"),
  ("dcpo", f"{WINDOW} filter.contexts=1", "filter.contexts=0", ""),
  ("turn_ppo", "", "advantage.name=gae", "loss/value"),
  ("vl_dac", "", "advantage.name=turn_gae", "loss/value"),
  ("simpletir", "", "filter.void=false", "stop/void_turn"),
  ("grpo_roc", "", "filter.oversample=1", ""),
  ("starpo_s", "", "filter.top_groups=1", ""),
  ("arpo", "", "branching.roots=1", "spent/forks"),
  ("aepo", "", "advantage.entropy_weight=0", "spent/forks"),
  ("replay_grpo", RECUR, "replay.per_task=0", "replay/episodes"),
  ("spear", "", "replay.self_imitation=0", "self_imitation/episodes"),
  ("dart", RECUR, "curriculum.adaptive=false", "replay/episodes"),
  ("scaling_inter", "curriculum.horizon=[0.1,1]", "curriculum.horizon=[]", "stop/max_turns"),
  ("prioritized", RECUR, "curriculum.priority=variance", ""),
  ("ruscarl", "", "guidance.scaffold=0", "guided/episodes"),
  ("agent_rlvr", "", "guidance.retries=0", "guided/episodes"),
  ("sasr", "imitation.gamma=0.2", "imitation.name=none", "imitation/updates"),
  ("amft", "", "imitation.name=none", "imitation/weight"),
  ("distill", "distill.teacher=TEACHER", "distill.weight=2", "teacher_kl"),
  ("saas", "", "reward.weights.saas=0 guidance.closed_book=false", "closed_book/episodes"),
  ("ssrl", f"{DEAR} rollout.temperature=2.2", "filter.own_results=false", "reward/ssrl"),
  *((name, DEAR, f"reward.weights.{name}=0", f"reward/{name}") for name in ("otc", "router_r1")),
  ("c_grpo", DEAR, "reward.weights.c_grpo=0", "reward/c_grpo"),
  ("spo", f"reward.preference={__name__}:briefer", "reward.weights.spo=0", "reward/spo"),
  ("tool_star", "", "reward.weights.format=0", "reward/format"),
  *(
    (name, NOISY * name.endswith("correction"), f"reward.weights.{name}=0", f"reward/{name}")
    for name in "toolrl ikea hc_grpo trace ans_f1".split()
    + "backward_correction forward_correction".split()
  ),
  ("rft", "", "rollout.from_reference=false", ""),
  ("expert_iteration", "", "filter.successes=false", ""),
  ("dpo", "", "filter.extremes=false", "batch/margin"),
  ("orpo", "", "loss.orpo.weight=0", "batch/margin"),
  ("step_dpo", "", "branching.every_turn=false", "spent/forks"),
  ("iq_learn", "", "loss.iq_learn.weight=0", ""),
  ("b_coder", "loss.b_coder.warmup=1", "loss.b_coder.gamma=0", ""),
  ("ppo_separate", "", "critic.separate=false", "critic/grad_norm"),
  ("grpo", "replay.groups=2", "replay.groups=0", "replay/episodes"),
  ("grpo", "loss.entropy_tokens=0.2", "loss.entropy_tokens=1", ""),
  ("grpo", "loss.cov=clip loss.cov_share=0.1 loss.cov_low=0", "loss.cov=none", "cov_tokens"),
  ("dapo", "loss.cov=kl loss.cov_share=0.5", "loss.cov=none", "cov_tokens"),
  ("dgrpo", "loss.kl_target=9 loss.kl_horizon=1", "loss.kl_target=0", "kl_coef"),
]


def test_every_method_has_a_case():
  elsewhere = {*prms.PRMS.parts, *TRIALS, "ppo", "rloo"}
  assert {case[0] for case in MECHANISMS} == set(METHODS) - elsewhere


@pytest.mark.parametrize(("name", "given", "without", "metric"), MECHANISMS)
def test_its_mechanism_fires_and_changes_the_update(name, given, without, metric, steps):
  rows = steps(f"method={name} {given}")
  assert not metric or any(row.get(metric) for row in rows)
  assert norms(rows) != pytest.approx(norms(steps(f"method={name} {given} {without}")), rel=1e-5)


def no_hint(failure):
  return ""


ONE_UPDATE = "learner.minibatches=1 loss.aggregation=seq-mean-token-mean"


@pytest.mark.parametrize(
  "neutral",
  [
    f"gspo {ONE_UPDATE}",
    f"cispo {ONE_UPDATE}",
    f"dapo {ONE_UPDATE} filter.rounds=0 reward.weights.overlong=0",
    f"kimi_k15 {ONE_UPDATE} advantage.name=grpo learner.reset_optimizer=0 reward.penalty_start=1",
    "stratified_grpo advantage.strata_weight=0",
    "gigpo advantage.step_weight=0",
    "dcpo",
    "arpo branching.chance=0 branching.entropy_weight=0",
    f"aepo {ONE_UPDATE} branching.chance=0 branching.entropy_weight=0 advantage.entropy_weight=0",
    "replay_grpo curriculum.pool=1000000000",
    "scaling_inter curriculum.horizon=[1]",
    f"agent_rlvr guidance.teacher={__name__}:no_hint",
    "sasr imitation.gamma=1e30",
    "amft imitation.weight=0 imitation.entropy_rate=0",
    "hc_grpo reward.prices={'search':0,'move':0}",
    "otc reward.weights.otc=0",
  ],
)
def test_at_its_neutral_setting_it_is_grpo(neutral, steps):
  assert norms(steps(f"method={neutral}")) == pytest.approx(norms(steps("method=grpo")), rel=2e-3)


def test_a_teacher_that_is_the_student_teaches_nothing(steps):
  first = steps("method=distill distill.teacher=TEACHER@0")[0]
  assert abs(first["teacher_kl"]) < 1e-5 and first["grad_norm"] < 1e-4


def count_steps(group, step):
  step.memory["seen"] = seen = step.memory.get("seen", 0) + np.int64(1)
  return [seen * episode.tool_calls / 100 for episode in group.episodes]


def interrupt_once(episode):
  if episode.turns[0].action.version == 2 and os.environ.pop("INTERRUPT", None):
    os.kill(os.getpid(), signal.SIGINT)
  return 0


OWN = f"reward.group_terms.mine={__name__}:count_steps reward.terms.stop={__name__}:interrupt_once"


@pytest.mark.parametrize(
  ("mixture", "kept"),
  [
    (
      f"method=dart {RECUR} curriculum.priority=failure loss.kl_target=1e-3 imitation.name=amft "
      "reward.weights={'otc':1,'trace':1,'router_r1':0.5} branching.roots=0.5 filter.rounds=2",
      "seen _record _replay _otc _trace _router_r1 _kl_coef _amft _first_entropy",
    ),
    (
      "method=spear imitation.name=sasr prm.name=oprl guidance.retries=2 advantage.name=gigpo",
      "seen _wins _group_means _first_norm _prm_gate",
    ),
  ],
  ids=["dart", "spear"],
)
def test_parts_combine_and_resume_exactly(mixture, kept, train, tmp_path, monkeypatch):
  settings, whole, broken = f"{mixture} {OWN} steps=4", tmp_path / "whole", tmp_path / "broken"
  weights = train(settings, whole)
  monkeypatch.setenv("INTERRUPT", "1")
  with pytest.raises(KeyboardInterrupt):
    train(settings, broken)
  assert (broken / "checkpoints/2").exists() and train(settings, broken) == weights
  manifests = [json.loads((d / "checkpoints/4/manifest.json").read_text()) for d in (whole, broken)]
  assert manifests[0] == manifests[1] and set(manifests[0]["memory"]) == set(kept.split())


@pytest.mark.parametrize("method", ["step_dpo", "iq_learn", "b_coder", "ppo_separate"])
def test_it_resumes_exactly(method, train, tmp_path):
  settings = f"method={method}" + " loss.b_coder.warmup=1" * (method == "b_coder")
  first = train(f"{settings} steps=2", tmp_path / "broken")
  assert first != train(settings, tmp_path / "broken") == train(settings, tmp_path / "whole")


def drop_all(groups, step):
  return []


def test_a_step_with_nothing_left_makes_no_update(steps, caplog):
  for method in ("aepo", "spear", "vl_dac", "distill distill.teacher=TEACHER"):
    rows = steps(f"method={method} filter.custom={__name__}:drop_all")
    assert all("grad_norm" not in row and row["trained/episodes"] == 0 for row in rows)
  assert all(norms(steps(f"method=amft filter.custom={__name__}:drop_all")))  # It still imitates.
  rows = steps("method=dapo filter.rounds=3 rollout.temperature=1e-4")
  assert [row["spent/episodes"] for row in rows] == [3 * 16] * 3
  assert caplog.text.count("found only 0 of 4 groups") == 1


def undefined(experience):
  return AdvantageEstimate(np.full(experience.mask.shape, np.nan))


def summed(tokens):
  return tokens.logprobs.sum()


def on_the_host(tokens):
  return np.exp(tokens.logprobs)


def by_number(groups, step):
  step.memory["mine"] = [{4: 1}]
  return groups


def many_metrics(groups, step):
  step.metrics["mine"] = np.zeros(2)
  return groups


@pytest.mark.parametrize(
  ("key", "part", "reason"),
  [
    ("advantage.name", "undefined", "not finite"),
    ("advantage.name", "drop_all", r"a function of \(experience\)"),
    ("reward.terms.mine", "count_steps", r"a function of \(episode\)"),
    ("loss.objective", "summed", "a loss for each token"),
    ("loss.objective", "on_the_host", "jax.numpy"),
    ("filter.custom", "by_number", r"memory\['mine'\] must be JSON"),
    ("filter.custom", "many_metrics", r"metrics\['mine'\] must be one number"),
    ("filter.custom", "count_steps", "filter.custom failed with AttributeError"),
  ],
)
def test_mistakes_in_parts_of_your_own(key, part, reason, steps):
  with pytest.raises(InputError, match=reason):
    steps(f"{key}={__name__}:{part}")


def test_a_teacher_needs_the_same_tokenizer(steps, tmp_path):
  support.write_llama(tmp_path)
  with pytest.raises(InputError, match="another tokenizer"):
    steps(f"method=distill distill.teacher={tmp_path}")


def test_merging_checkpoints(trained, tmp_path, capsys):
  def merged(name, *arguments):
    assert cli.main(["merge", *map(str, arguments), f"--out={tmp_path / name}"]) == 0
    return saved.load_named(str(tmp_path / name), saved.host_mesh()).params["layers"]["up"]

  first, last = (saved.load_policy(trained, step).params["layers"]["up"] for step in (0, 3))
  np.testing.assert_allclose(merged("mean", f"{trained}@0", trained), (first + last) / 2, atol=1e-7)
  np.testing.assert_allclose(
    merged("ram", f"{trained}@0", trained, "--method=ram"), last, atol=2e-5
  )
  assert "@0 changed 0.0% of the weights" in capsys.readouterr().out
  folders = tmp_path / "mean", tmp_path / "ram"
  np.testing.assert_allclose(merged("again", *folders), first / 4 + 3 * last / 4, atol=2e-5)
  (other := tmp_path / "other").mkdir()
  support.write_llama(other)
  for arguments, reason in [
    ([trained], "two or more"),
    ([trained, f"{trained}@7"], "no checkpoint of step 7"),
    ([*folders, "--method=ram"], "needs --base"),
    ([trained, other], "another tokenizer"),
  ]:
    assert cli.main(["merge", *map(str, arguments), f"--out={tmp_path / 'bad'}"]) == 2
    assert reason in capsys.readouterr().err and not (tmp_path / "bad").exists()
