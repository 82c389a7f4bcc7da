from alma.cli import run

run()
