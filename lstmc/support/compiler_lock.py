"""The one lock of the compiler. `import lstmc` loads nothing else, so this imports only what Python has loaded."""

import _thread
import os

# Held while a model is loaded or compiled, around every use of LLVM, and across a fork. A child therefore
# never inherits LLVM in the middle of a call, nor the lock of a module that another thread was importing.
COMPILER_LOCK = _thread.RLock()

if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=COMPILER_LOCK.acquire, after_in_parent=COMPILER_LOCK.release, after_in_child=COMPILER_LOCK.release
    )
