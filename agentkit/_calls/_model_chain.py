"""The path of a model call: replay, then for each candidate trace, budget and middleware."""

import dataclasses
from collections.abc import Awaitable, Sequence
from typing import Any

from anyio.lowlevel import checkpoint_if_cancelled
from opentelemetry.trace import SpanKind

from agentkit._calls._middleware import Call, through
from agentkit._calls._state import Frame
from agentkit._guards._reservation import DEFAULT_MAX_TOKENS, Reservation, Room, output_allowance
from agentkit._journal._journal import Record
from agentkit._ports._model import Model, ModelChoice, model_name
from agentkit._tracing._attributes import client_attributes, content_attributes, response_attributes
from agentkit._tracing._telemetry import Operation, Telemetry
from agentkit._values._chat import ModelRequest, ModelResponse, ToolCall
from agentkit._values._errors import (
    AgentkitError,
    BudgetExceeded,
    ModelError,
    PolicyDenied,
    UsageError,
    sole,
)
from agentkit._values._events import TextEvent
from agentkit._values._faults import dump_error, load_error
from agentkit._values._json import digest, new_id, to_data, to_json
from agentkit._values._usage import Price, Usage, dump_usage, load_usage


class _Unpriced(BudgetExceeded):
    """Refuses one model, where another in the chain may do."""


async def call_model(
    frame: Frame, choice: ModelChoice, request: ModelRequest, quiet: bool
) -> ModelResponse:
    run = frame._run
    if run.journal.earlier and (record := _recorded(frame, request)) is not None:
        frame._recount([record])
        if "error" in record:
            raise load_error(record["error"])
        return _load(record)
    call = _ModelCall(frame, quiet)
    siblings = frame._models = frame._models or []
    siblings.append(call)
    if len(siblings) > 1:
        siblings[0].overlapped = call.overlapped = True
    run.active += 1
    try:
        await run.admit(frame._path, "call a model")
        if run.scope.cancel_called:
            await checkpoint_if_cancelled()
        try:
            models = _candidates(frame, choice)
            response = await (
                call.first_answer(models, request) if models[1:] else call.ask(models[0], request)
            )
        except UsageError:
            raise
        except AgentkitError as error:
            await call.record(request, {"error": dump_error(error), "steps": 0})
            raise
        await call.record(request, _dump(response))
        response.usage = call.usage
        return response
    finally:
        siblings.remove(call)
        run.leave()
        if call.reservation is not None:
            await call.reservation.settle(call.usage)


def _recorded(frame: Frame, request: ModelRequest) -> Record | None:
    """Calls match by position. Those that overlapped have none, so they match by request."""
    for name in (_fingerprint(request), "model"):
        if f"{frame._path}/{name}#{frame._counts.get(name, 0)}" in frame._run.journal.earlier:
            return frame._run.journal.earlier.pop(frame._key(name))
    return None


def _fingerprint(request: ModelRequest) -> str:
    return "model:" + digest([request.system, [message.text for message in request.messages[-2:]]])


def _candidates(frame: Frame, choice: ModelChoice) -> Sequence[Model | str]:
    if (override := frame._terms.model) is not None:
        is_function = callable(override) and not hasattr(override, "complete")
        choice = override(choice) if is_function else override  # type: ignore[operator,assignment]
    models: Any = choice if isinstance(choice, (list, tuple)) else (choice,)
    if not models:
        raise UsageError("The list of models is empty.")
    return models  # type: ignore[no-any-return]


