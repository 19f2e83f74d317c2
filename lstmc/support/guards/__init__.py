"""Guards on the Python state that a traced function reads, so that its trace is never used after that has changed.

before = Reachable([f])
...  # trace f
guards = before.guards()
guards.hold()  # before each use of the trace
"""

from lstmc.support.guards.checks import Guards
from lstmc.support.guards.reachable import Reachable

__all__ = ["Guards", "Reachable"]
