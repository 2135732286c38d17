"""The path of a model call: replay, then for each candidate trace, budget and middleware."""

from collections.abc import Awaitable, Sequence
from dataclasses import replace
from typing import Any

from anyio.lowlevel import checkpoint_if_cancelled
from opentelemetry.trace import SpanKind

from agentkit._calls._middleware import Call, through
from agentkit._calls._responses import dump_response, load_response, tidied
from agentkit._calls._state import Frame
from agentkit._calls._terms import picks_model
from agentkit._guards._reservation import DEFAULT_MAX_TOKENS, Reservation, Room, output_allowance
from agentkit._journal._journal import Record
from agentkit._ports._model import Model, ModelChoice, model_name
from agentkit._tracing._attributes import client_attributes, content_attributes, response_attributes
from agentkit._tracing._telemetry import OperationSpan, Telemetry
from agentkit._values._chat import ModelRequest, ModelResponse
from agentkit._values._error_codec import dump_error, load_error
from agentkit._values._errors import (
    AgentkitError,
    BudgetExceeded,
    ModelError,
    PolicyDenied,
    UsageError,
    first_error,
)
from agentkit._values._events import TextEvent
from agentkit._values._json import digest
from agentkit._values._usage import Price, Usage, dump_usage


class _Unpriced(BudgetExceeded):
    """Refuses one model, where another in the chain may do."""


async def call_model(
    frame: Frame, /, model: ModelChoice, request: ModelRequest, *, quiet: bool = False
) -> ModelResponse:
    """Call a model under the budget. Of several, the next is tried when one fails.

    The text of a `quiet` call, such as a summary, is not sent to listeners.
    """
    run = frame._run
    if run.journal.earlier and (record := _recorded(frame, request)) is not None:
        frame._recount([record])
        if "error" in record:
            raise load_error(record["error"])
        return load_response(record)
    call = _ModelCall(frame, quiet)
    if siblings := frame._models:
        siblings[0].overlapped = call.overlapped = True
        siblings.append(call)
    else:
        siblings = frame._models = [call]
    run.active += 1
    try:
        await run.admit(frame._path, "call a model")
        if run.scope.cancel_called:
            await checkpoint_if_cancelled()
        try:
            if (override := frame._terms.model) is not None:
                model = _overridden(model, override)
            if isinstance(model, (list, tuple)):
                response = await call.first_answer(model, request)
            else:
                response = await call.ask(model, request)  # type: ignore[arg-type]
        except UsageError:
            raise
        except AgentkitError as error:
            await call.record(request, {"error": dump_error(error), "steps": 0})
            raise
        await call.record(request, dump_response(response))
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


def _overridden(choice: ModelChoice, override: Any) -> ModelChoice:
    return override(choice) if picks_model(override) else override  # type: ignore[no-any-return]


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
        if not models:
            raise UsageError("The list of models is empty.")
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
            spent = record["usage"] = dump_usage(self.usage)
            frame._work.add_usage(spent, record.get("steps", 1))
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
        attributes["gen_ai.conversation.id"] = self.frame._terms.session_id
        if request.max_tokens is not None:
            attributes["gen_ai.request.max_tokens"] = request.max_tokens
        if request.temperature is not None:
            attributes["gen_ai.request.temperature"] = request.temperature
        if self.frame._terms.streaming:
            attributes["gen_ai.request.stream"] = True
        name = f"chat {attributes['gen_ai.request.model']}"
        operation = OperationSpan(telemetry, name, attributes, SpanKind.CLIENT)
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
        allowed = replace(request, messages=list(request.messages))

        async def last(call: Call) -> ModelResponse:
            if call.model is None or call.request is None:
                raise UsageError("Middleware removed the call's model or request.")
            changed = call.model is not model or call.request != allowed or self.usage is not None
            asked = call.request
            if changed and frame._terms.budgets:
                asked = await self._reserve(call.model, asked)
            return await self._complete(call.model, asked)

        ctx: Any = frame
        offered = replace(request, messages=list(request.messages))
        call = Call(kind="model", name=model_name(model), ctx=ctx, model=model, request=offered)
        try:
            response = tidied(await through(frame._terms.middleware, last)(call))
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
        run.budgets |= set(budgets)
        self.reservation = Reservation(budgets, run.core.store, run.run_id, run.core.leases.holder)
        await self.reservation.hold(claim)
        return replace(request, max_tokens=allowed)

    async def _complete(self, model: Model, request: ModelRequest) -> ModelResponse:
        terms = self.frame._terms
        try:
            if terms.streaming and (stream := getattr(model, "stream", None)) is not None:
                response = tidied(await stream(request, self._deliver))
            else:
                response = tidied(await model.complete(request))
                if terms.observers:
                    self._deliver(response.text)
        except AgentkitError:
            raise
        except Exception as error:
            cause = first_error(error)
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
