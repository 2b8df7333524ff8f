"""Times Tunix's GRPOLearner with its vanilla rollout, in Tunix's own environment.

The weights are random, in SmolLM2's shape. Tunix's Llama has no mixed precision, so in bfloat16
its weights are bfloat16 too.
"""

import importlib.metadata
import time
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import transformers
from flax import nnx
from tunix.models import dummy_model_creator
from tunix.models.llama3 import model as llama
from tunix.rl import rl_cluster
from tunix.rl.grpo import grpo_learner
from tunix.rl.rollout import base_rollout

from benchmarks import workloads
from benchmarks.workloads import MODEL, Step, Workload


def _model(mesh: jax.sharding.Mesh, dtype: str) -> Any:
  shape = transformers.AutoConfig.from_pretrained(MODEL)
  config = llama.ModelConfig(
    num_layers=shape.num_hidden_layers,
    vocab_size=shape.vocab_size,
    embed_dim=shape.hidden_size,
    hidden_dim=shape.intermediate_size,
    num_heads=shape.num_attention_heads,
    head_dim=shape.head_dim,
    num_kv_heads=shape.num_key_value_heads,
    rope_theta=shape.rope_parameters["rope_theta"],
    norm_eps=shape.rms_norm_eps,
    weight_tying=shape.tie_word_embeddings,
  )
  return dummy_model_creator.create_dummy_model(llama.Llama3, config, mesh, jnp.dtype(dtype))


class TimedCluster(rl_cluster.RLCluster):
  """A step lasts from the start of one sampling to the start of the next."""

  def __init__(self, **settings: Any) -> None:
    super().__init__(**settings)
    self.steps: list[Step] = []
    self._started = 0.0

  def end_step(self) -> None:
    jax.block_until_ready(nnx.state(self.actor_trainer.model))
    if self.steps:
      self.steps[-1].seconds = time.perf_counter() - self._started
    self._started = time.perf_counter()

  def generate(self, *args: Any, **kwargs: Any) -> Any:
    self.end_step()
    output = super().generate(*args, **kwargs)
    sampling = time.perf_counter() - self._started
    self.steps.append(Step(sampling_seconds=sampling, sampled_tokens=sum(map(len, output.tokens))))
    return output


def main(workload: Workload, dtype: str, steps: int) -> None:
  tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
  texts = [
    tokenizer.apply_chat_template(
      [{"role": "user", "content": prompt}], add_generation_prompt=True, tokenize=False
    )
    for prompt in workload.prompts
  ]
  longest = max(len(tokenizer.encode(text)) for text in texts)
  mesh = jax.make_mesh((1, 1), ("fsdp", "tp"), (jax.sharding.AxisType.Auto,) * 2)
  roles = rl_cluster.Role
  cluster = TimedCluster(
    actor=_model(mesh, dtype),
    tokenizer=tokenizer,
    cluster_config=rl_cluster.ClusterConfig(
      role_to_mesh=dict.fromkeys((roles.ACTOR, roles.REFERENCE, roles.ROLLOUT), mesh),
      rollout_engine="vanilla",
      training_config=rl_cluster.RLTrainingConfig(
        actor_optimizer=optax.adamw(workloads.LEARNING_RATE),
        eval_every_n_steps=steps + 1,
        max_steps=steps,
        mini_batch_size=len(texts),
        train_micro_batch_size=len(texts),
        rollout_micro_batch_size=len(texts),
      ),
      rollout_config=base_rollout.RolloutConfig(
        max_tokens_to_generate=workload.turn_tokens,
        max_prompt_length=longest,
        kv_cache_size=longest + workload.turn_tokens,
        temperature=1.0,
        eos_tokens=[len(tokenizer)],  # No token has this id, so no turn ends early.
      ),
    ),
  )

  def score(prompts: list[str], completions: list[str], **_: Any) -> list[float]:
    rewards, step = list(map(workloads.reward, completions)), cluster.steps[-1]
    step.prompt_tokens = sum(len(tokenizer.encode(str(prompt))) for prompt in prompts)
    step.tied_groups = workloads.tied_groups(rewards, workload.group_size)
    return rewards

  algorithm = grpo_learner.GRPOConfig(num_generations=workload.group_size, beta=0.0)
  with mesh:  # Tunix fails under its successor, jax.set_mesh.
    learner = grpo_learner.GRPOLearner(cluster, algorithm, reward_fns=score)
    learner.train([{"prompts": np.array(texts)} for _ in range(steps)])
  cluster.end_step()
  version = importlib.metadata.version("google-tunix")
  workloads.report(cluster.steps, f"Tunix {version}, JAX {jax.__version__}")


if __name__ == "__main__":
  main(**vars(workloads.job_parser().parse_args()))
