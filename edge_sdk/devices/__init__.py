"""A site's devices: who they are, and what each of them normally does."""
