"""This package holds the environments in which the policy queries, ranks or finds tools."""

from typing import Any

from agentrl_jax.envs.protocol import Environment
from agentrl_jax.envs.retrieval.cloze import Cloze
from agentrl_jax.envs.retrieval.many_tools import ManyTools
from agentrl_jax.envs.retrieval.recommend import Recommend
from agentrl_jax.envs.retrieval.rerank import Rerank
from agentrl_jax.envs.retrieval.rewrite import Rewrite

ENVIRONMENTS: dict[str, type[Environment[Any]]] = {
  "cloze": Cloze,
  "many_tools": ManyTools,
  "recommend": Recommend,
  "rerank": Rerank,
  "rewrite": Rewrite,
}
