"""This module says where the recorded studies show that a method's mechanism matters."""

from collections.abc import Mapping

from agentrl_jax.analysis.comparisons import FASTER, NO_HIGHER, Json
from agentrl_jax.analysis.runs import AXES
from agentrl_jax.analysis.verdicts import Outcome

# Each line has a study, the two arms of a comparison in its order, and the methods that it tests.
# The arms must differ in such a method, or in a key that makes its mechanism.
LINKS = [
  ("branching", "ARPO", "GRPO", "arpo"),
  ("branching", "ARPO", "random forks", "arpo"),
  ("branching", "AEPO's forks", "random forks", "aepo"),
  ("chain_of_agents", "Chain-of-Agents", "bare actions", "chain_of_agents"),
  ("chain_of_agents", "team", "Chain-of-Agents", "chain_of_agents"),
  ("clip_higher", "clip-higher", "GRPO", "dapo grpo_tcr"),
  ("clip_higher", "CISPO", "GRPO", "cispo"),
  ("dynamic_sampling", "dynamic sampling", "GRPO", "dapo"),
  ("dynamic_sampling", "dynamic sampling", "larger batch", "dapo"),
  ("dynamic_sampling", "StarPO-S", "GRPO", "starpo_s"),
  ("estimators", "PPO sparse", "RLOO sparse", "ppo"),
  ("exploration_aids", "PPO++", "PPO", "ppo_pp"),
  ("exploration_aids", "snapshots", "PPO", "snapshot"),
  ("exploration_aids", "AggreVaTeD", "PPO", "aggrevated"),
  ("exploration_aids", "LATR", "GRPO", "latr"),
  ("exploration_aids", "REX-RAG", "GRPO, search", "rex_rag"),
  ("exploration_aids", "REX-RAG", "uncorrected", "rex_rag"),
  ("grounding", "GUI-G1", "hits", "gui_g1"),
  ("grounding", "GUI-G1", "IoU", "gui_g1"),
  ("grounding", "dynamic", "loose", "dynamic_iou"),
  ("grounding", "dynamic", "strict", "dynamic_iou"),
  ("in_context", "AD", "experts", "algorithm_distillation"),
  ("in_context", "LHF, noisy", "AD, noisy", "lhf"),
  ("in_context", "LHF", "AD", "lhf"),
  ("in_context", "T2MIR", "dense", "t2mir"),
  ("in_context", "ReLIC", "PPO", "relic"),
  ("in_context", "ReLIC", "PPO, more epochs", "relic"),
  ("in_context", "ReLIC", "no sink", "relic"),
  ("information_gain", "IGPO", "GRPO", "igpo"),
  ("length_bias", "GRPO", "Dr. GRPO", "dr_grpo"),
  ("length_bias", "GRPO", "token mean", "dapo grpo_tcr lite_ppo"),
  ("length_bias", "GRPO", "overlong penalty", "dapo"),
  ("long_horizon", "GiGPO", "GRPO", "gigpo"),
  ("long_horizon", "Stratified GRPO", "GRPO", "stratified_grpo"),
  ("long_horizon", "ScalingInter", "GRPO", "scaling_inter"),
  ("long_horizon", "SPEAR", "GRPO", "spear"),
  ("noisy_tools", "SimpleTIR", "GRPO", "simpletir"),
  ("noisy_tools", "GRPO-RoC", "GRPO", "grpo_roc"),
  ("noisy_tools", "GRPO", "GRPO-RoC", "grpo_roc"),
  ("noisy_verifier", "backward", "uncorrected", "backward_correction"),
  ("noisy_verifier", "forward", "uncorrected", "forward_correction"),
  ("off_policy_critics", "ArCHer", "PPO", "archer"),
  ("off_policy_critics", "ArCHer", "PPO, separate critic", "archer"),
  ("off_policy_critics", "ArCHer", "no buffer", "archer"),
  ("off_policy_critics", "Digi-Q", "filtered cloning", "digi_q"),
  ("process_rewards", "OPRL", "outcome only", "oprl"),
  ("process_rewards", "PRIME", "outcome only", "prime"),
  ("process_rewards", "SPA-RL", "outcome only", "spa_rl"),
  ("process_rewards", "PAV", "outcome only", "pav"),
  ("ranking_credit", "Rank-GRPO", "GRPO", "rank_grpo"),
  ("ranking_credit", "VPO", "GRPO", "vpo"),
  ("ranking_credit", "DW-GRPO", "GRPO", "dw_grpo"),
  ("ranking_credit", "Text2Grad", "PPO", "text2grad"),
  ("replay", "replay", "GRPO", "replay_grpo dart"),
  ("replay", "self-imitation", "GRPO", "spear"),
  ("replay", "prioritized", "GRPO", "prioritized"),
  ("search_self_play", "SSP", "no check", "ssp"),
  ("search_teams", "MMOA-RAG", "frozen rewriter", "mmoa_rag"),
  ("search_teams", "MMOA-RAG", "frozen selector", "mmoa_rag"),
  ("search_teams", "MMOA-RAG", "frozen generator", "mmoa_rag"),
  ("search_teams", "CoSearch", "frozen ranker", "cosearch"),
  ("search_teams", "planner", "planner, alpha 0.25", "search_planner"),
  ("self_play", "random opponent", "SPIRAL", "spiral"),
  ("self_play", "raw returns", "SPIRAL", "spiral"),
  ("self_play", "SPIRAL", "league", "league"),
  ("self_play", "SPIRAL, no KL", "league, no KL", "league"),
  ("staleness", "truncated", "uncorrected", "dart"),
  ("team_pipelines", "CODA", "one run", "coda"),
  ("team_pipelines", "validator", "vote", "mars_sql"),
  ("team_pipelines", "try and see", "ReAd", "read"),
  ("team_pipelines", "untrained critic", "ReAd", "read"),
  ("teams", "CoMAS", "untrained solvers", "comas"),
  ("teams", "no critic", "CoMAS", "comas"),
  ("teams", "PPO", "CORY", "cory"),
  ("teams", "CORY", "PPO", "cory"),
  ("teams", "MARS2", "one agent", "mars2"),
  ("thinking_with_images", "no bonus", "one turn", "visual_tools"),
  ("thinking_with_images", "DeepEyes", "no bonus", "deepeyes"),
  ("thinking_with_images", "DeepEyes", "unconditional", "deepeyes"),
  ("tool_cost", "GRPO", "OTC", "otc"),
  ("tricks", "Dr. GRPO", "GRPO", "dr_grpo"),
  ("tricks", "DAPO", "GRPO", "dapo"),
  ("tricks", "Lite PPO", "GRPO", "lite_ppo"),
  ("tricks", "GSPO", "GRPO", "gspo"),
  ("tricks", "CISPO", "GRPO", "cispo"),
  ("without_policy_gradient", "expert iteration", "RFT", "expert_iteration"),
  ("without_policy_gradient", "DPO", "expert iteration", "dpo"),
  ("without_policy_gradient", "ORPO", "expert iteration", "orpo"),
  ("without_policy_gradient", "hindsight", "immediate ratings", "hindsight"),
]


