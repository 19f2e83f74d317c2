import pytest


@pytest.fixture
def traces(monkeypatch):
    """The shape of the first argument in each trace."""
    from lstmc.torch import sizes

    seen, translate = [], sizes.translate
    monkeypatch.setattr(sizes, "translate", lambda *args: seen.append(tuple(args[1][0].shape)) or translate(*args))
    return seen
