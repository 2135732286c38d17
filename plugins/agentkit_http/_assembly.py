"""Puts the routes and the middleware together into a FastAPI application."""

from collections.abc import Sequence
from functools import cache, partial

from fastapi import FastAPI
from starlette.middleware.cors import CORSMiddleware

from agentkit_http import _a2a, _agui
from agentkit_http._errors import add_error_handlers
from agentkit_http._gateway import Gateway
from agentkit_http._middleware import RequestChecks
from agentkit_http._openapi import openapi_document
from agentkit_http._routes import public_router, router


def assemble(gateway: Gateway, *, allow_origins: Sequence[str], max_body_size: int) -> FastAPI:
    app = FastAPI(
        title="agentkit",
        version="1",
        description="Start runs, follow their events, and answer their questions.",
        lifespan=gateway.lifespan,
        generate_unique_id_function=lambda route: route.name,
        docs_url=None,  # both of these pages load their scripts from another site
        redoc_url=None,
        telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
    )
    app.state.gateway = gateway
    app.openapi = cache(partial(openapi_document, app))  # type: ignore[method-assign]
    app.include_router(router)
    app.include_router(public_router)
    app.include_router(_agui.router)
    app.include_router(_a2a.router)
    add_error_handlers(app)
    app.add_middleware(RequestChecks, allow_origins=allow_origins, max_body_size=max_body_size)
    if allow_origins:
        app.add_middleware(
            CORSMiddleware,
            allow_origins=allow_origins,
            allow_methods=["GET", "POST"],
            allow_headers=["*"],
            allow_credentials="*" not in allow_origins,
            expose_headers=["Retry-After"],
        )
    return app
