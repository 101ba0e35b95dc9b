"""Ways to make a model faster or smaller. None changes the result by more than rounding."""
