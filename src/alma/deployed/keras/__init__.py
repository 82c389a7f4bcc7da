"""Keras models, as files or as objects, run on Keras's torch back end."""

from alma.deployed.keras.files import read_keras
from alma.deployed.keras.live import from_keras, is_keras_model

__all__ = ["from_keras", "is_keras_model", "read_keras"]
