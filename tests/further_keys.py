"""The one further key without which each of these methods is refused."""

JUDGED = "ppr", "atom_searcher", "agent_evolver", "text2grad"
FURTHER_KEYS = {
  **dict.fromkeys(JUDGED, "prm.judge=builtins:len"),
  **dict.fromkeys(("training_free_grpo", "playbook"), "memory.writer=successes"),
  "distill": "distill.teacher=a",
  "t2mir": "model.task_experts=4",
  "mars2": "env.team=mars2",
  "muon_clip": "optimizer.name=muon",
  "reseek": "env.verdicts=true",
}
