"""Builds a leader's components and hands each the others that it needs. None of them knows of the hub."""

import asyncio
from functools import partial
from random import Random
from typing import Final

from cachetools import LRUCache

from ...persistence.journal.journal import Journal
from ...persistence.records.prefetch import Prefetcher
from ...persistence.records.reader import Reader
from ...persistence.store import Store
from ...workflow.ids import Ids
from ...workflow.rules.catalog import Catalog
from ...workflow.rules.turn import World
from ...workflow.size_limits import Limits
from ..blobs.keeper import Keeper
from ..blobs.sweeper import Sweeper
from ..functions.earlier_histories import EarlierHistories
from ..functions.hosts import FunctionHosts
from ..functions.records import FunctionRecords
from ..keys.keys import JobLines, Keys, RunLines
from ..keys.lines import KeyServices
from ..outbox.poller import Poller
from ..paging.overflow import Memory
from ..paging.pager import Pager
from ..parking.child_orders import ChildOrders
from ..parking.claim_bar import ClaimBar
from ..parking.loader import Loader
from ..parking.waker import Waker
from ..queues.compatibility import Compatibility
from ..queues.dead_letters import DeadLetters
from ..queues.dispatcher import Dispatcher
from ..queues.leases import Leases
from ..queues.limiter import Limiter
from ..queues.live_jobs import LiveJobs
from ..queues.queue import QueueServices
from ..queues.stragglers import Stragglers
from ..queues.worker_registry import WorkerRegistry
from ..run_details.times import RunTimes
from ..runtime.clock import Clock
from ..runtime.off_loop import compile_graph
from ..runtime.runtime import Runtime
from ..runtime.timers import Timers
from ..runtime.together import Together
from ..runtime.turns import Turns
from ..runtime.watchers import Watchers
from ..signals.bundles import Bundles
from ..signals.held import HeldSignals
from ..signals.starts import Starts
from ..streams.keeper import Streams
from ..telemetry.activity import Activity
from ..values.rule_reader import RuleReader
from .eviction import Eviction
from .live_runs import LiveRuns
from .pruner import Pruner
from .releases import Releases
from .retention import Retention
from .schedule_backfill import Backfiller
from .scheduler import Scheduler
from .settings import Settings
from .supervisor import RunServices

TIDY_AFTER: Final = 2.0
"""Seconds until finished work leaves memory when there is too little of it to fill a checkpoint."""


