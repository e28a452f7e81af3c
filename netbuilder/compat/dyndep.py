"""Caffe2 loaded C++ operators through this module. Scripts import it, so it is here."""

from __future__ import annotations

from netbuilder.errors import NotOfferedError

__all__ = ["GetImportedOpsLibraries", "InitOpsLibrary"]


def InitOpsLibrary(name: str, trigger_lazy: bool = True) -> None:
    """Raises, since a compiled library of Caffe2's cannot be loaded.

    A name such as "@/caffe2/caffe2/contrib/gloo:gloo_ops" is a build target and no file. It passes, as in Caffe2.
    """
    if str(name).startswith(("@", "//")) and ":" in name:
        return
    raise NotOfferedError(
        f"netbuilder cannot load the C++ library {name!r}. If the script uses none of its operators, remove this "
        "call. Otherwise write each as a function and register it with @netbuilder.ops.operator."
    )


def GetImportedOpsLibraries() -> set[str]:
    return set()
