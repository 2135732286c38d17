from tests.waiting.conftest import anyio_backend, redis_url, shared_redis, shared_store, store_url

__all__ = ["anyio_backend", "redis_url", "shared_redis", "shared_store", "store_url"]
