"""Numba's decorators for the fitters, or ones that do nothing where it is not installed."""

try:
    from numba import njit
    from numba.extending import register_jitable

    IS_COMPILED = True
except ImportError:
    IS_COMPILED = False

    def njit(function=None, **_):
        return function or njit

    register_jitable = njit

__all__ = ["IS_COMPILED", "njit", "register_jitable"]
