"""TFLite's operators. Importing this fills the table."""

from lstmc.frontend.tflite.ops import arithmetic, control, layers, lists, movement, recurrent

__all__ = ["arithmetic", "control", "layers", "lists", "movement", "recurrent"]
