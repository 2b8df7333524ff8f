"""A policy from scratch sees: its fast paths equal a plain pass, and its runs keep their images."""

import base64
import dataclasses
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import agentrl_jax
from agentrl_jax import InputError, cli
from agentrl_jax.core.images import Image, data_url
from agentrl_jax.core.records import Message
from agentrl_jax.data.conversations import read_conversations
from agentrl_jax.data.steps import read_examples
from agentrl_jax.endpoint import ApiError, parse_request
from agentrl_jax.endpoint.rendering import Renderer
from agentrl_jax.envs.agent.history import _extended
from agentrl_jax.learner.gradients import LossInputs
from agentrl_jax.learner.update import Batch
from agentrl_jax.models.vision.tower import Tower
from agentrl_jax.text.calls import SYNTAXES
from agentrl_jax.text.image_formats import context_segment
from tests import support
from tests.vision import checkpoints
from tests.vision.test_pretrained import learner_for
from tests.vision.test_records import CHAT, SHOWN, A, B, C, huge_png, text_of

COUNT = len(CHAT.pieces)
SEEING = dataclasses.replace(
  support.TINY, tower=Tower("patches", CHAT.images, 4, side=2), token_count=COUNT
)
# The images lie in whole pages of the cache, and in the last one, which is partly filled.
PROMPTS = [[Message("user", "look here " * 6, images=x)] for x in ([A, B], [A, C], [B, A], [A, B])]
RUN = (
  "env.name=zoom model.image_size=32 rollout.max_tokens=96 rollout.max_turns=2 cold_start.steps=40"
)


def plain_features(weights, image):
  patches = [image.pixels[r : r + 4, c : c + 4] / 127.5 - 1 for r in (0, 4) for c in (0, 4)]
  pixels = jnp.array(patches).transpose(0, 3, 1, 2)
  x = (
    0.3 * pixels.reshape(4, -1) @ weights["patch"].T + 2 * pixels.mean((2, 3)) @ weights["colour"].T
  )
  x = jax.nn.gelu(x + weights["patch_bias"]) @ weights["output"].T
  own, shared = (
    y / jnp.sqrt((y**2).mean(-1, keepdims=True) + 1e-3) for y in (x - x.mean(0), x.mean(0))
  )
  places = jnp.array([row + column for row in weights["row"] for column in weights["column"]])
  return (own + shared / 4) * weights["final_norm"] / 4 + places - places.mean(0)


def plain_logprobs(params, episode):
  """The features join the table of embeddings, under ids of their own."""
  tokens, acted, table = [], [], [params["embedding"]]
  for segment in episode.turns[-1].action.path():
    own = list(segment.tokens)
    for tile, start, length in segment.media:
      own[start : start + length] = range(first := sum(map(len, table)), first + length)
      table.append(plain_features(params["vision"], tile.image))
    acted += range(len(tokens), len(tokens) + len(own)) if segment.logprobs else ()
    tokens += own
  tokens, acted = np.array(tokens), np.array(acted)
  logits, _ = support.plain_forward(params | {"embedding": jnp.concatenate(table)}, tokens, SEEING)
  return jax.nn.log_softmax(logits)[acted - 1, tokens[acted]]


@pytest.fixture(scope="module")
def sampled():
  params = support.random_params(decoder := support.decoder(architecture=SEEING))
  engine = checkpoints.engine_for(decoder, params, CHAT, distinct_rows=2)
  return params, checkpoints.sampled(engine, CHAT, PROMPTS, [C])


def test_the_cache_keeps_different_images_apart(sampled):
  params, episodes = sampled
  ours, plain = (
    checkpoints.sampler_logprobs(episodes),
    jax.jit(lambda x: [plain_logprobs(x, e) for e in episodes]),
  )
  np.testing.assert_allclose(ours, plain(params), atol=1e-4)
  assert len({row.round(3).tobytes() for row in ours}) == 3


@pytest.mark.parametrize("mesh", [(1, 1, 1), (2, 1, 2)])
def test_packed_rows_give_the_plain_gradient(sampled, mesh):
  (params, episodes), decoder = sampled, support.decoder(mesh, architecture=SEEING)
  learner, batch = learner_for(decoder), Batch(episodes, LossInputs(), np.ones((4, 10), bool))
  ours, _ = learner.gradient(support.random_params(decoder), batch, np.arange(4))
  plain = jax.jit(jax.grad(lambda x: -sum(plain_logprobs(x, e).mean() for e in episodes) / 4))(
    params
  )
  support.assert_trees_close(ours, plain, atol=2e-5)
  assert np.abs(plain["vision"]["patch"]).max() > 1e-3


def test_a_packed_row_has_each_shared_image_once(sampled):
  learner = learner_for(support.decoder(architecture=SEEING))
  [batch] = learner.pack(sampled[1], (4, 10))
  assert (batch.images.index >= 0).sum() == 4 * (2 + 3 + 3)  # Three first images would be 9.
  assert (batch.images.tiles.places[:, 0, 0] == 0).sum() == 3
  with pytest.raises(InputError, match="reads only text"):
    learner_for(support.decoder()).pack(sampled[1], (4, 10))


def part(url):
  return {"type": "image_url", "image_url": {"url": url}}


