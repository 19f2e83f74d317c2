"""Mathematical functions as plain arithmetic on vectors of float32 or float64, with no branch and no call.

Error bounds are relative unless they say otherwise, and hold with or without fused multiply-add.
"""
