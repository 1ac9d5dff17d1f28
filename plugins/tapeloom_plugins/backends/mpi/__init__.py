"""Data-parallel training among the ranks of `mpiexec`, from the `mpi` extra."""

import tapeloom as tl


@tl.hookimpl
def tapeloom_strategies() -> dict[str, tl.Lazy]:
    return {"mpi": tl.Lazy(f"{__name__}.strategy:DataParallel")}
