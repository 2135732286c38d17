"""A model call. After replay, each candidate model passes tracing, budget and middleware."""

from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import anyio
from anyio.lowlevel import checkpoint_if_cancelled
from opentelemetry.trace import SpanKind

from agentkit._calls._middleware import Call, run_middleware
from agentkit._calls._output_limit import OutputLimit
from agentkit._calls._partial_output import PartialOutput
from agentkit._calls._responses import dump_response, load_response, normalize_response
from agentkit._calls._waits import wait_for_rate_limit
from agentkit._guards._budget import Amount
from agentkit._guards._policy import check_hosted_tools
from agentkit._guards._reservation import Reservation
from agentkit._ports._model import Model, ModelChoice, model_name
from agentkit._runs._config import is_model_picker
from agentkit._runs._failures import as_failure
from agentkit._runs._scope import Operation, Scope
from agentkit._storage._records import Record
from agentkit._tracing._attributes import client_attributes, content_attributes, response_attributes
from agentkit._tracing._telemetry import OperationSpan, Telemetry
from agentkit._values._chat import ModelRequest, ModelResponse
from agentkit._values._error_codec import dump_error
from agentkit._values._errors import (
    AgentkitError,
    BudgetExceeded,
    ModelError,
    StoreError,
    UsageError,
)
from agentkit._values._events import (
    AllEvents,
    Event,
    MessageEnded,
    PartialOutputEvent,
    ReasoningEvent,
    TextEvent,
    TextResetEvent,
)
from agentkit._values._json import digest, load_dataclass, new_id
from agentkit._values._limits import RateLimit
from agentkit._values._usage import Usage, dump_usage

_INTERRUPTED = "interrupted-model"


class _Unpriced(BudgetExceeded):
    """A model has no price, so the next one in the list is tried.

    Errors are stored with the name of their class and module, so neither may be renamed.
    """


