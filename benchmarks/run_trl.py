"""Times TRL's GRPOTrainer, in TRL's own environment."""

import tempfile
import time
from typing import Any

import datasets
import torch
import transformers
import trl

from benchmarks import workloads
from benchmarks.workloads import MODEL, Step, Workload


class Clock(transformers.TrainerCallback):
  def __init__(self) -> None:
    self.steps: list[Step] = []

  def on_step_begin(self, *args: Any, **kwargs: Any) -> None:
    self.steps.append(Step())
    self.started = time.perf_counter()

  def on_step_end(self, *args: Any, **kwargs: Any) -> None:
    self.steps[-1].seconds = time.perf_counter() - self.started


def main(workload: Workload, dtype: str, steps: int, split: int) -> None:
  tokenizer, clock = transformers.AutoTokenizer.from_pretrained(MODEL), Clock()
  size, observation = workload.group_size, tokenizer.encode(workload.observation)

  def tokenize(prompts: Any) -> list[list[int]]:
    return tokenizer.apply_chat_template(prompts, add_generation_prompt=True)["input_ids"]

  def play(prompts: Any, trainer: Any) -> dict[str, Any]:
    """TRL's own tool loop needs a parsed call to go on. This makes the same generation calls."""
    starts = tokenize(prompts)
    replies: list[list[int]] = [[] for _ in starts]
    masks: list[list[int]] = [[] for _ in starts]
    for turn in range(1, workload.turns + 1):
      contexts = [start + reply for start, reply in zip(starts, replies, strict=True)]
      actions = trainer._generate_single_turn(contexts, None, {}, 1)[0]
      shown = observation * (turn < workload.turns)
      for reply, mask, action in zip(replies, masks, actions, strict=True):
        reply += action + shown
        mask += [1] * len(action) + [0] * len(shown)
      clock.steps[-1].observed_tokens += len(shown) * len(starts)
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
      per_device_train_batch_size=len(rows) * size // split,
      gradient_accumulation_steps=split,
      gradient_checkpointing=False,  # It would trade time for memory.
      num_generations=size,
      max_completion_length=workload.turn_tokens,
      generation_kwargs={"min_new_tokens": workload.turn_tokens},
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
      model=transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32),
      processing_class=tokenizer,
      reward_funcs=score,
      rollout_func=play if workload.turns > 1 else None,
      args=settings,
      train_dataset=datasets.Dataset.from_list(rows * steps),
      callbacks=[clock],
    ).train()
  workloads.report(clock.steps, f"TRL {trl.__version__}, torch {torch.__version__}")


if __name__ == "__main__":
  main(**vars(workloads.job()))
