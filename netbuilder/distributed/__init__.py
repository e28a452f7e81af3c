"""Training one net on the processes of an MPI job. Needs the `distributed` extra; see docs/distributed.md.

Under a launcher such as `mpiexec`, importing this joins the job: from then on a fault in one process ends them all.
"""

from netbuilder.distributed import job as _job
from netbuilder.distributed.job import rank, size
from netbuilder.distributed.program import Program
from netbuilder.distributed.strategies import AllReduce, ParameterServer
from netbuilder.distributed.transpiler import Transpiled, transpile

__all__ = ["AllReduce", "ParameterServer", "Program", "Transpiled", "rank", "size", "transpile"]

_job.current()
