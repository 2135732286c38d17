"""The base class of the models, which takes a call from its request to a checked response."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, ClassVar, Protocol, Unpack, get_args

from agentkit import (
    ChatMessage,
    ContextOverflow,
    ModelError,
    ModelRequest,
    ModelResponse,
    Price,
    RateLimit,
    Tier,
    Usage,
    UsageError,
)
from agentkit.plugin import from_json, new_id, to_json
from agentkit_models._endpoint import SHAPE_ERRORS, ConnectionOptions, Endpoint, check_options
from agentkit_models._failures import AttemptError
from agentkit_models._files import files_in, with_sendable_files
from agentkit_models._ollama import OllamaWindow
from agentkit_models._prices import PriceListing
from agentkit_models._providers import Provider, adjust_for_refusal
from agentkit_models._schemas import prompt_with_schema
from agentkit_models._thinking import ThinkingFilter, split_thinking

Json = dict[str, Any]
GENERAL_CHOICES = ("auto", "required", "none")
"""The values of `tool_choice` that are not the name of a tool."""
_LIMIT_FIELDS = ("max_tokens", "max_completion_tokens", "max_output_tokens")


class ModelOptions(ConnectionOptions, total=False):
    """The options that every model takes."""

    settings: Mapping[str, Any]
    """Fields for the body of every request, such as `{"reasoning": {"effort": "low"}}`.

    Any `tools` here are added to the agent's own. A token limit is sent under the name that the
    provider reads, and cannot raise a limit that a budget has set.
    """
    price: Price | None
    """What the model's tokens cost. A budget in dollars refuses a model that has no price.

    If `genai-prices` is installed, the default comes from its bundled catalogue. A price that you
    give always decides the cost. Without one, a cost that OpenRouter reports is used.
    """
    tier: Tier | None
    """The model's class of cost and quality, for agents that choose among models."""
    latency: float | None
    """The seconds that a call usually takes, for agents that choose among models."""
    context_window: int | None
    """The size of the context window in tokens, which decides when a conversation is shortened.

    If `genai-prices` is installed, the default comes from its bundled catalogue.
    """
    rate_limit: RateLimit | None
    """Limits how often runs call the model, in all processes on the runtime's store together."""


class Reader(Protocol):
    """Reads one reply, either whole or event by event."""

    done: bool
    """Whether the stream's last event has arrived."""

    def feed(self, event: Json | None) -> str:
        """Take an event, or None for `[DONE]`, and return the text that it adds."""

    def reasoning_in(self, event: Json) -> str:
        """Return the readable reasoning that an event adds."""

    def assembled(self) -> Json:
        """Return the events so far in the form of a reply that was not streamed."""

    def read(self, reply: Json) -> ModelResponse:
        """Convert a whole reply, or raise `AttemptError` if it contains no answer."""

    def usage(self) -> Usage | None:
        """Return the usage that the provider has reported so far, even if the reply failed."""


