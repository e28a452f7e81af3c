"""The command line of the benchmarks."""

from __future__ import annotations

import json
import platform
import re
import sys
from collections.abc import Collection
from dataclasses import asdict
from pathlib import Path
from typing import Any

import click

from benchmarks import chart
from benchmarks.engines import ENGINES
from benchmarks.process import usable_cores
from benchmarks.settings import Settings
from benchmarks.suites import SUITES
from benchmarks.workloads import CHANGING, WORKLOADS, sizes_of

_SIZES = sorted({size for workload in WORKLOADS for size in sizes_of(workload)})
_COUNT, _SECONDS = click.IntRange(min=1), click.FloatRange(min=0, min_open=True)
_OUTPUT = click.Path(dir_okay=False, writable=True, path_type=Path)


def _names_option(name: str, known: Collection[str], default: str) -> Any:
    def split(context: click.Context, parameter: click.Parameter, text: str | None) -> list[str]:
        choice = click.Choice(list(known))
        return [choice.convert(item.strip(), parameter, context) for item in text.split(",")] if text else []

    description = f"Any of {', '.join(known)}. Default: {default}."
    return click.option(f"--{name}", f"-{name[0]}", metavar="A,B", callback=split, help=description)


def _size_options(command: Any) -> Any:
    for size in reversed(_SIZES):
        owners = ", ".join(workload for workload in WORKLOADS if size in sizes_of(workload))
        command = click.option(f"--{size.replace('_', '-')}", type=_COUNT, help=f"Another size for {owners}.")(command)
    return command


def _processor() -> str:
    info = Path("/proc/cpuinfo")
    name = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    return name[1] if name else platform.processor() or platform.machine()


def _check(settings: Settings) -> None:
    for size in settings.sizes:
        if not any(size in sizes_of(workload) for workload in settings.choose_workloads()):
            raise click.UsageError(f"None of the chosen workloads has the size {size!r}.")
    for engine, spec in ENGINES.items():
        if not settings.is_installed(engine):
            remedy = "give --caffe2-python" if spec.package == "caffe2" else "pip install '.[bench]'"
            if engine in settings.engines:
                raise click.UsageError(f"{spec.label} is not installed: {remedy}.")
            if not settings.engines:
                click.echo(f"{spec.label} is left out. To add it, {remedy}.", err=True)


@click.command(context_settings={"show_default": True, "max_content_width": 120})
@_names_option("suites", SUITES, "all, or steps alone if workloads, engines or sizes are chosen")
@_names_option("workloads", WORKLOADS, "each suite's own choice")
@_names_option("engines", ENGINES, "each suite's own choice")
@click.option("--threads", type=_COUNT, default=len(usable_cores()), help="Threads, and cores, for each engine.")
@click.option("--seconds", type=_SECONDS, default=Settings.seconds, help="Time measured for each engine and workload.")
@click.option("--rounds", type=_COUNT, default=Settings.rounds, help="Turns that this time is split into.")
@click.option("--timeout", type=_SECONDS, default=Settings.timeout, help="Seconds before a silent engine is ended.")
@_size_options
@click.option(
    "--caffe2-python",
    envvar="CAFFE2_PYTHON",
    show_envvar=True,
    type=click.Path(exists=True, dir_okay=False, executable=True, path_type=Path),
    help="An interpreter that has real Caffe2.",
)
@click.option("--json", "json_file", type=_OUTPUT, help="Write every figure to this file.")
@click.option("--chart", "chart_file", type=_OUTPUT, help="Draw the steps suite in this SVG file.")
def main(suites: list[str], json_file: Path | None, chart_file: Path | None, **options: Any) -> None:
    """Time netbuilder beside PyTorch, JAX and Caffe2. Exits with 1 if an engine fails or reaches another loss."""
    sizes = {size: value for size in _SIZES if (value := options.pop(size))}
    caffe2 = options.pop("caffe2_python")
    settings = Settings(sizes=sizes, caffe2_python=caffe2 and str(caffe2.absolute()), **options)
    if not suites and settings.workloads and set(settings.workloads) <= CHANGING.keys():
        suites = ["sizes"]
    suites = suites or (["steps"] if settings.workloads or settings.engines or sizes else list(SUITES))
    if chart_file and "steps" not in suites:
        raise click.UsageError("--chart draws the steps suite, which is not among --suites.")
    _check(settings)

    machine = f"{_processor()}, {settings.threads} of {len(usable_cores())} cores"
    click.echo(f"# {machine}\n")
    reports = {}
    for suite in suites:
        reports[suite] = SUITES[suite](settings)
        click.echo(reports[suite].markdown())
        if json_file:
            results = {name: {"title": report.title, "rows": report.rows} for name, report in reports.items()}
            document = {"version": 1, "machine": machine, "settings": asdict(settings), "suites": results}
            json_file.write_text(json.dumps(document, indent=1) + "\n", encoding="utf-8")
        if chart_file and suite == "steps":
            caption = f"{machine}. Each library in its fastest mode."
            chart_file.write_text(chart.draw(reports[suite].rows, caption), encoding="utf-8")
    sys.exit(any(report.has_failed for report in reports.values()))


if __name__ == "__main__":
    main(prog_name="python -m benchmarks")
