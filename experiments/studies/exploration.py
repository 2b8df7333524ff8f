"""Does an agent that only maximises reward learn to explore, and what does it need for that?"""

from agentrl_jax import default_config
from agentrl_jax.ablation import Higher, Reference, Study

_BANDIT = {
  "env.name": "bandit",
  "env.bandit.pulls": 1,
  "env.block.episodes": 6,
  "rollout.tasks": 64,
  "steps": 100,
  "eval.every": 20,
}
_GRIDWORLD = {
  "env.name": "dark_room",
  "env.dark_room.size": 3,
  "env.dark_room.steps": 2,
  "env.dark_room.once": True,
  "env.dark_room.unseen_goals": False,  # The goal is hidden, so knowing all eight is no shortcut.
  "env.block.episodes": 5,
  "rollout.tasks": 32,
  "steps": 160,
  "eval.every": 32,
}
_ONE_EPISODE = {"env.bandit.pulls": 6, "env.block.episodes": 1}  # The same arms and pulls.


def get_study() -> Study:
  base = default_config()
  base.method = "ppo"
  base.model.layers = 2
  base.cold_start.steps = 60
  base.cold_start.batch_size = 16
  base.cold_start.expert_rate = 0.0  # It teaches the format, and no way to explore.
  base.rollout.group_size = 1
  base.rollout.max_turns = 10
  base.rollout.max_tokens = 128
  base.rollout.max_turn_tokens = 2
  base.advantage.name = "turn_gae"
  base.advantage.lam = 0.8
  base.advantage.boundary_gamma = 0.9
  base.learner.minibatches = 2
  base.learner.micro_batch_tokens = 512
  base.optimizer.learning_rate = 1e-3
  base.optimizer.warmup_steps = 10
  base.eval.tasks = 256
  base.eval.temperature = 0.0  # Sampling would explore by itself.
  return Study(
    paper="Exploitation Is All You Need... for Exploration (Rentschler and Roberts 2025)",
    claim="With no bonus, an agent learns to explore if the task recurs and it has memory. Without "
    "either it earns less, on a bandit and on a gridworld. On the bandit it still explores without "
    "long-horizon credit.",
    base=base,
    tasks={"bandit": _BANDIT, "gridworld": _GRIDWORLD},
    arms={
      "full": {},
      "no structure": {"env.block.same_task": False},
      "no memory": {"env.block.context": "episode"},
      "no credit": {"advantage.boundary_gamma": 0.0},
    },
    metric="reward",
    threshold=0.25,
    margin=0.02,
    comparisons=[
      *(
        Higher("full", than=arm, task=task)
        for task in ("bandit", "gridworld")
        for arm in ("no structure", "no memory")
      ),
      Higher("no credit", than="no memory", task="bandit"),
    ],
    references=[
      Reference("random"),
      Reference("oracle"),
      Reference("ucb1", "bandit", _ONE_EPISODE),
      Reference("thompson", "bandit", _ONE_EPISODE),
    ],
    scale=("random", "oracle"),
    differences="Our account of the paper's set-up is recalled, not checked against code: it "
    "trains a 3B Llama by DQN, on blocks of about 30 episodes. Here a two-layer policy from "
    "scratch is trained by turn-level PPO and evaluated greedily, on blocks of six pulls of three "
    "arms, and of five two-move episodes in a 3 by 3 dark room. The oracle knows the hidden task, "
    "so no player can reach 1. Without structure or memory no policy can use one episode in the "
    "next, so those arms show the floor, and the test is whether the full agent leaves it. UCB1 "
    "and Thompson sampling do not know that one arm is far better than the rest, which the policy "
    "can learn. Playing for the current episode is close to the best play on both tasks, so they "
    "cannot show the loss without long-horizon credit that the paper finds on its gridworld.",
  )
