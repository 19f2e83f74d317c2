"""Guards on the Python state that a traced function reads, so that its trace is never used after that has changed.

`Reachable` searches for that state, and a `Recording` notes what only a run can show. `Guards.hold` is then asked
before each use of the trace.
"""

from lstmc.support.guards.checks import Guards
from lstmc.support.guards.reachable import Reachable
from lstmc.support.guards.recording import Recording

__all__ = ["Guards", "Reachable", "Recording"]
