"""Small random checkpoints that see, and what transformers makes of their inputs."""

import json
from pathlib import Path

import matplotlib
import numpy as np
import PIL.Image
import tokenizers

from agentrl_jax.core.records import Episode, Feedback, Origin, StopReason, Task, Turn
from agentrl_jax.core.sampling import Sampling
from agentrl_jax.inference.engine import Stop
from agentrl_jax.inference.engine_config import EngineConfig, stop_compiler
from agentrl_jax.inference.paged import PagedEngine
from agentrl_jax.rollout.episode import prompt_segment
from agentrl_jax.text.image_formats import context_segment
from tests import support
from tests.inference import test_paged

SAMPLES = Path(matplotlib.get_data_path(), "sample_data")
PHOTOGRAPH, LOGO = SAMPLES / "grace_hopper.jpg", SAMPLES / "logo2.png"  # The logo is transparent.
MARKERS = {"idefics3": "<image>", "qwen": "<|vision_start|><|image_pad|><|vision_end|>"}
SPECIALS = {
  "idefics3": [
    *("<image>", "<fake_token_around_image>", "<global-img>"),
    *(f"<row_{r}_col_{c}>" for r in (1, 2, 3) for c in (1, 2, 3)),
  ],
  "qwen": ["<|image_pad|>", "<|vision_start|>", "<|vision_end|>"],
}
TEMPLATE = (
  "{% for m in messages %}<|im_start|>{{ m.role }}\n{% for x in m.content %}"
  "{{ 'MARKER' if x.type == 'image' else x.text }}{% endfor %}<|im_end|>\n{% endfor %}"
  "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def noise(seed, height=32, width=32):
  return np.random.default_rng(seed).integers(256, size=(height, width, 3), dtype=np.uint8)


def write(transformers, kind, folder):
  """This saves a random model of a kind, and returns it with its image processor."""
  import torch

  text = {**support.LLAMA_SHAPE, "hidden_size": 32, "eos_token_id": 2, "pad_token_id": 0}
  text |= {"bos_token_id": 0}
  if kind == "idefics3":
    tower = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2}
    tower |= {"num_attention_heads": 2, "image_size": 32, "patch_size": 4}
    config = transformers.Idefics3Config(
      text_config=text | {"model_type": "llama"}, vision_config=tower, image_token_id=300
    )
    config.pad_token_id = 0
    sizes = {"size": {"longest_edge": 64}, "max_image_size": {"longest_edge": 32}}
    images = transformers.Idefics3ImageProcessorPil(**sizes)
  else:
    tower = {"hidden_size": 16, "intermediate_size": 24, "depth": 3, "num_heads": 2}
    tower |= {"patch_size": 4, "window_size": 16, "fullatt_block_indexes": [1]}
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [1, 1, 2]}
    config = transformers.Qwen2_5_VLConfig(
      text_config=text | {"rope_parameters": rope},
      vision_config=tower | {"out_hidden_size": 32},
      image_token_id=300,
      vision_start_token_id=301,
      vision_end_token_id=302,
      video_token_id=303,
    )
    images = transformers.Qwen2VLImageProcessorPil(patch_size=4, min_pixels=256, max_pixels=2400)
  torch.manual_seed(0)
  model = transformers.AutoModelForImageTextToText.from_config(config).eval()
  with torch.no_grad():
    for name, weight in model.named_parameters():
      weight.normal_(float("norm" in name and "bias" not in name), 0.2)
  model.save_pretrained(folder)
  images.save_pretrained(folder)
  tokenizer = tokenizers.Tokenizer.from_str(support.byte_level_json())
  tokenizer.add_special_tokens(SPECIALS[kind])
  tokenizer.save(str(folder / "tokenizer.json"))
  template = TEMPLATE.replace("MARKER", MARKERS[kind])
  (folder / "chat_template.json").write_text(json.dumps({"chat_template": template}))
  (folder / "tokenizer_config.json").write_text("{}")
  return model, images


def engine_for(decoder, params, chat, max_tokens=320, **choices):
  config = EngineConfig(decoder, stop_compiler(decoder, chat.pieces), max_tokens, 4)
  vars(config).update(choices)
  (engine := PagedEngine(config)).load(params, version=0)
  return engine


def sampled(engine, chat, prompts, later=(), length=5):
  """Each prompt gets a reply, then an observation with any `later` images, and a second reply."""

  def replies(contexts):
    requests = [engine.generate(x, Stop(), length, 3, Sampling()) for x in contexts]
    return test_paged.finish(engine, requests)

  firsts = replies([prompt_segment(chat, prompt) for prompt in prompts])
  tokens = chat.follow_up("And now?", closed=False, images=later)
  seconds = replies([context_segment(tokens, Origin.OBSERVATION, first) for first in firsts])
  turns = [
    (Turn(a, "", Feedback("And now?", images=later)), Turn(b, "", Feedback()))
    for a, b in zip(firsts, seconds, strict=True)
  ]
  return [
    Episode(Task(""), tuple(x), own, StopReason.DONE) for x, own in zip(prompts, turns, strict=True)
  ]


def sampler_logprobs(episodes):
  return np.array([[x for turn in each.turns for x in turn.action.logprobs] for each in episodes])


def logprobs_by(model, processor, episode, token_count):
  """These are a transformers model's log-probabilities of the policy's tokens, as a tensor."""
  import torch

  last = episode.turns[-1].action
  tokens, is_image = torch.tensor([last.all_tokens()]), []
  for segment in last.path():
    own = {x.start + n for x in segment.media for n in range(x.length)}
    is_image += [int(n in own) for n in range(len(segment.tokens))]
  shown = [*episode.prompt, *(turn.feedback for turn in episode.turns)]
  images = [PIL.Image.fromarray(x.pixels) for each in shown for x in each.images]
  inputs = dict(processor([images], return_tensors="pt"))
  if "image_grid_thw" in inputs:
    inputs["mm_token_type_ids"] = torch.tensor([is_image])
  logprobs = model(input_ids=tokens, **inputs).logits[0, :, :token_count].log_softmax(-1)
  spans = (
    range(len(turn.action.parent.all_tokens()), len(turn.action.all_tokens()))
    for turn in episode.turns
  )
  return torch.stack([logprobs[n - 1, tokens[0, n]] for span in spans for n in span])
