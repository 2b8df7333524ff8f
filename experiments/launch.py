"""python -m experiments.launch --config=FILE [--workdir=DIR] [--config.KEY=VALUE ...]"""

import sys

from agentrl_jax import cli

if __name__ == "__main__":
  sys.exit(cli.main(["launch", *sys.argv[1:]]))
