"""What the three wire formats share: a call, from request to checked response."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any, ClassVar, Protocol, Unpack, get_args

from agentkit import ChatMessage, ModelRequest, ModelResponse, Price, Tier, UsageError
from agentkit.plugin import from_json, new_id, to_json
from agentkit_models._endpoint import MALFORMED, ConnectionOptions, Endpoint, check_options
from agentkit_models._failures import Failure
from agentkit_models._prices import Listing

Json = dict[str, Any]


class ModelOptions(ConnectionOptions, total=False):
    """What every model takes."""

    settings: Mapping[str, Any]
    """Fields for the body of every request."""
    price: Price | None
    tier: Tier | None
    latency: float | None
    context_window: int | None


class Reader(Protocol):
    """Reads one reply, whole or event by event."""

    done: bool
    """The stream's last event has come."""

    def feed(self, event: Json | None) -> str:
        """Take an event, or None for `[DONE]`, and return the text that it adds."""

    def assembled(self) -> Json:
        """The events so far, as the reply that would have come whole."""

    def read(self, reply: Json) -> ModelResponse: ...


class WireModel(ABC):
    """A model behind HTTP. It holds no connection, so it needs no closing."""

    _format: ClassVar[str]
    _path: ClassVar[str]
    _connection: ClassVar[Mapping[str, Any]] = {}

    def __init__(self, name: str, **options: Unpack[ModelOptions]) -> None:
        check_options(self, options, ModelOptions.__optional_keys__)
        self._endpoint = Endpoint(name, self._path, options, **self._connection)
        self.name = name
        self.provider = self._endpoint.address.provider
        self.base_url = self._endpoint.base_url
        self.tier = options.get("tier")
        self.latency = options.get("latency")
        self._settings = dict(options.get("settings") or {})
        self._data_key = f"{self._format}:{name}@{self._endpoint.address.url.netloc}"
        if self.tier not in (None, *get_args(Tier)):
            raise UsageError(f"tier is one of {', '.join(get_args(Tier))}, not {self.tier!r}.")
        if (price := options.get("price")) is not None:
            if not isinstance(price, Price):
                raise UsageError("price is a Price(input, output), in US dollars a million tokens.")
            self.price = price
        if (window := options.get("context_window")) is not None:
            self.context_window = window

    @cached_property
    def price(self) -> Price | None:
        """The price that was given, or else the one that genai-prices lists."""
        return self._listing.price if self._listing else None

    @cached_property
    def context_window(self) -> int | None:
        """The size that was given, or else the one that genai-prices lists."""
        return self._listing.context_window if self._listing else None

    async def complete(self, request: ModelRequest, /) -> ModelResponse:
        """The whole answer. A failure that outlasts the retries raises `ModelError`."""
        return await self._call(request, None)

    async def stream(
        self, request: ModelRequest, on_text: Callable[[str], None], /
    ) -> ModelResponse:
        """Call `on_text` with each piece of text. After the first, a failure is not retried."""
        return await self._call(request, on_text)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.name!r}, base_url={self.base_url!r})"

    @abstractmethod
    def _prepare(self, request: ModelRequest, stream: bool) -> tuple[Json, Callable[[], Reader]]:
        """The request's body, and what makes a reader for each attempt."""

    @property
    @abstractmethod
    def _limit_field(self) -> str:
        """What the provider calls `max_tokens`."""

    @cached_property
    def _listing(self) -> Listing | None:
        return Listing.find(self.name, self.base_url)

    def _kept(self, message: ChatMessage) -> Any:
        """What this model, at this address, left in a message for itself."""
        return (message.provider_data or {}).get(self._data_key)

    async def _call(
        self, request: ModelRequest, on_text: Callable[[str], None] | None
    ) -> ModelResponse:
        body, new_reader = self._prepare(request, on_text is not None)
        own_limit = body.pop(self._limit_field, None)
        for settings in (self._settings, request.settings or {}):
            for field, value in settings.items():
                both = isinstance(value, Mapping) and isinstance(body.get(field), dict)
                body[field] = {**body[field], **value} if both else value
        # A budget arrives as max_tokens, so a setting may lower it but never raise it.
        limits = [limit for limit in (request.max_tokens, body.get(self._limit_field)) if limit]
        if limit := min(limits, default=own_limit):
            body[self._limit_field] = limit
        exchange = _Exchange(self._endpoint, to_json(body), new_reader, on_text)
        response = await self._endpoint.retrying(exchange.attempt, unless=exchange.has_delivered)
        return self._finished(request, response)

    def _finished(self, request: ModelRequest, response: ModelResponse) -> ModelResponse:
        if response.tool_calls:
            # Some servers number their calls from 0 in every reply.
            used = {call.id for message in request.messages for call in message.tool_calls}
            for call in response.tool_calls:
                if call.id in used:
                    call.id = f"call_{new_id()}"
            last = response.tool_calls[-1]
            if response.finish_reason == "length" and not last.arguments:
                last.arguments = "{"  # cut off before they began, which is not the same as none
        if response.provider_data:
            response.provider_data = {self._data_key: response.provider_data}
        usage, price = response.usage, self.price
        listing = vars(self).get("_listing")
        if usage and not usage.usd and listing and price is listing.price:
            usage.usd = listing.cost(usage)
        return response


class _Exchange:
    """The attempts at one call."""

    def __init__(
        self,
        endpoint: Endpoint,
        body: bytes,
        new_reader: Callable[[], Reader],
        on_text: Callable[[str], None] | None,
    ) -> None:
        self._endpoint = endpoint
        self._body = body
        self._new_reader = new_reader
        self._on_text = on_text
        self._delivered = False

    def has_delivered(self) -> bool:
        return self._delivered

    async def attempt(self) -> ModelResponse:
        reader = self._new_reader()

        def on_event(data: str) -> bool:
            try:
                text = reader.feed(None if data.strip() == "[DONE]" else from_json(data))
            except MALFORMED as error:
                raise _unreadable(error, data) from None
            self._deliver(text)
            return reader.done

        whole = await self._endpoint.post(self._body, on_event)
        try:
            response = reader.read(reader.assembled() if whole is None else whole)
        except MALFORMED as error:
            raise _unreadable(error, to_json(whole).decode()) from None
        if whole is not None:  # a server may ignore `stream`
            self._deliver(response.text)
        return response

    def _deliver(self, text: str) -> None:
        if text and self._on_text is not None:
            self._delivered = True
            self._on_text(text)


def _unreadable(error: Exception, sent: str) -> Failure:
    return Failure(f"the reply is not in this wire format ({error!r}). It sent: {sent}")