class ModelInvocation(Operation[ModelResponse]):
    """One call of a model, or of a list of models in turn: `Context.call_model`.

    Model calls match their records by position, so that a changed prompt does not stop a run from
    being resumed. Calls that overlap in one scope have no fixed order, and match by their request.
    A call gets its key only when it ends, since only then is it known whether it overlapped.
    """

    action = "call a model"
    is_always_stored = True  # it has been paid for
    has_hooks = True
    overlapped = False
    """Whether another model call has been in progress in the same scope at the same time."""
    # These stay as they are unless somebody listens, or there is a budget.
    _has_emitted_text = False
    _message_id: str | None = None  # of the reply that listeners have seen a part of
    _partial_output: PartialOutput | None = None
    _reservation: Reservation | None = None

    def __init__(
        self,
        scope: Scope,
        model: ModelChoice,
        request: ModelRequest,
        quiet: bool,
        on_text: Callable[[str], object] | None,
    ) -> None:
        super().__init__(scope, "")
        self._model = model
        self._request = request
        self._quiet = quiet
        self._on_text = on_text
        self._usage: Usage | None = None  # of every model that was asked
        self._usage_by_model: list[tuple[str, list[Any]]] = []
        self._response: ModelResponse | None = None

    # The record

    def take_record(self) -> Record | None:
        scope, journal = self.scope, self.scope.run.journal
        while (interrupted := journal.take(scope.peek_key(_INTERRUPTED))) is not None:
            scope.next_key(_INTERRUPTED)
            scope.restore([interrupted])
        for name in (self._name_by_request(), "model"):
            if (record := journal.take(scope.peek_key(name))) is not None:
                self.key = scope.next_key(name)
                return record
        return None

    def _name_by_request(self) -> str:
        latest = [message.text for message in self._request.messages[-2:]]
        return "model:" + digest([self._request.system, latest])

    def save(self, fields: Record) -> None:
        scope = self.scope
        if not self.key:
            self.key = scope.next_key(self._name_by_request() if self.overlapped else "model")
        if self._usage is not None:
            fields["usage"] = dump_usage(self._usage)
            if scope.config.budgets:
                scope.run.spending.charge(scope.config.budgets, Amount.of(self._usage), self.key)
            for position, (name, usage) in enumerate(self._usage_by_model):
                scope.log_usage(name, usage, self.key, position)
        super().save(fields)

    def failure(self, error: Exception) -> Record:
        self._end_message(MessageEnded)
        return {"error": dump_error(error), "steps": 0}

    def value(self) -> ModelResponse:
        return self._response or load_response(self.record)

    def on_begin(self) -> None:
        calls = self.scope.model_calls
        if calls:
            calls[0].overlapped = self.overlapped = True
        calls.append(self)

    async def on_end(self, error: BaseException | None) -> None:
        scope, run = self.scope, self.scope.run
        scope.model_calls.remove(self)
        if self._message_id is not None:
            self._end_message(TextResetEvent if run.suspending else MessageEnded)
        if self._usage is not None and not self.record and run.status is None:
            # The call was cut off after it had cost something. A replay makes it again.
            self.key, self.is_optional = scope.next_key(_INTERRUPTED), True
            self.save({"steps": 0})
            scope.state.add(self.record)
        if self._reservation is not None:
            try:
                if run.journal.has_unwritten_charges and run.status is None:
                    with anyio.CancelScope(shield=True), suppress(StoreError):
                        await run.journal.commit()  # if this fails, closing the run tries again
            finally:
                await self._reservation.release()

    # Making the call

    async def execute(self) -> Record:
        run = self.scope.run
        choice: Any = self._model
        if run.cancel_scope.cancel_called:
            await checkpoint_if_cancelled()
        if (override := self.scope.config.model) is not None:
            choice = override(choice) if is_model_picker(override) else override  # type: ignore[operator]
        if isinstance(choice, (list, tuple)):
            response = await self._ask_in_turn(choice)
        else:
            response = await self._ask(choice)
        response.usage, self._response = self._usage, response
        if self._message_id is not None:
            self._end_message(MessageEnded)
        return dump_response(response)

    async def _ask_in_turn(self, candidates: Sequence[Model | str]) -> ModelResponse:
        if not candidates:
            raise UsageError("The list of models is empty. Pass at least one model.")
        for candidate in candidates[:-1]:
            try:
                return await self._ask(candidate)
            except (ModelError, _Unpriced):
                if self._has_emitted_text and not self._can_reset_text():
                    raise  # another model's answer would run on from that text
                self._end_message(TextResetEvent)
                self._has_emitted_text = False
        return await self._ask(candidates[-1])

    def _can_reset_text(self) -> bool:
        """A run that records its events is read through `watch`, whoever else observes it."""
        if self.scope.run.journal.events is not None:
            return True
        return all(isinstance(observer, AllEvents) for observer in self.scope.config.observers)

    def _ask(self, candidate: Model | str) -> Awaitable[ModelResponse]:
        run = self.scope.run
        model = run.services.find_model(candidate) if isinstance(candidate, str) else candidate
        if run.telemetry is not None:
            return self._ask_in_span(run.telemetry, model)
        if self.scope.config.budgets or self.scope.config.middleware:
            return self._ask_within_budget(model)
        return self._complete(model, self._request)

    async def _ask_in_span(self, telemetry: Telemetry, model: Model) -> ModelResponse:
        config, request = self.scope.config, self._request
        attributes = client_attributes("chat", model)
        attributes["gen_ai.conversation.id"] = config.session_id
        if request.max_tokens is not None:
            attributes["gen_ai.request.max_tokens"] = request.max_tokens
        if request.temperature is not None:
            attributes["gen_ai.request.temperature"] = request.temperature
        if config.streaming:
            attributes["gen_ai.request.stream"] = True
        name = f"chat {attributes['gen_ai.request.model']}"
        operation = OperationSpan(telemetry, name, attributes, SpanKind.CLIENT)
        with operation as span:
            response = await self._ask_within_budget(model)
            usage = self._usage or Usage()
            span.set_attributes(response_attributes(response, usage))
            if telemetry.capture:
                span.set_attributes(content_attributes(request, response))
            operation.measure(usage)
            return response

    async def _ask_within_budget(self, model: Model) -> ModelResponse:
        config = self.scope.config
        send = self._ask_with_middleware if config.middleware else self._complete
        if not config.budgets:
            return await send(model, self._request)
        limit = await self._reserve(model, self._request)
        try:
            return await send(model, limit.limited_request())
        except ModelError as error:
            if not limit.is_refused_as_too_high(error):
                raise
            maximum = limit.maximum_in(error)
        response = await send(model, self._request)
        if maximum is not None:
            self.scope.run.services.model_maximums[model_name(model)] = maximum
        return response

    async def _ask_with_middleware(self, model: Model, request: ModelRequest) -> ModelResponse:
        config, was_answered = self.scope.config, False

        async def proceed(call: Call) -> ModelResponse:
            nonlocal was_answered
            if call.model is None or call.request is None:
                raise UsageError(
                    "Middleware removed the call's model or request. To stop a call, raise an "
                    "error or return a response without calling proceed."
                )
            final = call.request
            is_as_reserved = call.model is model and final == request and self._usage is None
            if config.budgets and not is_as_reserved:
                final = (await self._reserve(call.model, final)).limited_request()
            response = await self._complete(call.model, final)
            was_answered = True
            return response

        call = Call(
            kind="model",
            name=model_name(model),
            ctx=self.scope.new_context(),
            model=model,
            request=replace(request, messages=list(request.messages)),
        )
        response = normalize_response(await run_middleware(config.middleware, call, proceed))
        if not (was_answered or self._has_emitted_text):  # the middleware answered by itself
            self._emit_text(response.text)
        self._usage = self._usage or Usage()
        return response

    async def _reserve(self, model: Model, request: ModelRequest) -> OutputLimit:
        """Reserve room in the budgets, and return the limit that keeps the answer within it."""
        run, budgets = self.scope.run, self.scope.config.budgets
        if getattr(model, "price", None) is None and any(
            budget.usd is not None for budget in budgets
        ):
            raise _Unpriced(
                f"Model {model_name(model)!r} has no price, so a limit in usd cannot be enforced. "
                "Give it price=Price(input, output)."
            )
        limit = OutputLimit(
            request, model, budgets, run.services.model_maximums.get(model_name(model))
        )
        # What earlier tries of this call cost is not charged until the call ends.
        uncharged = Amount.of(self._usage or Usage())
        if self._reservation is not None:
            await self._reservation.release()
        accounts = [(budget, run.services.accounts.account_of(budget)) for budget in budgets]
        reservation = self._reservation = Reservation(accounts)

        def choose(remaining: Amount) -> Amount:
            unreserved = reservation.unreserved()
            return uncharged + limit.choose(remaining - uncharged, unreserved - uncharged)

        await run.suspend_on_outage(reservation.acquire(choose))
        return limit

    async def _complete(self, model: Model, request: ModelRequest) -> ModelResponse:
        """Call the model itself, and count its usage."""
        if request.hosted_tools:
            for policy in self.scope.config.policies:
                check_hosted_tools(policy)
            self.scope.state.lower_trust("untrusted")
        if isinstance(limit := getattr(model, "rate_limit", None), RateLimit):
            calls = (*self.scope.enclosing_calls, f"model {id(self)}")
            await wait_for_rate_limit(self.scope, limit, calls)
        stream = getattr(model, "stream", None) if self.scope.config.streaming else None
        pieces: list[str] = []
        try:
            if stream is None:
                response = normalize_response(await model.complete(request))
                if self.scope.config.observers:
                    self._emit_text(response.text)
            else:
                response = normalize_response(
                    await stream(self._listen(request), lambda text: self._receive(text, pieces))
                )
                if self._partial_output is not None and self._partial_output.read():
                    self._emit_part(PartialOutputEvent, output=self._partial_output.value)
        except BaseException as raised:
            # A provider bills for an answer that it rejected, and for one that was cut off.
            if reported := getattr(raised, "reported_usage", None):
                usage = load_dataclass(Usage, reported)
                self._count_usage(model, request, ModelResponse(usage=usage))
            elif pieces:
                self._count_usage(model, request, ModelResponse("".join(pieces)))
            if isinstance(raised, AgentkitError) or (error := as_failure(raised)) is None:
                raise
            raise ModelError(f"Model {model_name(model)!r} raised {error!r}") from error
        self._count_usage(model, request, response)
        return response

    def _count_usage(self, model: Model, request: ModelRequest, response: ModelResponse) -> None:
        usage = response.usage
        if usage is None or not (usage.input_tokens or usage.output_tokens):
            answer = ModelRequest(messages=(response.to_message(),))
            usage = Usage(request.estimate_tokens(), answer.estimate_tokens(), estimated=True)
        if not usage.usd and (price := getattr(model, "price", None)) is not None:
            usage = usage + Usage(usd=price.cost(usage))
        self.title = model_name(model)
        self._usage_by_model.append((self.title, dump_usage(usage)))
        self._usage = usage if self._usage is None else self._usage + usage

    # Events

    def _listen(self, request: ModelRequest) -> ModelRequest:
        """Get ready to report the reasoning and the partial output, if anybody wants them."""
        config = self.scope.config
        if self._quiet or config.text_guards or not config.wants_all_events:
            return request
        schema = request.output_schema
        self._partial_output = None if schema is None else PartialOutput(self.scope.state, schema)
        return replace(request, on_reasoning=self._emit_reasoning)

    def _receive(self, text: str, pieces: list[str]) -> None:
        if text:
            pieces.append(text)
            if self._on_text is not None:
                self._on_text(text)
            self._emit_text(text)
            if self._partial_output is not None and self._partial_output.feed(text):
                self._emit_part(PartialOutputEvent, output=self._partial_output.value)

    def _emit_text(self, text: str) -> None:
        config = self.scope.config
        if text and config.observers and not (self._quiet or config.text_guards):
            self._has_emitted_text = config.streaming
            self._emit_part(TextEvent, text=text)

    def _emit_reasoning(self, text: str) -> None:
        if text:
            self._emit_part(ReasoningEvent, text=text)

    def _emit_part(self, kind: Callable[..., Event], **fields: object) -> None:
        scope = self.scope
        if self._message_id is None and scope.config.wants_all_events:
            self._message_id = new_id()
        scope.emit(kind(**scope.event_source(), **fields, message_id=self._message_id))

    def _end_message(self, kind: type[MessageEnded | TextResetEvent]) -> None:
        if self._message_id is not None:
            self.scope.emit(kind(**self.scope.event_source(), message_id=self._message_id))
            self._message_id = None
