"""Recurrent layers, and their weights."""

from lstmc.frontend.nn.layers import GRU, LSTM, RNN, onnx_lstm
from lstmc.frontend.weights.checkpoints import load
from lstmc.frontend.weights.state_dicts import save

__all__ = ["GRU", "LSTM", "RNN", "load", "onnx_lstm", "save"]
