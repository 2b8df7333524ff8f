"""The customer: a script, or a model behind an OpenAI-compatible endpoint."""

from collections.abc import Callable, Sequence

from agentrl_jax.envs.support.shop import Case, Wish
from agentrl_jax.tools import http

STOP = "###STOP###"
SCRIPT = (
  "The customer can answer only a question about their email or a new city. Anything else that you "
  "say closes the matter, so say it last."
)
Dialogue = Sequence[str]  # The customer's lines and the agent's in turn, the customer's first.
User = Callable[[Case, Dialogue, int], str]  # The next line, given a seed.


def wish_text(wish: Wish, *, in_words: bool) -> str:
  return (
    f"I would like to {wish.kind} my {wish.order.item}."
    if in_words
    else f"{wish.kind} {wish.order.item}"
  )


def asks_for(line: str) -> str:
  """The fact that the agent asks for, if any."""
  line = line.lower().replace("e-mail", "email")
  return next((fact for fact in ("email", "city") if fact in line and "?" in line), "")


def wishes_settled(dialogue: Dialogue) -> int:
  """The script takes any line that asks for no fact as the end of one matter."""
  return sum(not asks_for(line) for line in dialogue[1::2])


def scripted(*, in_words: bool) -> User:
  """It reveals a fact only when asked, and raises one matter at a time."""

  def speak(case: Case, dialogue: Dialogue, seed: int) -> str:
    if (settled := wishes_settled(dialogue)) >= len(case.wishes):
      return STOP
    wish = case.wishes[settled]
    if fact := dialogue and asks_for(dialogue[-1]):
      value = case.email if fact == "email" else wish.city
      return f"The {fact} is {value}." if in_words else value
    return wish_text(wish, in_words=in_words)

  return speak


def modelled(url: str, model: str, seconds: float) -> User:
  endpoint = http.ChatEndpoint("env.support.user_url", url, model, seconds, "AGENTRL_USER_API_KEY")

  def speak(case: Case, dialogue: Dialogue, seed: int) -> str:
    wishes = " ".join(
      wish_text(wish, in_words=True) + f" It should go to {wish.city}." * (wish.kind == "redirect")
      for wish in case.wishes
    )
    scenario = (
      f"You are a customer writing to a shop's agent. Your email is {case.email}, and you do not "
      f"know your order numbers. Your business: {wishes} Raise one matter at a time, give facts "
      f"only when asked, invent nothing, and accept a refusal. When all is settled, write {STOP}"
    )
    lines = [("user" if index % 2 else "assistant", line) for index, line in enumerate(dialogue)]
    return endpoint.reply([("system", scenario), ("user", "Hello."), *lines], seed)

  return speak
