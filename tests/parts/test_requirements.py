"""Parts that cannot work together are refused before anything is built."""

import pytest

from agentrl_jax import InputError
from agentrl_jax.parts import estimators, losses, requirements, rewards
from tests import support

NOISY = "reward.false_negative=0.3 reward.weights.verifier_noise=1"


def checked(overrides):
  parts = support.parts_of(support.smoke(overrides))
  requirements.check_environment(parts, env := parts.build_environment())
  return parts, env


def test_every_name_has_a_part_and_the_terms_keep_their_order():
  grouped = "grpo dr_grpo rloo reinforce_pp_baseline lite_ppo bn_gspo dgrpo stratified gigpo"
  grouped += " by_turn"
  sizes = {name: kind.needs.group_size for name, kind in estimators.ESTIMATORS.parts.items()}
  alone = "reinforce immediate reinforce_pp none gae turn_gae vl_dac".split()
  assert sizes == dict.fromkeys(grouped.split(), 2) | dict.fromkeys(alone, 1)
  logits = "iq_learn", "ssb", "b_coder"  # These need the rest of their methods.
  keys = {
    name: "method" if name in logits else "loss.objective" for name in losses.OBJECTIVES.parts
  }
  objectives = (checked(f"{key}={name}")[0].loss for name, key in keys.items())
  assert len({type(loss.build(None).objective) for loss in objectives}) == 11
  order = "verifier_noise backward_correction forward_correction overlong tool_rounds"
  order += " relative_length tool_bonus otc ikea saas hc_grpo trace router_r1 toolrl tool_star"
  order += " ans_f1 ssrl rubric c_grpo deepeyes agile vrag caprl gui_r1 gui_g1 dynamic_iou"
  order += " chat_r1 reseek ur2 rank_reward erank vpo masa spo mars2 forfeit format role_baseline"
  assert list(rewards.TERMS) == order.split()


@pytest.mark.parametrize(
  ("overrides", "reason"),
  [
    ("method=gigpo rollout.group_size=1", "compares a group"),
    ("method=ppo filter.rounds=2 rollout.group_size=1", "filter.rounds compares a group"),
    ("method=lite_ppo loss.value_coef=1", "trains no critic"),
    ("loss.value_warmup=2", "needs a critic"),
    ("loss.cov=kl", "first update"),
    ("loss.kl_target=0.1", "first value above 0"),
    ("method=dapo loss.objective=cispo", "dual_clip is only read with loss.objective=clip"),
    ("method=backward_correction advantage.name=grpo", "cancels"),
    ("method=forward_correction reward.weights.backward_correction=1", "both corrections"),
    ("reward.false_positive=0.5 reward.false_negative=0.5", "false_negative is only read"),
    (f"{NOISY} reward.false_positive=0.7", "less than 1"),
    ("method=ikea reward.weights.toolrl=1", "each replace the reward"),
    ("reward.false_positive=0.1", "only read with reward.weights.verifier_noise"),
    ("method=ppo loss.entropy_tokens=0.2", "critic untrained"),
    ("reward.weights.verifier_noise=1", "above 0"),
    ("reward.weights.otk=1", "no term 'otk'"),
    ("reward.weights.otc=much", "a dict in which each value is a number"),
    ("reward.weights.saas=1", "guidance.closed_book"),
    ("method=arpo guidance.scaffold=0.2", "Choose one"),
    ("method=distill", "needs distill.teacher"),
    ("advantage.name=none", "learns nothing"),
    ("curriculum.horizon=[1,0.5]", "a rising list"),
    ("replay.per_task=4", "never recur"),
    ("method=ruscarl env.name=gridworld", "`rubric` method"),
    ("method=tool_star env.name=gridworld", "`gold` method"),
  ],
)
def test_senseless_combinations_are_refused_with_the_reason(overrides, reason):
  with pytest.raises(InputError, match=reason):
    checked(overrides)
