"""Identities, signed bundles, the Merkle log and secure random draws. Nothing here does I/O."""
