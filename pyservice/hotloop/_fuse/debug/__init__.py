"""What a user turns to when a fused step is in doubt or slow: `verify`, `explain` and `profile`."""
