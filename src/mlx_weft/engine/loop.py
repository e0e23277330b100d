"""The step loop. One step runs on the device while the last one's tokens are read."""

import logging
import time
from collections.abc import Callable
from dataclasses import dataclass

import mlx.core as mx

from mlx_weft.engine.costs import Costs
from mlx_weft.engine.job import End, Token
from mlx_weft.engine.lookup import Lookup
from mlx_weft.engine.memory import Budget, megabytes
from mlx_weft.engine.pace import Pace
from mlx_weft.engine.prefixes import PrefixCache
from mlx_weft.engine.request import Request
from mlx_weft.engine.runner import Runner
from mlx_weft.engine.sampling import Draw, draw, greedy
from mlx_weft.engine.scheduler import Chunk, Scheduler
from mlx_weft.engine.vision import Vision
from mlx_weft.errors import GenerationError, Overloaded, WeftError
from mlx_weft.models.model import Model
from mlx_weft.settings import EngineSettings
from mlx_weft.status import Totals

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Flight:
    """A step that was launched and has not been read."""

    chunks: list[Chunk]
    draw: Draw | None
    rows: dict[Request, int]  # each drawing request's first row in the draw
    logits: mx.array
    launched_at: float


class Loop:
    def __init__(
        self,
        model: Model,
        settings: EngineSettings,
        costs: Costs,
        budget: Budget,
        wake: Callable[[], None],
        on_end: Callable[[Request], None],
    ) -> None:
        self.totals = Totals()
        self.prefixes = PrefixCache()
        prefixes = self.prefixes if settings.prefix_cache else None
        self.scheduler = Scheduler(costs, prefixes, settings.max_num_seqs, settings.max_prefills)
        self.vision = Vision(model.encoder, self.totals, wake)
        self.runner = Runner(model, costs, prefixes)
        self._pace = Pace(costs.max_chunk, fixed=settings.step_tokens is not None)
        self._tuned = model.tuned
        self._max_draft = costs.max_draft
        self._budget = budget
        self._on_end = on_end
        self._lookups: dict[Request, Lookup] = {}
        self._chunks: list[Chunk] = []
        self._flight: Flight | None = None
        self._landed_at = 0.0
        self._sliced = False
        self._cache_room = 0

    def step(self) -> bool:
        """Do one round of work. Returns whether there was any."""
        busy = self._flight is not None
        self._chunks = []
        try:
            if self._needs_last_tokens():
                self._land()
            self._rearrange()
            budget = self._encode_media()
            self._chunks = self.scheduler.plan(budget, self._drafts())
            self._launch(self._chunks)
        except Exception as error:  # the one boundary for whatever a step raises
            self._recover(error)
            return True
        return busy or self._sliced or bool(self._chunks)

    def add(self, requests: list[Request]) -> None:
        self.totals.requests += len(requests)
        for request in requests:
            self.scheduler.add(request)

    def cancel(self, requests: list[Request]) -> None:
        for request in requests:
            if not request.done:
                self.end(request, request.ending("cancelled"))

    def clear_caches(self, media: bool) -> None:
        self.prefixes.clear()
        if media:
            self.vision.trim(0)

    def close(self) -> None:
        self.vision.close()
        for request in self.scheduler.running:
            request.encodings.clear()
            self.runner.release(request)

    def end(self, request: Request, outcome: End | WeftError) -> None:
        """Take a request out of the engine, wherever it is, and tell its client."""
        request.done = True
        self.scheduler.remove(request)
        self._lookups.pop(request, None)
        self._on_end(request)
        request.job.deliver(outcome)
        if isinstance(outcome, End):
            self.runner.remember(request, request.computed, self._cache_room)
        else:
            self.prefixes.forget(request.order)
        self.runner.release(request)
        request.encodings.clear()

    def _needs_last_tokens(self) -> bool:
        """Whether the next step cannot be planned while the last one's tokens are unread."""
        return self._flight is not None and any(
            chunk.draft
            or chunk.request.plain
            or chunk.request.suspect
            or chunk.request.length == chunk.request.limit
            or (chunk.request in self._lookups and self._lookups[chunk.request].draft())
            for chunk in self._flight.chunks
        )

    def _rearrange(self) -> None:
        """Bring the batch, the slabs and the caches in line with the budget."""
        scheduler, runner = self.scheduler, self.runner
        for request in scheduler.running:
            if due := {mark for mark in request.marks if mark <= request.computed}:
                request.marks -= due
                runner.remember(request, request.computed, self._cache_room)

        moves = scheduler.admit(self._budget.room)
        requests = scheduler.reserved_bytes + scheduler.media_bytes
        spare = self._budget.spare(requests)
        self._cache_room = min(spare, self._budget.cache_limit)
        for request, computed in moves.set_aside:
            self.totals.preemptions += 1
            runner.remember(request, computed, self._cache_room)
            runner.release(request)
        self._trim_caches()
        for request, prefix in moves.admitted:
            self._note_admission(request)
            runner.start(request, prefix)
        cached = self.prefixes.nbytes + self.vision.nbytes
        runner.seat_streams(scheduler.running, spare - cached, self._cache_room)
        self._trim_caches()
        cached = self.prefixes.nbytes + self.vision.nbytes
        runner.pool.compact(spare - cached)
        self._budget.record(requests, cached + runner.pool.spare_bytes)
        if scheduler.waiting and not scheduler.running and self._flight is None:
            self._break_deadlock()

    def _trim_caches(self) -> None:
        evicted = self.vision.trim(self._cache_room // 3)
        evicted += self.prefixes.trim(self._cache_room - self.vision.nbytes)
        self.totals.cache_evictions += evicted

    def _note_admission(self, request: Request) -> None:
        if request.cached_tokens is None:
            request.admitted_at = time.monotonic()
            request.cached_tokens = request.computed
            self.totals.prompt_tokens += request.prompt_length
            self.totals.cached_tokens += request.computed
        if self._max_draft and not (request.plain or request.job.sampler.needs_history):
            self._lookups[request] = Lookup(request, self._max_draft)

    def _break_deadlock(self) -> None:
        """Nothing runs, so no memory will come free. If the first in line needs more, one goes."""
        first, *others = self.scheduler.waiting
        needed = first.reserved + self.scheduler.media_bytes
        if needed > self._budget.most:
            victim = next((r for r in reversed(others) if r.media_bytes), first)
            reason = (
                f"The waiting requests need {megabytes(needed)}, and the memory budget leaves "
                f"{megabytes(self._budget.most)}. Try again, or raise --memory-budget-gb."
            )
            self.end(victim, Overloaded(reason))

    def _encode_media(self) -> int:
        """Give the tower a slice, if it is its turn. Returns the step's budget of prompt tokens.

        While streams run, a slice and a chunk of prompt take turns: a stream never waits for both.
        """
        running = self.scheduler.running
        wanted = self.vision.supply(running)
        streams = any(request.streaming for request in running)
        prompts_turn = streams and self._sliced and any(map(self.scheduler.can_read, running))
        self._sliced = bool(wanted) and not prompts_turn
        if self._sliced:
            self._land()  # its tokens should not wait for the slice
            if wanted := self.vision.supply(running):
                for request, error in self.vision.work(wanted, self._pace.seconds(streams)):
                    self.end(request, error)
        return 0 if streams and self._sliced else self._pace.tokens(streams)

    def _drafts(self) -> dict[Request, list[int]]:
        ready = (r for r in self._lookups if r.streaming and not r.unread)
        return {request: self._lookups[request].draft() for request in ready}

    def _launch(self, chunks: list[Chunk]) -> None:
        if not chunks:
            self._land()
            return
        chunks.sort(key=lambda chunk: chunk.request.plain)
        last, started = self._flight, time.perf_counter()
        drawn = last.draw.tokens if last and last.draw else None
        logits, state = self.runner.forward(chunks, drawn, last.rows if last else {})
        self.scheduler.launched(chunks)
        self.totals.steps += 1

        drawing = [chunk for chunk in chunks if chunk.draws]
        if last and any(chunk.request.job.sampler.needs_history for chunk in drawing):
            # Grammars and penalties need the last token. The pass does not, so it starts first.
            mx.async_eval(logits, state)
            self._land()
        rows, samplers, steps = {}, [], []
        for chunk in drawing:
            request, count = chunk.request, 1 + len(chunk.draft)
            rows[request], first = len(steps), chunk.start + chunk.count - request.prompt_length
            samplers += [greedy() if request.done else request.job.sampler] * count
            steps += range(first, first + count)
        picks = draw(logits, samplers, steps, tuned=self._tuned) if drawing else None
        mx.async_eval(picks.arrays if picks else logits, state)
        self._land()
        self._flight = Flight(chunks, picks, rows, logits, started)

    def _land(self) -> None:
        """Wait for the step in flight and hand out its tokens."""
        if (flight := self._flight) is None:
            return
        if flight.draw:
            picks = flight.draw.read()
        else:
            picks = []
            mx.eval(flight.logits)
        self._flight = None
        started, self._landed_at = max(flight.launched_at, self._landed_at), time.perf_counter()
        read = sum(chunk.count for chunk in flight.chunks if chunk.count > 1)
        self._pace.record(self._landed_at - started, read)
        for chunk in flight.chunks:
            if chunk.draws and not chunk.request.done:
                row = flight.rows[chunk.request]
                self._accept(chunk, picks[row : row + 1 + len(chunk.draft)])

    def _accept(self, chunk: Chunk, picks: list[Token | GenerationError]) -> None:
        """Take the drawn token, and one more for each guess that it proves right."""
        request, accepted = chunk.request, 0
        request.unread -= 1
        request.suspect = False
        for pick, guess in zip(picks, [*chunk.draft, None], strict=True):
            if isinstance(pick, GenerationError):
                self.end(request, pick)
                break
            self._emit(request, pick)
            if request.done or pick.id != guess:
                break
            accepted += 1
            request.computed += 1
        if chunk.draft:
            self.totals.drafted_tokens += len(chunk.draft)
            self.totals.accepted_tokens += accepted
            if not request.done:
                self._lookups[request].record(len(chunk.draft), accepted)

    def _emit(self, request: Request, token: Token) -> None:
        request.tokens.append(token.id)
        request.first_token_at = request.first_token_at or time.monotonic()
        self.totals.generated_tokens += 1
        request.job.deliver(token)
        if token.id in request.job.stop_tokens:
            self.end(request, request.ending("stop"))
        elif len(request.tokens) == request.limit:
            self.end(request, request.ending("length"))
        else:
            try:
                request.job.sampler.accept(token.id)
            except GenerationError as error:
                self.end(request, error)

    def _recover(self, error: Exception) -> None:
        """Blame a request that was alone in the failed step. Else retry them all, one by one."""
        chunks = [*self._chunks, *(self._flight.chunks if self._flight else ())]
        running = self.scheduler.running
        involved = {chunk.request for chunk in chunks if not chunk.request.done} or set(running)
        if not involved and not chunks:
            raise error
        logger.error("A step of %d requests failed.", len(involved), exc_info=error)
        self._flight = None
        self.prefixes.clear()  # a failed step may have written anything
        for request in involved:
            request.unread = 0
            if len(involved) == 1:
                self.end(request, GenerationError(f"The model failed on this request: {error}"))
            elif request in running:
                request.suspect = True
                self.runner.release(request)
                self.scheduler.set_aside(request)