def comparisons_of(results: Json, arm: str, than: str) -> list[Json]:
  """This lists a study's comparisons of two arms, but none of its controls."""
  return [each for each in results["comparisons"] if (each["arm"], each["than"]) == (arm, than)]


def _sentence(comparison: Json, metric: str) -> str:
  """This says which arm had the higher value, which for a cost or a length is the worse one."""
  where = f" on {comparison['task']}" * bool(comparison["task"])
  measure, words = comparison.get("metric", metric), ("higher", "lower")
  if comparison.get("kind") == FASTER:
    measure, words = (
      f"{AXES[comparison['cost']]} to {comparison['threshold']:g}",
      ("lower", "higher"),
    )
  relation = {
    Outcome.BETTER: f"was {words[0]} than",
    Outcome.WORSE: f"was {words[1]} than",
    Outcome.NO_GAIN: f"was not usefully {words[0]} than",
    Outcome.UNRESOLVED: "is unresolved against",
  }[comparison["outcome"]]
  return f"{comparison['arm']} {relation} {comparison['than']} in {measure}{where}"


def findings(method: str, studies: Mapping[str, Json]) -> list[str]:
  """This returns a line of Markdown for every outcome that bears on a method.

  A mechanism is shown if a comparison stated that an arm is better, and the arm was.
  """
  lines, is_shown = [], False
  for study, arm, than, methods in LINKS:
    if method not in methods.split() or not (results := studies.get(study)):
      continue
    link = f"[`{study}`](results.md#{study})"
    if results["uninformative"]:
      lines.append(f"{link} is uninformative.")
      continue
    for each in comparisons_of(results, arm, than):
      shows = each["outcome"] == Outcome.BETTER and each.get("kind") != NO_HIGHER
      text = _sentence(each, results["design"]["metric"])
      lines.append(f"{link}: **{text}**." if shows else f"{link}: {text}.")
      is_shown |= shows
  return ["No study shows a gain."] * (not is_shown) + list(dict.fromkeys(lines))
