"""This module implements test-time search: a guide picks one of many episodes of a task."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence

from agentrl_jax.core.records import Episode, Feedback, StopReason, Task, Turn
from agentrl_jax.core.seeding import Address
from agentrl_jax.rollout.context import RolloutContext
from agentrl_jax.rollout.runner import EpisodeRunner

# A guide, such as a PRM or a value head, scores each episode, whether it has finished or not.
Guide = Callable[[Sequence[Episode]], Sequence[float]]


@dataclasses.dataclass(eq=False)
class Node:
  """A node is an episode after some turns. Its children are the distinct next actions."""

  runner: EpisodeRunner
  prm_score: float = 0.0
  parent: "Node | None" = None
  children: "dict[str | None, Node]" = dataclasses.field(default_factory=dict)  # By action text.
  tries: int = 0  # This many next actions have been sampled. Equal ones make one child.
  proposals: int = 0  # So many of its parent's tries gave its action.
  visits: int = 0
  total: float = 0.0  # This is the sum of the scores that those visits backed up.


@dataclasses.dataclass
class Tree:
  """A tree holds the search on one task, and counts its tokens, steps and calls to the guide."""

  root: Node
  finished: list[Node] = dataclasses.field(default_factory=list)
  tokens: int = 0
  steps: int = 0
  scored: int = 0

  def best(self) -> Episode:
    """This returns the finished episode with the highest score, or the root's if there is none."""
    return max(self.finished, key=lambda node: node.prm_score, default=self.root).runner.so_far()


def _policy_view(episode: Episode) -> Episode:
  """This keeps what the policy knew when it ended its last action: no rewards and no task data."""

  def seen(turn: Turn) -> Turn:
    if turn is episode.turns[-1]:
      return Turn(turn.action, turn.text, Feedback())
    feedback = dataclasses.replace(turn.feedback, reward=0.0, success=False)
    return Turn(turn.action, turn.text, feedback)

  turns = tuple(map(seen, episode.turns))
  return Episode(Task(episode.task.id), episode.prompt, turns, StopReason.DONE)


def prm_scores(guide: Guide, episodes: Sequence[Episode]) -> list[float]:
  """This scores episodes without showing the guide their rewards. A failed one scores -inf."""
  valid = [_policy_view(episode) for episode in episodes if not episode.failed]
  scores = iter(guide(valid) if valid else ())
  return [-math.inf if episode.failed else next(scores) for episode in episodes]


class Forest:
  """A forest holds a search tree for each task, and samples their next steps in one batch.

  Creating it resets the tasks' environments. The rollout context closes them and all their forks.
  """

  def __init__(self, context: RolloutContext, guide: Guide, tasks: Mapping[Address, Task]) -> None:
    spec = context.worker.spec
    self._context, self._guide, self.max_turns = context, guide, spec.budgets.max_turns
    roots = [context.enter_context(EpisodeRunner(spec, task, at)) for at, task in tasks.items()]
    context.run(roots, turns=0)
    self.trees = [Tree(Node(root)) for root in roots]

  def plan(self) -> list[int]:
    """This plays each task once, at a cost to its tree, and returns how many turns that took."""
    forks = [
      self._context.fork(t.root.runner, (*t.root.runner.address, "plan"))
      if not t.root.runner.episode
      else t.root.runner
      for t in self.trees
    ]
    self._context.run([fork for fork in forks if not fork.episode])
    for tree, fork in zip(self.trees, forks, strict=True):
      tree.tokens += fork.so_far().policy_tokens
      tree.steps += len(fork.so_far().turns)
    return [max(len(fork.so_far().turns), 1) for fork in forks]

  def expand(self, wanted: Iterable[tuple[Tree, Node, int]]) -> None:
    """This samples the given number of next steps from each node, and scores the new children.

    Of several steps with the same action, only the first becomes a child.
    """
    tries = []
    for tree, node, count in wanted:
      for _ in range(0 if node.runner.episode else count):
        fork = self._context.fork(node.runner, (*node.runner.address, node.tries))
        tries.append((tree, node, fork))
        node.tries += 1
    self._context.run([fork for *_, fork in tries], turns=1)
    new: list[tuple[Tree, Node]] = []
    for tree, node, fork in tries:
      turns = fork.builder.turns[len(node.runner.builder.turns) :]  # Empty if the step raised.
      tree.tokens += sum(len(turn.action.tokens) for turn in turns)
      tree.steps += 1
      if (action := turns[0].text if turns else None) not in node.children:
        node.children[action] = Node(fork, parent=node)
        new.append((tree, node.children[action]))
      node.children[action].proposals += 1
    scores = prm_scores(self._guide, [child.runner.so_far() for _, child in new])
    for (tree, child), score in zip(new, scores, strict=True):
      child.prm_score, tree.scored = score, tree.scored + 1
      tree.finished += [child] if child.runner.episode else []


