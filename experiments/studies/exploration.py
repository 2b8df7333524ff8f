"""This study tests whether an agent that only maximises reward learns to explore.

The agent plays a block of episodes in one context. Each ablation removes one thing that it may
need: a task that recurs in the block, the memory of earlier episodes, or credit across episodes.
"""

from agentrl_jax import load_config
from agentrl_jax.ablation import Higher, Reference, Study, Tune

_BANDIT = {
  "env.name": "bandit",
  "env.bandit.pulls": 1,
  "env.bandit.gap": 1.0,
  "steps": 48,
  "eval.every": 16,
}
_GRIDWORLD = {
  "env.name": "dark_room",
  "env.dark_room.size": 3,
  "env.dark_room.steps": 1,
  "env.dark_room.once": True,
  "env.dark_room.unseen_goals": False,  # The goal is hidden, so training on all four is fair.
  "model.width": 64,
  "steps": 64,
  "eval.every": 32,
}
_TASKS = {"bandit": _BANDIT, "gridworld": _GRIDWORLD}
_ONE_EPISODE = {"env.bandit.pulls": 4, "env.block.episodes": 1}  # Baselines get the same pulls.


def get_study() -> Study:
  base = load_config("tool_chain")  # It has a one-layer policy, and a cold start of random play.
  base.method = "ppo"
  base.env.block.episodes = 4
  base.cold_start.batch_size = 16
  base.cold_start.learning_rate = 3e-3
  base.rollout.tasks = 32
  base.rollout.group_size = 1
  base.rollout.max_tokens = 64
  base.rollout.max_turn_tokens = 2
  base.rollout.call_seconds = 0.0  # A simulator's calls are quicker without a time limit.
  base.advantage.name = "turn_gae"
  base.advantage.lam = 0.5
  base.advantage.boundary_gamma = 0.5
  base.loss.entropy_coef = 0.03
  base.learner.epochs = 2
  base.learner.minibatches = 2
  base.learner.micro_batch_tokens = 512
  base.eval.temperature = 0.0  # Evaluation is greedy, since sampling would explore by itself.
  others: dict[str, dict[str, object]] = {
    "no structure": {"env.block.same_task": False},
    "no memory": {"env.block.context": "episode"},
    "no credit": {"advantage.boundary_gamma": 0.0},
    "untrained": {"steps": 0},
  }
  return Study(
    paper="Exploitation Is All You Need... for Exploration (Rentschler and Roberts 2025)",
    claim="With no reward for novelty, an agent learns to explore if the task recurs and it has "
    "memory. Without either it earns less, on a bandit and on a gridworld. On the bandit it still "
    "explores without long-horizon credit.",
    base=base,
    tasks=_TASKS,
    arms={"full": {}, **others},
    seeds=range(3000, 3010),
    tune=Tune(
      {"optimizer.learning_rate": [7.5e-4, 1.5e-3, 3e-3]}, like=dict.fromkeys(others, "full")
    ),
    metric="reward",
    margin=0.02,
    control=[Higher("full", than="untrained", task=task) for task in _TASKS],
    comparisons=[
      *(
        Higher("full", than=arm, task=task)
        for task in _TASKS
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
    differences="Our account of the paper is from memory, and has not been checked against code. "
    "The paper trains a 3B Llama by DQN, on blocks of about 30 consecutive episodes. Here a "
    "one-layer policy is trained by turn-level PPO with an entropy bonus, and is evaluated "
    "greedily. A block is four pulls of a bandit in which one of three arms pays, or four one-move "
    "episodes in a dark room whose goal is next to the start. That room is close to a bandit "
    "itself. These sizes and the bonus were chosen in trials on other seeds, in which short runs "
    'learned less on larger tasks. "No structure" draws a new task for each episode, "no memory" '
    'hides the earlier episodes, and "no credit" passes no return back to them. The controls test '
    "that the policy does not explore as well before RL. Without structure or memory, no policy "
    "can use one episode in the next, so those two arms are a floor at any learning rate, and all "
    "arms take the full agent's. The oracle knows the hidden task, so no policy can reach 1. UCB1 "
    "and Thompson sampling do not know that only one arm pays. On both tasks it is optimal to "
    "maximise the current episode's reward, so they cannot show the loss without long-horizon "
    "credit that the paper finds on its gridworld.",
  )
