"""The parts of `reroll`: finding repeated steps, judging them, and stacking their operands."""
