"""Makes `python -m roboshard` the same as the `roboshard` command."""

from roboshard.cli.main import run

run()
