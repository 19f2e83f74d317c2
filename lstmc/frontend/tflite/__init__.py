"""TFLite models, from `.tflite` files. Neither TensorFlow nor LiteRT is needed."""

from lstmc.frontend.tflite.model import import_tflite

__all__ = ["import_tflite"]