def beam_search(forest: Forest, budget: int, width: int) -> None:
  """This runs step-level beam search on every tree.

  Each round samples `budget` steps, and keeps the best budget / width that are unfinished.
  """
  beams, kept = [[tree.root] for tree in forest.trees], max(budget // width, 1)
  while any(beams):
    forest.expand(
      (tree, node, len(range(rank, budget, len(beam))))
      for tree, beam in zip(forest.trees, beams, strict=True)
      for rank, node in enumerate(beam)
    )
    children = ([child for node in beam for child in node.children.values()] for beam in beams)
    unfinished = ([child for child in own if not child.runner.episode] for own in children)
    beams = [sorted(own, key=lambda node: -node.prm_score)[:kept] for own in unfinished]


def tree_search(forest: Forest, budget: int, width: int, exploration: float) -> None:
  """This runs MCTS on every tree, with the guide's score in place of a simulation (PROPA).

  It takes up to as many steps as `budget` whole episodes could. A tree without a finished episode
  is then followed greedily until it has one.
  """
  width = min(width, budget)
  rounds = budget * forest.max_turns // width
  for done in itertools.count():
    trees = [tree for tree in forest.trees if not tree.root.runner.episode]
    if done >= rounds:
      unanswered = (t for t in trees if all(n.prm_score == -math.inf for n in t.finished))
      trees = [tree for tree in unanswered if _is_open(tree.root)]
    if not trees:
      return
    leaves = [_select(t.root, exploration) if done < rounds else _greedy(t.root) for t in trees]
    forest.expand((tree, leaf, width) for tree, leaf in zip(trees, leaves, strict=True))
    for leaf in leaves:
      for node in [child for child in leaf.children.values() if not child.visits] or [leaf]:
        _back_up(node, max(node.prm_score, 0))


def a_star(forest: Forest, budget: int, width: int, guide_weight: float) -> None:
  """This expands each tree's node of the lowest cost, until that is a finished one (ToolChain*).

  It takes up to as many steps as `budget` whole episodes could, and then only goes deeper.
  """
  width = min(width, budget)
  frontiers, plans = {n: [tree.root] for n, tree in enumerate(forest.trees)}, forest.plan()
  while frontiers:
    chosen = []
    for n, frontier in list(frontiers.items()):
      tree = forest.trees[n]
      node = min(frontier, key=lambda x: a_star_cost(x, plans[n], guide_weight))
      if node.runner.episode:
        tree.finished = [node]
        del frontiers[n]
      else:
        is_spent = tree.steps + width >= budget * forest.max_turns
        frontiers[n] = [] if is_spent else [other for other in frontier if other is not node]
        chosen.append((n, node))
    forest.expand((forest.trees[n], node, width) for n, node in chosen)
    for n, node in chosen:
      frontiers[n] += node.children.values()


def a_star_cost(node: Node, planned_turns: int, guide_weight: float) -> float:
  """This returns g + h, where h is the share of the planned turns that an unfinished node has left.

  Each step adds (1 - score)^a (1 - share)^(1 - a) to g, for the guide's score, the share of the
  tries that proposed the step, and the guide's weight a.
  """
  if node.prm_score == -math.inf:
    return math.inf
  cost = 0.0 if node.runner.episode else max(1 - len(node.runner.turns) / planned_turns, 0)
  while node.parent:
    doubt, rarity = 1 - min(max(node.prm_score, 0), 1), 1 - node.proposals / node.parent.tries
    cost, node = cost + doubt**guide_weight * rarity ** (1 - guide_weight), node.parent
  return cost


def _select(node: Node, exploration: float) -> Node:
  """This descends to the node to expand by UCT: mean score + exploration sqrt(2 ln N_parent / N).

  Progressive widening gives a node sqrt(N) tries, because its first few could all be wrong.
  """
  while node.children and node.tries**2 >= node.visits:
    spread, children = 2 * math.log(node.visits), list(node.children.values())
    bounds = [c.total / c.visits + exploration * (spread / c.visits) ** 0.5 for c in children]
    node = children[bounds.index(max(bounds))]
  return node


def _greedy(node: Node) -> Node:
  while node.children:
    node = max(filter(_is_open, node.children.values()), key=lambda n: n.total / n.visits)
  return node


def _is_open(node: Node) -> bool:
  """This says whether the node leads to an unfinished leaf."""
  return any(map(_is_open, node.children.values())) if node.children else not node.runner.episode


def _back_up(node: Node | None, prm_score: float) -> None:
  while node:
    node.visits, node.total, node = node.visits + 1, node.total + prm_score, node.parent
