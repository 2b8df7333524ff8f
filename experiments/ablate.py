"""python -m experiments.ablate --study=FILE [--workdir=DIR] [--config.KEY=VALUE ...]"""

import sys

from agentrl_jax import cli

if __name__ == "__main__":
  sys.exit(cli.main(["ablate", *sys.argv[1:]]))
