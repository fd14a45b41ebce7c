"""Holds each row's part of a sum to its bound. A blank or non-finite part becomes zero."""

from fl_dp.arrays import Array, cast, namespace


def clipped(parts: Array, bound: float, blank: Array = None) -> Array:
    """The rows' parts, of (rows, ...), each scaled down to a norm of at most `bound`."""
    xp = namespace(parts)
    flat = cast(parts, "float64").reshape(len(parts), -1)
    norms = xp.sqrt(xp.einsum("ij,ij->i", flat, flat))
    usable = xp.isfinite(norms) if blank is None else xp.isfinite(norms) & ~blank
    within = xp.where(usable[:, None], flat * (bound / norms.clip(min=bound))[:, None], 0.0)
    return within.reshape(parts.shape)