class _ModelCall:
    __slots__ = ("delivered", "frame", "overlapped", "quiet", "reservation", "usage")

    def __init__(self, frame: Frame, quiet: bool) -> None:
        self.frame = frame
        self.quiet = quiet
        self.overlapped = False
        self.delivered = False
        self.reservation: Reservation | None = None
        self.usage: Usage | None = None

    async def first_answer(
        self, models: Sequence[Model | str], request: ModelRequest
    ) -> ModelResponse:
        for model in models[:-1]:
            try:
                return await self.ask(model, request)
            except (ModelError, _Unpriced):
                if self.delivered:  # a listener would get two answers run together
                    raise
        return await self.ask(models[-1], request)

    async def record(self, request: ModelRequest, record: Record) -> None:
        frame = self.frame
        run = frame._run
        if self.usage is not None:
            record["usage"] = dump_usage(self.usage)
            frame._work.tally.add_usage(self.usage, record.get("steps", 1))
        run.journal.add(frame._key(_fingerprint(request) if self.overlapped else "model"), record)
        reservation, self.reservation = self.reservation, None
        if reservation is not None:
            await reservation.settle(self.usage, run.commit)
        if run.journal.durable:
            await run.commit()

    def ask(self, named: Model | str, request: ModelRequest) -> Awaitable[ModelResponse]:
        """The chain from its first link that has anything to do."""
        run, terms = self.frame._run, self.frame._terms
        model = run.core.runtime.model(named) if isinstance(named, str) else named
        if run.telemetry is not None:
            return self._traced(run.telemetry, model, request)
        return (self._guarded if terms.budgets or terms.middleware else self._complete)(
            model, request
        )

    async def _traced(
        self, telemetry: Telemetry, model: Model, request: ModelRequest
    ) -> ModelResponse:
        attributes = client_attributes("chat", model)
        attributes["gen_ai.request.max_tokens"] = request.max_tokens
        attributes["gen_ai.request.temperature"] = request.temperature
        attributes["gen_ai.request.stream"] = self.frame._terms.streaming or None
        attributes["gen_ai.conversation.id"] = self.frame._terms.session_id
        operation = Operation(telemetry, f"chat {model_name(model)}", attributes, SpanKind.CLIENT)
        with operation as span:
            response = await self._guarded(model, request)
            usage = self.usage or Usage()
            span.set_attributes(response_attributes(response, usage))
            if telemetry.capture:
                span.set_attributes(content_attributes(request, response))
            operation.measure(usage)
            return response

    async def _guarded(self, model: Model, request: ModelRequest) -> ModelResponse:
        frame = self.frame
        if frame._terms.budgets:
            request = await self._reserve(model, request)
        if not frame._terms.middleware:
            return await self._complete(model, request)
        allowed = dataclasses.replace(request, messages=list(request.messages))

        async def last(call: Call) -> ModelResponse:
            if call.model is None or call.request is None:
                raise UsageError("Middleware removed the call's model or request.")
            changed = call.model is not model or call.request != allowed or self.usage is not None
            if changed and frame._terms.budgets:
                return await self._complete(
                    call.model, await self._reserve(call.model, call.request)
                )
            return await self._complete(call.model, call.request)

        ctx: Any = frame
        offered = dataclasses.replace(request, messages=list(request.messages))
        call = Call(kind="model", name=model_name(model), ctx=ctx, model=model, request=offered)
        try:
            response = _tidied(await through(frame._terms.middleware, last)(call))
        except AgentkitError:
            raise
        except Exception as error:
            raise PolicyDenied(
                f"Middleware raised {type(error).__name__} on a model call."
            ) from error
        self.usage = self.usage or Usage()
        return response

    async def _reserve(self, model: Model, request: ModelRequest) -> ModelRequest:
        """Hold room for the call, and clamp its output to that room."""
        run, budgets = self.frame._run, self.frame._terms.budgets
        price: Price | None = getattr(model, "price", None)
        if price is None and any(budget.usd is not None for budget in budgets):
            raise _Unpriced(
                f"Model {model_name(model)!r} has no price, so a cap in usd cannot hold. "
                "Give it price=Price(input, output)."
            )
        size, spent = request.estimate_tokens(), self.usage or Usage()
        wanted = request.max_tokens or DEFAULT_MAX_TOKENS
        for cap in (budget.step_tokens for budget in budgets if budget.step_tokens is not None):
            if cap <= size:
                raise BudgetExceeded(f"A step may take {cap:,} tokens; this takes about {size:,}.")
            wanted = min(wanted, cap - size)
        allowed = wanted

        def claim(room: Room) -> tuple[float, float]:
            nonlocal allowed
            room = Room(room.tokens - spent.total_tokens, room.usd - spent.usd)
            allowed = output_allowance(room, wanted, size, price)
            cost = price.cost(Usage(size, allowed)) if price else 0.0
            return spent.total_tokens + size + allowed, spent.usd + cost

        if self.reservation is not None:
            await self.reservation.settle(None)
        run.budgets.update(budgets)
        self.reservation = Reservation(budgets, run.core.store, run.run_id, run.core.leases.holder)
        await self.reservation.hold(claim)
        return dataclasses.replace(request, max_tokens=allowed)

    async def _complete(self, model: Model, request: ModelRequest) -> ModelResponse:
        terms = self.frame._terms
        try:
            if terms.streaming and (stream := getattr(model, "stream", None)) is not None:
                response = _tidied(await stream(request, self._deliver))
            else:
                response = _tidied(await model.complete(request))
                if terms.observers:
                    self._deliver(response.text)
        except AgentkitError:
            raise
        except Exception as error:
            cause = sole(error)
            raise ModelError(f"Model {model_name(model)!r} raised {cause!r}") from cause
        usage = response.usage
        if usage is None or not (usage.input_tokens or usage.output_tokens):
            answer = ModelRequest(messages=(response.to_message(),))
            usage = Usage(request.estimate_tokens(), answer.estimate_tokens(), estimated=True)
        if not usage.usd and (price := getattr(model, "price", None)) is not None:
            usage = usage + Usage(usd=price.cost(usage))
        self.usage = usage if self.usage is None else self.usage + usage
        return response

    def _deliver(self, text: str) -> None:
        if text and not self.quiet:
            frame = self.frame
            self.delivered = frame._terms.streaming
            frame._emit(
                TextEvent(agent=frame._work.agent.name, run_id=frame._run.root_id, text=text)
            )


def _tidied(response: ModelResponse) -> ModelResponse:
    """A copy in which text is a string, and each call has an id of its own and JSON text."""
    if not isinstance(response, ModelResponse):
        raise ModelError(f"A model must return a ModelResponse, not a {type(response).__name__}.")
    calls: list[ToolCall] = []
    seen = set()
    for call in response.tool_calls or ():
        call_id = call.id if call.id and call.id not in seen else f"call_{new_id()}"
        seen.add(call_id)
        arguments: Any = call.arguments or "{}"
        text = to_data(arguments) if isinstance(arguments, str) else to_json(arguments).decode()
        calls.append(ToolCall(call_id, call.name, text))
    return ModelResponse(
        to_data(response.text or ""),
        tool_calls=calls or (),
        usage=response.usage,
        finish_reason=response.finish_reason,
        provider_data=response.provider_data and to_data(response.provider_data),
        id=response.id,
        model=response.model,
    )


def _dump(response: ModelResponse) -> Record:
    record: Record = {"text": response.text}
    if response.tool_calls:
        record["asks"] = [[call.id, call.name, call.arguments] for call in response.tool_calls]
    if response.provider_data:
        record["provider"] = response.provider_data
    if response.finish_reason is not None:
        record["finish"] = response.finish_reason
    return record


def _load(record: Record) -> ModelResponse:
    return ModelResponse(
        record["text"],
        tool_calls=[ToolCall(*call) for call in record.get("asks", ())] or (),
        usage=load_usage(record["usage"]),
        finish_reason=record.get("finish"),
        provider_data=record.get("provider"),
    )
