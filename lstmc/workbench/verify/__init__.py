"""Comparing passes and native code with the interpreter."""
