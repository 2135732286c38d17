"""Searches remembered text, and shortens conversations that have grown too long."""
