"""Times TRL's steps: python -m benchmarks.run_trl WORKLOAD STEPS MICRO_BATCHES"""

import sys
import tempfile
import time
from typing import Any

import datasets
import torch
import transformers
import trl

from benchmarks.workloads import WORKLOADS, Step, Workload, report, reward


class Clock(transformers.TrainerCallback):
  def __init__(self) -> None:
    self.seconds: list[float] = []

  def on_step_begin(self, *args: Any, **kwargs: Any) -> None:
    self._started = time.perf_counter()

  def on_step_end(self, *args: Any, **kwargs: Any) -> None:
    self.seconds.append(time.perf_counter() - self._started)


def main(workload: Workload, steps: int, micro_batches: int) -> None:
  tokenizer = transformers.AutoTokenizer.from_pretrained(workload.model)
  size, clock, work = workload.group_size, Clock(), []

  def score(prompts: Any, completions: Any, completion_ids: Any, **_: Any) -> list[float]:
    rewards = [reward(completion[0]["content"]) for completion in completions]
    tied = [len(set(rewards[i : i + size])) == 1 for i in range(0, len(rewards), size)]
    prompt_ids = tokenizer.apply_chat_template(prompts, add_generation_prompt=True)["input_ids"]
    work.append((sum(map(len, prompt_ids)), sum(map(len, completion_ids)), sum(tied) / len(tied)))
    return rewards

  rows = [{"prompt": [{"role": "user", "content": prompt}]} for prompt in workload.prompts]
  with tempfile.TemporaryDirectory() as folder:
    settings = trl.GRPOConfig(
      output_dir=folder,
      max_steps=steps,
      per_device_train_batch_size=len(rows) * size // micro_batches,
      gradient_accumulation_steps=micro_batches,
      gradient_checkpointing=False,  # It would trade time for memory.
      num_generations=size,
      max_completion_length=workload.new_tokens,
      generation_kwargs={"min_new_tokens": workload.new_tokens},
      learning_rate=workload.learning_rate,
      beta=0.0,
      bf16=False,
      use_cpu=True,
      shuffle_dataset=False,
      save_strategy="no",
      report_to="none",
      disable_tqdm=True,
    )
    trl.GRPOTrainer(
      model=transformers.AutoModelForCausalLM.from_pretrained(workload.model, dtype=torch.float32),
      processing_class=tokenizer,
      reward_funcs=score,
      args=settings,
      train_dataset=datasets.Dataset.from_list(rows * steps),
      callbacks=[clock],
    ).train()
  timed = [Step(seconds, *counts) for seconds, counts in zip(clock.seconds, work, strict=True)]
  report(timed, f"TRL {trl.__version__}, torch {torch.__version__}")


if __name__ == "__main__":
  main(WORKLOADS[sys.argv[1]], int(sys.argv[2]), int(sys.argv[3]))
