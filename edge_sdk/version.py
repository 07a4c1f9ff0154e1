"""The software's version. It is a constant because reading package metadata costs megabytes."""

VERSION = "0.2.0"
