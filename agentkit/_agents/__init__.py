"""Agents and the runtime that hosts them."""
