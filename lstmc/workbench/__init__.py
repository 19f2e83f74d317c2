"""What examines a model: verifying, fuzzing, reducing, compressing and timing it."""
