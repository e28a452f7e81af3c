"""The `netbuilder` command. Each subcommand is a module with a `command`, and is imported only when it is run."""

from __future__ import annotations

import importlib
import sys
from collections.abc import Sequence

import click

import netbuilder
from netbuilder.cli import console
from netbuilder.core.operators import recording_at
from netbuilder.errors import did_you_mean

__all__ = ["main"]

_COMMANDS = {
    "train": "Train a net on a CSV file or from configs, or resume a run.",
    "eval": "Measure a trained net on held-out data.",
    "predict": "Print a trained net's predictions as CSV.",
    "info": "Show the layers and costs of a config, a run or a net's file.",
    "search": "Prune and quantize a trained net within an accuracy budget.",
    "export": "Write a run's net to one small file for prediction.",
    "convert": "Convert a net between Caffe2's files, ONNX and ours.",
    "profile": "Time each kernel of a training step.",
}


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command:
        if cmd_name not in _COMMANDS:
            ctx.fail(f"There is no command {cmd_name!r}.{did_you_mean(cmd_name, _COMMANDS)}")
        return importlib.import_module(f"{__name__}.{cmd_name}").command

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl(list(_COMMANDS.items()))


@click.group(
    cls=_Commands,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    epilog="""\b
Examples:
  netbuilder train houses.csv --target price --out run
  netbuilder predict run new.csv > prices.csv
  netbuilder train net.yaml pruned.yaml train.epochs=5
  netbuilder train --help

\b
Exit codes:
  0 done, 1 bad data or a failed run, 2 a bad command line or config,
  70 a fault in netbuilder, 130 interrupted, 141 the output was closed.""",
)
@click.version_option(netbuilder.__version__, prog_name="netbuilder")
def _group() -> None:
    """Train, compress and run neural nets on a CPU."""


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command, by default with the process's arguments, and return its exit code."""
    words = list(sys.argv[1:] if arguments is None else map(str, arguments)) or ["--help"]

    def run() -> None:
        # Without this, operators would name a line of click as the user's, and files would keep its path.
        with recording_at("the command line"), _group.make_context("netbuilder", words.copy(), obj=words) as context:
            _group.invoke(context)

    return console.guarded(run, as_json="--json" in words)
