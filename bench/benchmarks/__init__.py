"""The commands under `fedward bench`. Each module's docstring is its command's help."""