class HTTPModel(ABC):
    """A model behind an HTTP API. Each subclass implements one API's request and reply format."""

    _format: ClassVar[str]
    _path: ClassVar[str]
    _connection: ClassVar[Mapping[str, Any]] = {}
    _default_limit: ClassVar[int | None] = None

    def __init__(self, name: str, **options: Unpack[ModelOptions]) -> None:
        check_options(self, options, ModelOptions.__optional_keys__)
        self._endpoint = Endpoint(name, self._path, options, **self._connection)
        self.name = name
        """The model's name at the provider."""
        self.provider = self._endpoint.address.provider
        """The provider's name, or `"custom"` for an address that is not a known one."""
        self.base_url = self._endpoint.base_url
        """The address that requests go to."""
        self.tier = options.get("tier")
        """The tier that was given, or None."""
        self.latency = options.get("latency")
        """The latency that was given, in seconds, or None."""
        self.rate_limit = options.get("rate_limit")
        """The rate limit that was given, or None."""
        if not isinstance(self.rate_limit, RateLimit | None):
            raise UsageError(
                "rate_limit must be a RateLimit(name, calls=..., per=...), but got "
                f"{self.rate_limit!r:.60}."
            )
        self._rules = self._endpoint.rules
        self._settings = dict(options.get("settings") or {})
        limits = filter(None, map(self._settings.get, _LIMIT_FIELDS))
        self.default_max_tokens: int | None = min(limits, default=self._default_limit)
        """The limit on the answer to a request that sets none."""
        self._data_key = f"{self._format}:{name}@{self._endpoint.address.url.netloc}"
        if self.tier not in (None, *get_args(Tier)):
            tiers = ", ".join(get_args(Tier))
            raise UsageError(f"tier must be one of {tiers}, but got {self.tier!r}.")
        if (price := options.get("price")) is not None:
            if not isinstance(price, Price):
                raise UsageError(
                    "price must be a Price(input, output), in US dollars per million tokens, "
                    f"but got {price!r}."
                )
            self.price = price
        if (window := options.get("context_window")) is not None:
            self.context_window = window
        self._ollama_window = (
            OllamaWindow(name, self._endpoint, window) if self._rules.truncates_prompts else None
        )

    @cached_property
    def price(self) -> Price | None:
        """The price that was given, or else the one that genai-prices lists."""
        return self._listing.price if self._listing else None

    @cached_property
    def context_window(self) -> int | None:
        """The size that was given, or else the one that genai-prices lists."""
        return self._listing.context_window if self._listing else None

    async def complete(self, request: ModelRequest, /) -> ModelResponse:
        """Send a request, and wait for the whole reply.

        Args:
            request: The conversation, the tools and the settings.

        Returns:
            The reply. If the provider rejected it, `finish_reason` says why, and it has no
            tool calls.

        Raises:
            ContextOverflow: The request does not fit the model's context window.
            ModelError: The call failed, and retrying did not help.
        """
        return await self._call(request, None)

    async def stream(
        self, request: ModelRequest, on_text: Callable[[str], None], /
    ) -> ModelResponse:
        """Send a request, and report the reply's text as it arrives.

        Once some text has been delivered, a failure is not retried.

        Args:
            request: The conversation, the tools and the settings.
            on_text: Called with each new piece of text.

        Returns:
            The whole reply, as `complete` returns it.

        Raises:
            ContextOverflow: The request does not fit the model's context window.
            ModelError: The call failed.
        """
        return await self._call(request, on_text)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.name!r}, base_url={self.base_url!r})"

    @abstractmethod
    def _prepare(
        self, request: ModelRequest, rules: Provider, extra_tools: list[Json], stream: bool
    ) -> tuple[Json, Callable[[], Reader]]:
        """Return the request's body, and a function that makes a reader for each attempt.

        `extra_tools` come from the settings, and are already in the provider's format.
        """

    @abstractmethod
    def _limit_field(self, rules: Provider, settings: Json) -> str:
        """Return the provider's name for the limit on output tokens."""

    @abstractmethod
    def _tool_choice(self, choice: str) -> object:
        """Return `ModelRequest.tool_choice` in the provider's format."""

    @cached_property
    def _listing(self) -> PriceListing | None:
        return PriceListing.find(self.name, self.base_url)

    def _with_schema(
        self, system: str, schema: Mapping[str, Any], rules: Provider, *, is_enforced: bool
    ) -> str:
        """Add the output's schema to the system prompt, unless the provider shows it itself."""
        is_shown = is_enforced and self._format in rules.native_schemas
        return system if is_shown else prompt_with_schema(system, schema)

    def _provider_data(self, message: ChatMessage) -> Json:
        """Return the data that this model, at this address, stored in `message`."""
        return (message.provider_data or {}).get(self._data_key) or {}

    async def _call(
        self, request: ModelRequest, on_text: Callable[[str], None] | None
    ) -> ModelResponse:
        """Make a call. If a refusal reveals one of the server's rules, adjust and send it again."""
        if files_in(request):
            request = with_sendable_files(request, self.name)
        if self._ollama_window is not None:
            await self._ollama_window.check(request)
        tried = [self._rules]
        while True:
            body, new_reader = self._build(request, tried[-1], on_text is not None)
            exchange = _Exchange(
                self._endpoint,
                to_json(body),
                new_reader,
                on_text,
                request.on_reasoning,
                self._with_cost,
                partial(self._check_server, request, tried[-1]),
            )
            try:
                response = await self._endpoint.retrying(
                    exchange.attempt, unless=exchange.has_delivered
                )
                break
            except ModelError as error:
                refused = error.status in (400, 422) and not exchange.has_delivered()
                if not refused or (rules := adjust_for_refusal(tried[-1], str(error))) in tried:
                    _mention_files(error, request)
                    raise
                tried.append(rules)
        if len(tried) > 1:
            # Remember what worked. A refused schema says nothing about the next schema, though.
            self._rules = replace(tried[-1], accepts_schemas=self._rules.accepts_schemas)
        return self._finish(request, response)

    def _check_server(self, request: ModelRequest, rules: Provider) -> None:
        """llama.cpp silently ignores a choice that names a tool, so count that as a refusal."""
        if rules.names_tools and _names_tool(request) and self._endpoint.server == "llama.cpp":
            raise AttemptError("tool_choice cannot name a tool on llama.cpp", status=400)

    def _build(
        self, request: ModelRequest, rules: Provider, stream: bool
    ) -> tuple[Json, Callable[[], Reader]]:
        """Build the body from the request, the model's settings and the request's settings."""
        settings: Json = {}
        extra_tools: list[Json] = []
        configured_limit = None
        for layer in (self._settings, request.settings or {}):
            _merge(settings, layer)
            extra_tools += settings.pop("tools", None) or ()
            if limits := [layer[field] for field in _LIMIT_FIELDS if field in layer]:
                configured_limit = min(filter(None, limits), default=None)
        extra_tools += map(dict, request.hosted_tools)
        if not rules.names_tools and _names_tool(request):
            chosen = [tool for tool in request.tools if tool.name == request.tool_choice]
            request, extra_tools = replace(request, tools=chosen, tool_choice="required"), []
        limit_field = self._limit_field(rules, settings)
        body, new_reader = self._prepare(
            request, rules, _without_duplicate_tools(request, extra_tools), stream
        )
        _merge(body, {name: value for name, value in settings.items() if name not in _LIMIT_FIELDS})
        if request.tool_choice is not None:
            body["tool_choice"] = self._tool_choice(request.tool_choice)
        if "tools" not in body:  # Providers refuse these two fields in a request without tools.
            body.pop("tool_choice", None)
            body.pop("parallel_tool_calls", None)
        # A budget arrives as request.max_tokens, so a setting may lower it but never raise it.
        limits = [limit for limit in (request.max_tokens, configured_limit) if limit]
        if limit := min(limits, default=self._default_limit):
            body[limit_field] = limit
        return body, new_reader

    def _finish(self, request: ModelRequest, response: ModelResponse) -> ModelResponse:
        """Repair the reply's tool calls, and move any leading thinking out of its text."""
        if response.tool_calls:
            # Some servers number their calls from 0 in every reply.
            used = {call.id for message in request.messages for call in message.tool_calls}
            for call in response.tool_calls:
                if call.id in used:
                    call.id = f"call_{new_id()}"
            last = response.tool_calls[-1]
            if response.finish_reason == "length" and not last.arguments:
                last.arguments = "{"  # They were cut off before they began, and are not empty.
        # Everything but the finish detail is stored under a key that only this model reads.
        data = dict(response.provider_data or {})
        shared = {"finish_detail": data.pop("finish_detail")} if "finish_detail" in data else {}
        thinking, response.text = split_thinking(response.text)
        if thinking and response.tool_calls:
            data["thinking"] = thinking  # Some models need it back to go on with their work.
        response.provider_data = ({self._data_key: data} if data else {}) | shared or None
        return response

    def _with_cost(self, usage: Usage) -> Usage:
        """Fill in the cost from the user's price, the provider's report or the catalogue.

        The first of these that is available is used.
        """
        # A count that is negative, or leaves out the cached input, could make the cost negative.
        cached = max(0, usage.cache_read_tokens) + max(0, usage.cache_write_tokens)
        usage.input_tokens = max(usage.input_tokens, cached)
        usage.output_tokens = max(usage.output_tokens, 0)
        price, listing = self.price, vars(self).get("_listing")
        if listing is not None and price is listing.price:
            usage.usd = usage.usd or listing.cost(usage)
        elif price is not None:
            usage.usd = price.cost(usage)
        return usage


