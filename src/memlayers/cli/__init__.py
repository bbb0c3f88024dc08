"""The `memlayers` command. Each subcommand imports torch only once it runs, so help is instant."""

import typer

from memlayers.cli.bench import bench
from memlayers.cli.convert import convert
from memlayers.cli.demo import demo
from memlayers.cli.evaluate import evaluate
from memlayers.cli.experiment import experiment
from memlayers.cli.generate import generate
from memlayers.cli.inspect import inspect
from memlayers.cli.output import with_plain_errors
from memlayers.cli.retrofit import retrofit
from memlayers.cli.tokenize import tokenize
from memlayers.cli.train import train

app = typer.Typer(
    help="Sequence layers with a fixed-size memory.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for command in (demo, train, generate, retrofit, experiment, inspect, tokenize, convert, bench):
    app.command()(with_plain_errors(command))
app.command("eval")(with_plain_errors(evaluate))


def main() -> None:
    app(prog_name="memlayers")
