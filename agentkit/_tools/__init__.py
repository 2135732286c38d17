"""Tools: how they are defined, validated and run."""
