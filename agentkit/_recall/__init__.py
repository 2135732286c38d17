"""Ranked search and compaction."""
