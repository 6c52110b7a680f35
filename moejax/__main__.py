from moejax.cli.main import run

run()
