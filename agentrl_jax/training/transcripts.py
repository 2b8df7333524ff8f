"""Episodes as JSON for the run directory, and as text for a terminal."""

import dataclasses
import re
from typing import Any

from agentrl_jax.records import Episode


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
  outcome = "success" if episode["success"] else "failure"
  lines.append(("result", f"{outcome}, reward {episode['reward']:g}, stop: {episode['stop']}"))
  return "\n".join(f"{speaker:>8} | {_printable(text)}" for speaker, text in lines if text)


def _printable(text: str) -> str:
  """Control characters from a model or a tool must not reach the terminal."""
  text = re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]", lambda c: ascii(c[0])[1:-1], text)
  return text.strip().replace("\n", f"\n{'':>8} | ")
