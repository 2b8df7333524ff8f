"""Shows that a change leaves every method's result as it was, bit for bit.

Run this file from the root of each of two checkouts, on one machine, and compare what they wrote:

  python PATH/TO/tests/gate.py before.json [CASE ...]
  python tests/gate.py after.json [CASE ...] --against=before.json

It uses only the command line, so it also runs on earlier releases.
"""

import argparse
import contextlib
import dataclasses
import hashlib
import json
import os
import sys
import tempfile
from pathlib import Path

sys.path[0] = str(Path.cwd())
os.environ |= {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "8"}
os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = "1"

from agentrl_jax import cli  # noqa: E402
from agentrl_jax.envs import GraphSearch  # noqa: E402
from agentrl_jax.methods import METHODS  # noqa: E402
from tests import support  # noqa: E402

try:
  from experiments.survey_configs import TRIALS
except ImportError:  # No method of an earlier release has a config of its own.
  TRIALS = {}


def words_of(settings):
  return " ".join(f"{key}={x}".replace(" ", "") for key, x in settings.items())


COMMON = (
  "log.progress=false rollout.temperature=1.5 optimizer.learning_rate=3e-3 optimizer.decay_steps=4"
)
RECUR, LENIENT = "curriculum.pool=4", "env.name=__main__:Lenient env.search.hops=2"
WINDOW = "env.block.context=window env.block.window=1"
NOISY = "reward.false_negative=0.3 reward.weights.verifier_noise=1"
# These settings make each method's mechanism act within three steps.
NEEDED = {
  **dict.fromkeys(("replay_grpo", "dart", "prioritized"), RECUR),
  **dict.fromkeys(("otc", "router_r1", "c_grpo"), LENIENT),
  **dict.fromkeys(("backward_correction", "forward_correction"), NOISY),
  **dict.fromkeys(("ppr", "atom_searcher"), "prm.judge=__main__:judge"),
  "math_shepherd": "prm.rollouts=2 prm.forked_episodes=2",
  "pav": "prm.rollouts=2 prm.prover=start prm.updates=2",
  "dapo": "reward.overlong_share=1",
  "flow_grpo": WINDOW,
  "dcpo": f"{WINDOW} filter.contexts=1",
  "scaling_inter": "curriculum.horizon=[0.1,1]",
  "sasr": "imitation.gamma=0.2",
  "distill": "distill.teacher=teacher",
  "ssrl": f"{LENIENT} rollout.temperature=2.2",
  "spo": "reward.preference=__main__:briefer",
  **{
    name: f"{words_of(x.settings)} cold_start.steps=60 eval.tasks=4" for name, x in TRIALS.items()
  },
}
for name, more in {
  "coda": "phases=[{'env.coda.stage':'plan'}]",
  "ur2": RECUR,
  **dict.fromkeys(("cloze", "toolgen"), "phases=[]"),
}.items():
  NEEDED[name] = f"{NEEDED.get(name, '')} {more}"
CASES = {name: f"method={name} {NEEDED.get(name, '')}" for name in METHODS} | {
  "lora": "model.source=llama lora.rank=2 loss.kl_coef=0.1 loss.entropy_coef=0.1 "
  "env.instructions=false model.layers=3 model.width=64 model.mlp_width=128",
  "mesh": "method=ppo mesh.data=2 mesh.fsdp=2 mesh.tensor=2",
  "resumed": f"method=dart {RECUR} prm.name=prime loss.kl_target=1e-3 imitation.name=amft",
  "stale": "rollout.staleness=1 rollout.workers=2 rollout.slots=6",
  "few_slots": "method=arpo rollout.slots=5 rollout.group_size=6",
  "refined": "method=dapo loss.cov=kl loss.cov_share=0.5 loss.entropy_tokens=0.5",
  "levels": "env.search.hops=2 curriculum.levels={'hops':[1,2]} curriculum.threshold=0 "
  "curriculum.window=1 optimizer.schedule=cosine optimizer.weight_decay=0.1",
  "beam": "method=oprl eval.search.method=beam eval.search.budgets=[2,4]",
  "mcts": "method=ppo eval.search.method=mcts eval.search.guide=value eval.search.budgets=[2]",
}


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


def judge(episode):
  return [float(bool(turn.progressed)) for turn in episode.turns]


def launch(settings, *flags, config="smoke"):
  overrides = [f"--config.{each}" for each in f"{COMMON} {settings}".split()]
  assert cli.main(["launch", f"--config={config}", *flags, *overrides]) == 0


def logs_sha256(run):
  """Hashes the logs and transcripts, without their timings."""
  rows = [
    {name: x for name, x in row.items() if not name.startswith(("time/", "tokens_per_second"))}
    for path in sorted([*run.glob("*.jsonl"), *run.glob("episodes/*.jsonl")])
    for row in support.read_rows(path)
  ]
  return hashlib.sha256(json.dumps(rows, sort_keys=True).encode()).hexdigest()


def measure(case):
  with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
    settings, hashes = CASES[case], []
    if case == "distill":
      launch("", "--workdir=teacher")
    if case == "lora":
      Path("llama").mkdir()
      support.write_llama(Path("llama"))
    for steps in (0, 2, 4) if case == "resumed" else (0, 3):
      launch(f"{settings} steps={steps}", config=TRIALS[case].config if case in TRIALS else "smoke")
      [run] = Path("runs").iterdir()
      hashes.append(json.loads((run / "summary.json").read_text())["params_sha256"])
    has_learnt = hashes[-1] != hashes[0] or (run / "notes.txt").exists()
    assert has_learnt, f"{case} left the weights of step 0 as they were"
    return {"directory": run.name, "params_sha256": hashes[-1], "logs_sha256": logs_sha256(run)}


def main():
  parser = argparse.ArgumentParser(description=__doc__)
  parser.add_argument("out", type=Path)
  parser.add_argument("cases", nargs="*", default=list(CASES))
  parser.add_argument("--against", type=Path)
  args, results, different = parser.parse_args(), {}, 0
  for case in args.cases:
    results[case] = measure(case)
    args.out.write_text(json.dumps(results, indent=2))
    before = json.loads(args.against.read_text())[case] if args.against else results[case]
    changed = [name for name in before if before[name] != results[case][name]]
    different += bool(changed)
    print(case, f"differs in {', '.join(changed)}" if changed else "ok", flush=True)
  sys.exit(f"{different} of {len(results)} cases differ." if different else 0)


if __name__ == "__main__":
  main()
