"""Times TRL's GRPOTrainer on images, in TRL's own environment."""

import argparse
import tempfile
import time
from typing import Any

import datasets
import torch
import transformers
import trl

from benchmarks import visual, workloads
from benchmarks.run_trl import Clock


def main(steps: int, micro_batch: int) -> None:
  model = transformers.AutoModelForImageTextToText.from_pretrained(
    visual.MODEL, dtype=torch.float32, attn_implementation="sdpa"
  )
  for frozen in (model.model.vision_model, model.model.connector):
    frozen.requires_grad_(False)
  tokenizer, clock = transformers.AutoTokenizer.from_pretrained(visual.MODEL), Clock()
  size = {"longest_edge": visual.SIDE}
  images = transformers.Idefics3ImageProcessorPil.from_pretrained(visual.MODEL, size=size)
  processor = transformers.Idefics3Processor(images, tokenizer, 64, tokenizer.chat_template)
  content = [{"type": "image", "image": visual.image(0)}, {"type": "text", "text": visual.QUESTION}]
  [prompt] = processor.apply_chat_template(
    [[{"role": "user", "content": content}]], add_generation_prompt=True, tokenize=True
  )

  def score(completions: Any, completion_ids: Any, **_: Any) -> list[float]:
    rewards = [workloads.reward(str(completion)) for completion in completions]
    step = clock.steps[-1]
    step.sampling_seconds = time.perf_counter() - clock.started
    step.prompt_tokens = len(prompt) * len(completions)
    step.sampled_tokens = sum(map(len, completion_ids))
    step.tied_groups = workloads.tied_groups(rewards, visual.GROUP_SIZE)
    return rewards

  messages = [{"role": "user", "content": visual.QUESTION}]
  rows = [{"prompt": messages, "image": visual.image(n)} for n in range(steps * visual.PROMPTS)]
  with tempfile.TemporaryDirectory() as folder:
    settings = trl.GRPOConfig(
      output_dir=folder,
      max_steps=steps,
      per_device_train_batch_size=micro_batch,
      gradient_accumulation_steps=visual.PROMPTS * visual.GROUP_SIZE // micro_batch,
      activation_checkpointing=False,
      optim="adamw_torch_fused",
      num_generations=visual.GROUP_SIZE,
      max_completion_length=visual.REPLY_TOKENS,
      generation_kwargs={"min_new_tokens": visual.REPLY_TOKENS},
      learning_rate=workloads.LEARNING_RATE,
      beta=0.0,
      bf16=False,
      use_cpu=True,
      shuffle_dataset=False,
      save_strategy="no",
      report_to="none",
      disable_tqdm=True,
    )
    trl.GRPOTrainer(
      model=model,
      processing_class=processor,
      reward_funcs=score,
      args=settings,
      train_dataset=datasets.Dataset.from_list(rows),
      callbacks=[clock],
    ).train()
  workloads.report(clock.steps, f"TRL {trl.__version__}, torch {torch.__version__}")


if __name__ == "__main__":
  parser = argparse.ArgumentParser()
  parser.add_argument("steps", type=int)
  parser.add_argument("--micro-batch", type=int, required=True, help="in episodes")
  main(**vars(parser.parse_args()))
