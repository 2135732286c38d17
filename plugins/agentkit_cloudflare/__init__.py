"""Cloudflare Workers KV, as a store for sessions and memory."""

from agentkit_cloudflare._store import KVStore

__all__ = ["KVStore"]
