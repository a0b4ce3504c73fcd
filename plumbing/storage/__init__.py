"""Stored work: atomic writes, identity, and migrations of earlier formats."""