def test_the_endpoint_shows_a_users_and_a_tools_images():
  call = {"id": "1", "function": {"name": "look", "arguments": "{}"}}
  messages = [
    {"role": "user", "content": [{"type": "text", "text": "here"}, part(data_url(A))]},
    {"role": "assistant", "tool_calls": [call]},
    {"role": "tool", "tool_call_id": "1", "content": [part(data_url(B))]},
  ]
  request = parse_request({"messages": messages})
  segment = context_segment(Renderer(CHAT, "tags", False).prompt(request), "prompt")
  text = f"<|user|>here{SHOWN}<|assistant|><look> {{}} </look> <result> {SHOWN} </result>"
  assert text_of(segment.tokens) == text and [x.tile.image for x in segment.media] == [A, B]


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
def test_the_endpoint_takes_only_sound_inline_images(tmp_path, serve):
  (file := tmp_path / "a.png").write_bytes(A.to_png())
  huge = f"data:image/png;base64,{base64.b64encode(huge_png()).decode()}"
  bad = dict.fromkeys(
    [f"{serve(lambda *_: b'')}/a.png", str(file), file.as_uri()], "must be inline"
  )
  bad |= {huge: "10000 by 10000", data_url(A)[:90]: "broken", "data:image/png;base64,*": "base64"}
  for url, problem in bad.items():
    with pytest.raises(ApiError, match=problem):
      parse_request({"messages": [{"role": "user", "content": [part(url)]}]})
  with pytest.raises(ApiError, match="may have 64 images"):
    parse_request({"messages": [{"role": "user", "content": [part(data_url(A))] * 65}]})


def test_an_agents_requests_that_differ_in_an_image_are_different_contexts():
  digests = {_extended(0, Message("user", "here", images=x)) for x in ([A], [B], [], [A])}
  assert len(digests) == 3


def test_a_policy_without_an_encoder_is_refused_before_it_trains(tmp_path):
  with pytest.raises(InputError, match=r"reads only text\. Set model\.image_size=32"):
    agentrl_jax.train(support.smoke(f"{RUN} model.image_size=0"), tmp_path)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
  folder = tmp_path_factory.mktemp("run")
  agentrl_jax.train(support.smoke(f"{RUN} steps=4 log.episodes_every=1 log.keep=1"), folder)
  return folder


@pytest.mark.slow
@pytest.mark.ci
class TestRuns:
  @pytest.mark.parametrize(
    "settings",
    [
      "replay.groups=2 replay.self_imitation=1.0 loss.kl_coef=0.1",
      "rollout.partial_tasks=2 method=ppo prm.name=rudder",
    ],
  )
  def test_it_resumes_exactly(self, tmp_path, settings):
    def train(name, steps):
      config = support.smoke(f"{RUN} {settings} optimizer.decay_steps=4 steps={steps}")
      return agentrl_jax.train(config, tmp_path / name)["params_sha256"]

    assert train("broken", 2) != train("broken", 4) == train("whole", 4)

  def test_it_stores_each_image_of_its_transcripts_once(self, run):
    rows = [row for file in run.glob("episodes/*") for row in support.read_rows(file)]
    named = {
      x for row in rows for each in row["prompt"] + row["turns"] for x in each.get("images", ())
    }
    stored = {file.stem: Image.decode(file.read_bytes()) for file in run.glob("images/*")}
    assert stored.keys() == named and all(name == x.sha256 for name, x in stored.items())
    assert any(turn.get("images") for row in rows for turn in row["turns"])

  def test_the_report_shows_them(self, run):
    page = (run / "report.html").read_text()
    styles = dict(
      re.findall(r"\.image-(\w+) \{ content: url\(data:image/webp;base64,([^)]+)", page)
    )
    assert {*re.findall(r'<img class="image-(\w+)"', page)} == styles.keys() != set()
    assert all(Image.decode(base64.b64decode(x)).sha256 == name for name, x in styles.items())

  def test_its_episodes_can_be_read_back_and_written_as_demonstrations(self, run, tmp_path):
    examples = read_examples(str(run), SYNTAXES["tags"])
    assert all(len(each.conversation.prompt[0].images) == 1 for each in examples)
    file = tmp_path / "shown.jsonl"
    cli.main(["eval", str(run), "--tasks=16", "--samples=2", f"--demonstrations={file}"])
    shown = [x.opened() for x in read_conversations(str(file), SYNTAXES["tags"], sees=lambda: True)]
    assert all(len(x.prompt[0].images) == 1 for x in shown)
    assert any(feedback.images for x in shown for _, feedback in x.exchanges)

  def test_it_chats_about_an_image_and_is_not_exported(self, run, tmp_path, capsys):
    policy = agentrl_jax.load_policy(run)
    asked = (
      [Message("user", "red", images=[A.to_pillow()])],
      [{"role": "user", "content": [part(data_url(A)), {"type": "text", "text": "red"}]}],
    )
    first, second = (policy.chat(x, temperature=1.0, seed=3) for x in asked)
    assert first == second and first.content
    assert cli.main(["export", str(run), f"--out={tmp_path / 'out'}"])
    assert "model.image_size" in capsys.readouterr().err
