"""Jobs: each opens its inputs, validates its outputs, plans and runs the engine, and commits the result."""
