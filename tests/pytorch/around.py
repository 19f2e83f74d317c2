from torch import nn


class Around(nn.Module):
    """`function(self, *arguments)`, with the given attributes."""

    def __init__(self, function, **attributes):
        super().__init__()
        self.function = function
        for name, value in attributes.items():
            setattr(self, name, value)

    def forward(self, *arguments):
        return self.function(self, *arguments)
