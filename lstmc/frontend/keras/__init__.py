"""Keras models, from `.keras` and `.h5` files. Keras is not needed, and nothing in a file is run."""

from lstmc.frontend.keras import attention, layers, operations, recurrent  # noqa: F401  (they register rules)
from lstmc.frontend.keras.model import import_keras

__all__ = ["import_keras"]
