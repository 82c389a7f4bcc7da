"""How ill-conditioned each layer is, and the weights that ALMA makes of that."""

from alma.conditioning.profile import ESTIMATORS, layer_spectra, profile
from alma.conditioning.weights import WEIGHTINGS, layer_weights

__all__ = ["ESTIMATORS", "WEIGHTINGS", "layer_spectra", "layer_weights", "profile"]
