"""The built-in registration backend."""

from nsaad_bids.registration.affine import register_affine
from nsaad_bids.registration.deformable import register_deformable

__all__ = ["register_affine", "register_deformable"]