class Hub:
    def __init__(
        self, store: Store, epoch: int, clock: Clock, random: Random, limits: Limits, default_queue: str
    ):
        # A component is built from those above it. Where it must call one below, it gets a lambda.
        self.clock = clock
        self.world = world = World(Ids(random), Catalog(default_queue), limits)
        runtime = Runtime(clock)
        self.journal = journal = Journal(
            store,
            epoch,
            before_seal=self._before_seal,
            after_commit=self._after_commit,
            evict=lambda covered, batch: self.eviction.evict(covered, batch),
        )
        self.limits, self.catalog = limits, world.catalog
        self.row_cache, self.backpressure = journal.cache, journal.backpressure
        self.reader = reader = Reader(journal)
        reader.compile = compile_graph
        self.prefetcher = Prefetcher(reader)
        self.turns: Turns = Turns(runtime, journal, world)
        turns = self.turns
        self.timers = timers = Timers(clock, turns.soon, self._clock_stepped_back)
        self.endings = endings = Watchers(journal)
        """Callers who wait for a run or a job to end."""
        self.changes = changes = Watchers(journal)
        """Callers who wait for any change in one, and workers that wait to hear of a cancelled job."""
        self.calls: dict[str, asyncio.Event] = {}
        """The services' calls with an id, and reads of runs on disk, that are under way."""
        self.run_times = LRUCache[str, RunTimes](32)
        """By id, for the runs whose timelines were last read."""
        self.settings = settings = Settings(clock, journal, world.catalog)
        self.activity = activity = Activity(clock, journal, reader, lambda: self.jobs.backlog_sizes())

        self.workers = workers = WorkerRegistry(clock, journal, changes)
        self.compatibility = Compatibility(clock, turns, workers)
        self.limiter = limiter = Limiter(clock, world, journal, timers)
        self.values = limiter.values = RuleReader(clock, lambda: self.blobs, turns.soon)
        self.leases = leases = Leases(clock, journal, turns, lambda outcome: self.jobs.report(outcome))
        self.stragglers = Stragglers(clock, journal, turns, limiter, workers)
        shared = (runtime, clock, world, journal, timers, activity, endings, changes)
        memory = Memory(clock, journal, timers, turns, settings, limiter)
        for_queues = QueueServices(
            *shared, random, settings, workers, self.compatibility, limiter, leases, self.stragglers, memory
        )
        self.jobs: LiveJobs = LiveJobs(for_queues, lambda job: self.runs.job_left(job))
        jobs = self.jobs
        for_runs = RunServices(*shared, turns, reader, jobs, self.values)
        self.for_queues, self.for_runs = for_queues, for_runs
        self.runs = runs = for_queues.runs = LiveRuns(for_runs, lambda at: self.waker.left_memory(at))
        self.loader = loader = Loader(journal, reader, runs)
        self.waker: Waker = Waker(clock, journal, reader, timers, loader)
        self.pager = Pager(memory, reader, jobs, loader.holding, runs.attach)
        self.child_orders = ChildOrders(clock, turns, runs, loader)
        for_runs.send_orders = self.child_orders.send
        for_runs.bar = ClaimBar(jobs, runs, partial(setattr, for_queues, "bar"))
        self.dispatcher: Dispatcher = Dispatcher(
            clock, journal, turns, workers, self.compatibility, limiter, leases, jobs
        )
        self.streams = Streams(journal, reader, turns, jobs, workers, limits)
        self.function_hosts = hosts = FunctionHosts(clock, journal, turns, workers, leases, jobs, runs)
        for_runs.changed_functions, world.live_versions = hosts.changed, workers.live_versions
        self.function_records = FunctionRecords(
            clock, world, journal, reader, turns, jobs, runs, loader, self.streams, hosts
        )
        for_keys = KeyServices(clock, journal, reader, turns, settings, loader)
        self.keys = keys = Keys(JobLines(for_keys, jobs, self.pager), RunLines(for_keys, runs), runs)
        for_queues.lines, for_runs.lines = keys.jobs, keys.runs
        self.stragglers.keys = self.dispatcher.keys = keys
        bundles = Bundles(journal, reader, turns, runs)
        self.held_signals = HeldSignals(clock, journal, reader, turns, settings, runs, loader, bundles)
        self.signal_starts = Starts(journal, runs, bundles, self.held_signals)
        keys.runs.on_bundles.append(self.held_signals.open_if_due)
        keys.runs.on_taken.append(self.held_signals.key_taken)
        keys.runs.on_arrived.append(self.held_signals.run_loaded)
        keys.runs.on_left.append(self.signal_starts.key_left)
        self.top_level_copies = Together(partial(reader.runs, parents={}))
        self.dead_letters = DeadLetters(clock, world, journal, reader, jobs)
        world.as_run, journal.on_stall = workers.as_run, self.dispatcher.fail_claims

        self.scheduler: Scheduler = Scheduler(
            runtime,
            clock,
            world,
            journal,
            reader,
            timers,
            jobs,
            runs,
            lambda each: self.backfiller.wake(each),
        )
        self.backfiller: Backfiller = Backfiller(
            clock, journal, reader, timers, turns, endings, jobs, runs, self.scheduler
        )
        self.releases = Releases(clock, journal, turns, settings, limiter, leases, self.scheduler)
        self.outbox = Poller(journal, reader)
        self.pruner = Pruner(clock, journal, reader, jobs, runs)
        self.blobs = Keeper(clock, journal, reader, limits, epoch)
        sweeper = Sweeper(clock, journal, reader, self.blobs)
        histories = EarlierHistories(reader, jobs, runs, self.pruner)
        self.retention = Retention(clock, journal, reader, timers, self.pruner, histories, sweeper)
        self.eviction: Eviction = Eviction(
            clock, journal, self.prefetcher, jobs, runs, self.retention, self._warn_of_unserved, TIDY_AFTER
        )

    # Events that several components must hear of

    def _before_seal(self) -> None:
        self.child_orders.finish_batch()
        self.turns.finish_batch(self.dispatcher.dispatch)
        self.function_hosts.finish_batch()

    def _after_commit(self) -> None:
        self.child_orders.committed()
        self.activity.committed()
        self.turns.committed()
        self.eviction.tidy_later()

    def _warn_of_unserved(self) -> None:
        if self.endings.waiting:
            self.dispatcher.warn_of_unserved()

    def _clock_stepped_back(self) -> None:
        self.follow_clock()
        self.scheduler.follow_clock()
        self.turns.soon()

    def follow_clock(self) -> None:
        """The clock used to be far ahead of where it is now."""
        self.jobs.follow_clock()
        self.activity.follow_clock()
        self.limiter.follow_clock()

    @property
    def idle(self) -> bool:
        """Nothing more happens here until a handler reports, a timer fires or a caller calls."""
        core = (self.journal, self.reader, self.retention, self.turns, self.backfiller)
        parts = (*core, self.values, self.loader, self.pager, self.blobs, self.function_hosts)
        return all(part.idle for part in parts)

    def stop(self) -> None:
        self.journal.stop("the engine is closed")
        for part in (self.timers, self.activity, self.leases, self.stragglers, self.releases, self.eviction):
            part.stop()
        self.blobs.stop()
        self.outbox.stop()
        self.loader.stop()
        self.keys.jobs.stop()
        self.keys.runs.stop()
        self.waker.stop()
        self.function_hosts.stop()
        self.values.stop()
        self.endings.release_all()
        self.changes.release_all()
        self.dispatcher.release_claims()
