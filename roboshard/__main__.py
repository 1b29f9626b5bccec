from roboshard.cli import run

run()
