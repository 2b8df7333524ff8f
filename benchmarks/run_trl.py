"""Times TRL's GRPOTrainer, in TRL's own environment."""

import itertools
import tempfile
import time
from typing import Any

import datasets
import torch
import transformers
import trl
from trl.models import unwrap_model_for_generation

from benchmarks import workloads
from benchmarks.workloads import MODEL, Step, Workload

Tokens = list[list[int]]  # A row for each sequence.
_PAGE_TOKENS = 32


class Clock(transformers.TrainerCallback):
  def __init__(self) -> None:
    self.steps: list[Step] = []

  def on_step_begin(self, *args: Any, **kwargs: Any) -> None:
    self.steps.append(Step())
    self.started = time.perf_counter()

  def on_step_end(self, *args: Any, **kwargs: Any) -> None:
    self.steps[-1].seconds = time.perf_counter() - self.started


def _generate(trainer: Any, contexts: Tokens, lengths: list[int]) -> Tokens:
  """This is TRL's default generation, in which a finished row stays until the longest ends.

  So cutting each row afterwards takes as long as stopping it would.
  """
  trainer.generation_config.update(min_new_tokens=max(lengths), max_new_tokens=max(lengths))
  actions = trainer._generate_single_turn(contexts, None, {}, 1)[0]
  return [action[:length] for action, length in zip(actions, lengths, strict=True)]


def _generate_continuously(trainer: Any, contexts: Tokens, lengths: list[int]) -> Tokens:
  """This is TRL's call of `generate_batch`, with a length for each request.

  A finished request leaves the batch, and equal prefixes share pages. As in TRL, the KV cache
  lasts for one turn.
  """
  tokens = sum(map(len, contexts)) + sum(lengths)
  config = transformers.ContinuousBatchingConfig(
    page_size=_PAGE_TOKENS,
    # This many pages hold every request. TRL's default would take half of the free memory.
    num_blocks=tokens // _PAGE_TOKENS + 2 * len(contexts),
    safety_margin=0.0,
    max_batch_tokens=256,  # On a CPU, attention scores all pairs in a batch, across requests too.
  )
  with (
    unwrap_model_for_generation(trainer.model_wrapped, trainer.accelerator) as model,
    model.continuous_batching_context_manager(
      trainer.generation_config, continuous_batching_config=config, warmup=False
    ) as manager,
  ):
    requests = [
      manager.add_request(context, max_new_tokens=length, eos_token_id=-1)
      for context, length in zip(contexts, lengths, strict=True)
    ]
    results = itertools.islice(manager, len(requests))
    actions = {result.request_id: result.generated_tokens for result in results}
  model.train()
  return [actions[request] for request in requests]


def main(
  workload: Workload,
  dtype: str,
  steps: int,
  *,
  micro_batch: int,
  continuous_batching: bool,
  checkpointing: bool,
) -> None:
  tokenizer, clock = transformers.AutoTokenizer.from_pretrained(MODEL), Clock()
  size, observation = workload.group_size, tokenizer.encode(workload.observation)
  episodes = workload.episodes
  generate = _generate_continuously if continuous_batching else _generate

  def tokenize(prompts: Any) -> Tokens:
    return tokenizer.apply_chat_template(prompts, add_generation_prompt=True)["input_ids"]

  def play(prompts: Any, trainer: Any) -> dict[str, Any]:
    """TRL's own tool loop needs a parsed call to go on. This makes the same generation calls.

    Like that loop, it leaves the episodes that have ended out of later turns.
    """
    starts = tokenize(prompts)
    replies: Tokens = [[] for _ in starts]
    masks: Tokens = [[] for _ in starts]
    sampled: list[list[int]] = [[] for _ in starts]
    for turn in range(max(map(len, episodes))):
      live = [n for n, lengths in enumerate(episodes) if turn < len(lengths)]
      contexts, lengths = [starts[n] + replies[n] for n in live], [episodes[n][turn] for n in live]
      for n, action in zip(live, generate(trainer, contexts, lengths), strict=True):
        shown = observation * (turn + 1 < len(episodes[n]))
        replies[n] += action + shown
        masks[n] += [1] * len(action) + [0] * len(shown)
        sampled[n].append(len(action))
        clock.steps[-1].observed_tokens += len(shown)
    workload.check(sampled)
    return {"prompt_ids": starts, "completion_ids": replies, "logprobs": None, "env_mask": masks}

  def score(prompts: Any, completions: Any, completion_ids: Any, **_: Any) -> list[float]:
    rewards = [workloads.reward(completion[0]["content"]) for completion in completions]
    step = clock.steps[-1]
    step.sampling_seconds = time.perf_counter() - clock.started
    step.prompt_tokens = sum(map(len, tokenize(prompts)))
    step.sampled_tokens = sum(map(len, completion_ids)) - step.observed_tokens
    step.tied_groups = workloads.tied_groups(rewards, size)
    return rewards

  rows = [{"prompt": [{"role": "user", "content": prompt}]} for prompt in workload.prompts]
  with tempfile.TemporaryDirectory() as folder:
    settings = trl.GRPOConfig(
      output_dir=folder,
      max_steps=steps,
      # TRL sorts the episodes by length, and trims each micro-batch to its longest.
      per_device_train_batch_size=micro_batch,
      gradient_accumulation_steps=len(episodes) // micro_batch,
      activation_checkpointing=checkpointing,
      optim="adamw_torch_fused",
      num_generations=size,
      cache_implementation=None if continuous_batching else "static",
      learning_rate=workloads.LEARNING_RATE,
      beta=0.0,
      bf16=dtype == "bfloat16",  # Mixed precision over float32 weights, as ours is.
      use_cpu=True,
      shuffle_dataset=False,
      save_strategy="no",
      report_to="none",
      disable_tqdm=True,
    )
    trl.GRPOTrainer(
      model=transformers.AutoModelForCausalLM.from_pretrained(
        MODEL, dtype=torch.float32, attn_implementation="sdpa"
      ),
      processing_class=tokenizer,
      reward_funcs=score,
      rollout_func=play,
      args=settings,
      train_dataset=datasets.Dataset.from_list(rows * steps),
      callbacks=[clock],
    ).train()
  workloads.report(clock.steps, f"TRL {trl.__version__}, torch {torch.__version__}")


if __name__ == "__main__":
  parser = workloads.job_parser()
  parser.add_argument("--micro-batch", type=int, required=True, help="in episodes")
  parser.add_argument("--continuous-batching", action="store_true", help="in float32 only")
  parser.add_argument("--checkpointing", action="store_true", help="recompute the activations")
  main(**vars(parser.parse_args()))
