"""Episodes as JSON for the run directory, and as text for a terminal."""

import dataclasses
from typing import Any

from agentrl_jax.records import Episode
from agentrl_jax.text.terminal import outcome_line, spoken


def to_json(episode: Episode) -> dict[str, Any]:
  return {
    "task": episode.task.id,
    "success": episode.success,
    "reward": episode.reward,
    "reward_parts": episode.reward_parts,
    "stop": episode.stop,
    "error": episode.error,
    "prompt": [dataclasses.asdict(message) for message in episode.prompt],
    "turns": [
      {
        "action": turn.text,
        "input_tokens": turn.action.parent.tokens if turn.action.parent else (),
        "action_tokens": turn.action.tokens,
        "observation": turn.feedback.observation,
        "reward_parts": dict(turn.feedback.reward_parts),
        "valid": bool(turn.feedback.valid),
        "new_context": turn.feedback.context is not None,
        "calls": [
          {"name": call.name, "arguments": call.arguments, "status": call.status}
          for call in turn.feedback.calls
        ],
      }
      for turn in episode.turns
    ],
  }


def to_text(episode: dict[str, Any]) -> str:
  lines = [(message["role"], message["content"]) for message in episode["prompt"]]
  for turn in episode["turns"]:
    lines += [("agent", turn["action"]), ("env", turn["observation"])]
  outcome = outcome_line(episode["success"], episode["reward"], episode["stop"])
  return "\n".join([*(spoken(speaker, text) for speaker, text in lines if text), outcome])
