"""A measure of work that does not depend on the machine or on its load."""

import cProfile


def calls_made(function, *arguments, **options):
    """How many function calls, Python's and built-in ones, it takes to run `function`."""
    profile = cProfile.Profile()
    profile.runcall(function, *arguments, **options)
    return sum(entry.callcount for entry in profile.getstats())
