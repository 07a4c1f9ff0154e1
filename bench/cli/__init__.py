"""The evaluator's commands, one module each."""
