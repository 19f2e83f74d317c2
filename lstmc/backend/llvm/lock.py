"""The lock that is held around every use of LLVM.

It is also held across a fork, so that no child inherits LLVM in the middle of a call.
"""

import os
import threading

LLVM_LOCK = threading.RLock()

if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=LLVM_LOCK.acquire, after_in_parent=LLVM_LOCK.release, after_in_child=LLVM_LOCK.release)
