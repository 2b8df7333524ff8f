"""These update hooks give a logit objective the reference model as its teacher."""

import dataclasses
from collections.abc import Callable, Sequence

from agentrl_jax.algos.logit_losses import BCoder
from agentrl_jax.core.records import Episode, replaced
from agentrl_jax.core.step import Step
from agentrl_jax.learner.hooks import UpdatePlan
from agentrl_jax.learner.logits import Teacher
from agentrl_jax.learner.update import Batch, Learner
from agentrl_jax.models import transformer
from agentrl_jax.models.decoder import Params


def _taught(learner: Learner, batch: Batch, seen: Sequence[Episode], step: Step) -> Batch:
  """The teacher reads `seen`, which has the actions of the batch's episodes in its own contexts."""
  reference = step.models["reference"].params
  teacher = Teacher(learner.predictor_states(reference, seen), transformer.output_table(reference))
  return dataclasses.replace(batch, teacher=teacher)


def hinted_teacher(
  with_hint: Callable[[Episode], Episode], plan: UpdatePlan, params: Params, step: Step
) -> UpdatePlan:
  """This hook lets the teacher see each episode's hint, which the policy does not (SSB)."""
  seen = list(map(with_hint, plan.batch.episodes))
  return dataclasses.replace(plan, batch=_taught(plan.learner, plan.batch, seen, step))


@dataclasses.dataclass(frozen=True)
class BCoderBatches:
  """This hook makes half of B-Coder's loss that of demonstrations, and first fits V alone."""

  learner: Learner  # This is the supervised learner, which has room for the demonstrations.
  demonstrations: Callable[[int], Batch]
  objective: BCoder  # This is the demonstrations'.
  warmup: int  # Only V learns up to and including this step.
  are_successes: bool  # A file's demonstrations have no rewards, and each gets 1.

  def __call__(self, plan: UpdatePlan, params: Params, step: Step) -> UpdatePlan:
    objective = dataclasses.replace(self.objective, trains_trunk=step.number > self.warmup)
    loss = dataclasses.replace(self.learner.loss, objective=objective)
    learner = dataclasses.replace(self.learner, loss=loss, sampling=plan.learner.sampling)
    shown = self.demonstrations(step.number)
    paid = [
      replaced(e, final_rewards={"outcome": float(self.are_successes)}) for e in shown.episodes
    ]
    shown = dataclasses.replace(shown, episodes=paid, weight=0.5)
    own = dataclasses.replace(plan.batch, weight=plan.batch.weight / 2)
    plain = dataclasses.replace(objective, advantage_weight=0.0, likelihood_weight=0.0)
    return dataclasses.replace(
      plan.with_loss(objective=plain),
      batch=_taught(plan.learner, own, own.episodes, step),
      auxiliary_losses=(
        *plan.auxiliary_losses,
        (learner, _taught(learner, shown, shown.episodes, step)),
      ),
    )