def _names_tool(request: ModelRequest) -> bool:
    return request.tool_choice is not None and request.tool_choice not in GENERAL_CHOICES


def _mention_files(error: ModelError, request: ModelRequest) -> None:
    """Add to a refusal that the request has a PDF, since servers seldom say so themselves."""
    is_refusal = error.status in (400, 415, 422, 500) and not isinstance(error, ContextOverflow)
    if is_refusal and (files := files_in(request)):
        error.args = (
            f"{error} The request has a file of the type {files[-1].media_type}, which this model "
            "or server may be unable to take.",
        )


def _merge(target: Json, fields: Mapping[str, Any]) -> None:
    for name, value in fields.items():
        both_objects = isinstance(value, Mapping) and isinstance(target.get(name), Mapping)
        target[name] = {**target[name], **value} if both_objects else value


def _without_duplicate_tools(request: ModelRequest, tools: list[Json]) -> list[Json]:
    """Leave out each tool that is offered already, since providers refuse a repeated name."""
    names = {tool.name for tool in request.tools} if tools else set()
    new: list[Json] = []
    for tool in tools:
        name = tool.get("function", tool).get("name")
        if tool not in new and (name is None or name not in names):
            names.add(name)
            new.append(tool)
    return new


class _Exchange:
    """The attempts to send one request body."""

    def __init__(
        self,
        endpoint: Endpoint,
        body: bytes,
        new_reader: Callable[[], Reader],
        on_text: Callable[[str], None] | None,
        on_reasoning: Callable[[str], None] | None,
        with_cost: Callable[[Usage], Usage],
        check_server: Callable[[], None],
    ) -> None:
        self._check_server = check_server
        self._endpoint = endpoint
        self._body = body
        self._new_reader = new_reader
        self._on_text = on_text
        self._on_reasoning = on_reasoning
        self._with_cost = with_cost
        self._delivered = self._has_reasoned = False
        self._usage: Usage | None = None

    def has_delivered(self) -> bool:
        return self._delivered

    async def attempt(self) -> ModelResponse:
        """Make one attempt. Its usage includes what the provider reported for earlier ones."""
        reader = self._new_reader()
        if self._has_reasoned:  # This attempt's reasoning would run on from that of the last.
            self._on_reasoning = None
        try:
            response = await self._receive(reader)
        except AttemptError as failure:
            failure.usage = self._add_usage(reader)
            raise
        response.usage = self._add_usage(reader)
        return response

    async def _receive(self, reader: Reader) -> ModelResponse:
        thinking_filter = ThinkingFilter(self._deliver_reasoning)

        def on_event(data: str) -> bool:
            self._check_server()
            try:
                event = None if data.strip() == "[DONE]" else from_json(data)
                text = reader.feed(event)
                if event is not None and self._on_reasoning is not None:
                    self._deliver_reasoning(reader.reasoning_in(event))
            except SHAPE_ERRORS as error:
                raise _unreadable_reply(error, data) from None
            self._deliver(thinking_filter.feed(text))
            return reader.done

        self._check_server()
        whole = await self._endpoint.post(self._body, on_event)
        self._check_server()
        try:
            response = reader.read(reader.assembled() if whole is None else whole)
        except SHAPE_ERRORS as error:
            raise _unreadable_reply(error, to_json(whole).decode()) from None
        if whole is not None:  # A server may ignore `stream`.
            self._deliver(thinking_filter.feed(response.text))
        self._deliver(thinking_filter.flush())
        return response

    def _add_usage(self, reader: Reader) -> Usage | None:
        try:
            usage = reader.usage()
        except SHAPE_ERRORS:
            usage = None  # The kernel estimates it, which is better than losing the answer.
        if usage is not None:
            usage = self._with_cost(usage)
            self._usage = usage if self._usage is None else self._usage + usage
        return self._usage

    def _deliver_reasoning(self, text: str) -> None:
        if text and self._on_reasoning is not None:
            self._has_reasoned = True
            self._on_reasoning(text)

    def _deliver(self, text: str) -> None:
        if text and self._on_text is not None:
            self._delivered = True
            self._on_text(text)


def _unreadable_reply(error: Exception, sent: str) -> AttemptError:
    return AttemptError(f"the reply is not in the format of this API ({error!r}). It sent: {sent}")
