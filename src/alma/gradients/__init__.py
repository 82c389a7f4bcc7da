"""Find where a model's gradient dies, and put a surrogate derivative there."""

from alma.gradients.diagnosis import Diagnosis, diagnose
from alma.gradients.sites import Relaxation

__all__ = ["Diagnosis", "Relaxation", "diagnose"]
