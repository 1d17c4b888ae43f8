"""Tunable Triton kernels, and an autotuner that checks every configuration it times.

Names load on first use, so that the service and `tiletune best` import neither torch nor Triton.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tiletune import testing as testing
    from tiletune.autotune.declare.baselines import Prepared as Prepared
    from tiletune.autotune.declare.tunable import Keywords as Keywords
    from tiletune.autotune.declare.tunable import explain as explain
    from tiletune.autotune.declare.tunable import tunable as tunable
    from tiletune.autotune.dropin.autotuner import triton_autotune as triton_autotune
    from tiletune.autotune.lookup.resolver import preload as preload
    from tiletune.autotune.values.errors import InputError as InputError
    from tiletune.autotune.values.errors import TiletuneError as TiletuneError
    from tiletune.client import Client as Client
    from tiletune.kernels.divmod.api import fast_divmod as fast_divmod
    from tiletune.kernels.epilogue.api import linear_combination as linear_combination
    from tiletune.kernels.experts.api import experts as experts
    from tiletune.kernels.formats.fp8 import FP8 as FP8
    from tiletune.kernels.formats.mxfp4 import MXFP4 as MXFP4
    from tiletune.kernels.gemm.api import gemm as gemm
    from tiletune.kernels.gemm.api import grouped_gemm as grouped_gemm
    from tiletune.kernels.gemm.api import grouped_gemm_list as grouped_gemm_list
    from tiletune.kernels.random.api import fill_random_ as fill_random_
    from tiletune.kernels.rope.api import rope_ as rope_
    from tiletune.tuning import tune as tune

_HOMES = {
    "Client": "client",
    "FP8": "kernels.formats.fp8",
    "InputError": "autotune.values.errors",
    "Keywords": "autotune.declare.tunable",
    "MXFP4": "kernels.formats.mxfp4",
    "Prepared": "autotune.declare.baselines",
    "TiletuneError": "autotune.values.errors",
    "experts": "kernels.experts.api",
    "explain": "autotune.declare.tunable",
    "fast_divmod": "kernels.divmod.api",
    "fill_random_": "kernels.random.api",
    "gemm": "kernels.gemm.api",
    "grouped_gemm": "kernels.gemm.api",
    "grouped_gemm_list": "kernels.gemm.api",
    "linear_combination": "kernels.epilogue.api",
    "preload": "autotune.lookup.resolver",
    "rope_": "kernels.rope.api",
    "triton_autotune": "autotune.dropin.autotuner",
    "tunable": "autotune.declare.tunable",
    "tune": "tuning",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name == "testing":
        return importlib.import_module("tiletune.testing")
    if name not in _HOMES:
        raise AttributeError(f"module 'tiletune' has no attribute {name!r}")
    value = globals()[name] = getattr(importlib.import_module(f"tiletune.{_HOMES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return __all__
