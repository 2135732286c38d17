from tests.redis_server import redis_url, shared_redis

__all__ = ["redis_url", "shared_redis"]
