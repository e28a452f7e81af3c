"""A suite is a function from `Settings` to a `Report`. Listing it here puts it on the command line."""

from collections.abc import Callable

from benchmarks.report import Report
from benchmarks.settings import Settings
from benchmarks.suites.callers import callers
from benchmarks.suites.compression import compression
from benchmarks.suites.distributed import servers, workers
from benchmarks.suites.estimators import estimators
from benchmarks.suites.examples import examples
from benchmarks.suites.int8 import int8
from benchmarks.suites.latency import latency
from benchmarks.suites.predict import predict
from benchmarks.suites.scaling import growth, threads
from benchmarks.suites.sizes import sizes
from benchmarks.suites.startup import startup
from benchmarks.suites.steps import steps

SUITES: dict[str, Callable[[Settings], Report]] = {
    suite.__name__: suite
    for suite in (
        steps,
        predict,
        callers,
        sizes,
        latency,
        threads,
        growth,
        startup,
        estimators,
        examples,
        compression,
        int8,
        workers,
        servers,
    )
}
