"""This module runs the thread on which the controller takes a turn whenever something happens."""

import logging
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from queue import SimpleQueue
from typing import Any, TypeVar

from burstlane.control.adapters import Adapters
from burstlane.control.clock import SystemClock
from burstlane.control.context import ServerContext
from burstlane.control.controller import Controller
from burstlane.control.leadership import Leadership
from burstlane.control.observe.replicas import ReplicaMonitor
from burstlane.control.outboxes.collector import Outboxes
from burstlane.db.database import DatabaseError, DeposedError
from burstlane.db.inbox import Inbox
from burstlane.model.errors import InputError

Answer = TypeVar("Answer")

# Under a stream of events, a pause after each turn gathers them into fewer transactions. It grows
# with the turn, so that the loop leaves most of the interpreter to the API.
_GATHER_FACTOR = 4
_MAX_GATHER_S = 0.1
_AFTER_FAILURE_S = 1
_ANSWER_WITHIN_S = 60
_HAND_OVER_S = 5
# A server whose loop has not come round for this long stops its heartbeat, and is replaced.
_STUCK_S = 60

log = logging.getLogger(__name__)


class Loop:
    """The loop owns the controller's thread and the heartbeat's.

    With no `leadership`, this is the database's only server, and it leads from the start.
    """

    def __init__(
        self,
        adapters: Adapters,
        context: ServerContext,
        leadership: Leadership | None = None,
        between_turns: Callable[[], None] = lambda: None,
        outboxes: Outboxes | None = None,
    ) -> None:
        self._woken = threading.Event()
        self._leadership, self._between_turns = leadership, between_turns
        self._questions: SimpleQueue[tuple[Callable[[Controller], Any], Future[Any]]] = (
            SimpleQueue()
        )
        self._stopping = self._stopped = False
        self._turned_at = time.monotonic()
        self._last_epoch: int | None = None
        self.inbox = Inbox(context.database, self._woken.set)
        self._controller = Controller(
            adapters,
            context,
            self.inbox,
            SystemClock(),
            lambda: ThreadPoolExecutor(1),
            self._woken.set,
            standby=leadership is not None,
            outboxes=outboxes,
        )
        self._thread = threading.Thread(target=self._turn, name="controller", daemon=True)
        self._heart = threading.Thread(target=self._beat, name="heartbeat", daemon=True)

    @property
    def adapters(self) -> Adapters:
        return self._controller.adapters

    @property
    def replica_monitor(self) -> ReplicaMonitor | None:
        """Return the monitor of replicas, which only the leader has."""
        return self._controller.replica_monitor

    @property
    def leads(self) -> bool:
        return self._controller.epoch is not None

    @property
    def stuck(self) -> bool:
        # Alone, it may sleep for as long as it likes. Otherwise each heartbeat wakes it.
        return self._leadership is not None and time.monotonic() - self._turned_at > _STUCK_S

    def start(self) -> None:
        if self._leadership:
            self._leadership.look()
            self._follow(self._leadership)
        self._thread.start()
        self._heart.start()

    def stop(self) -> None:
        self._stopping = True
        self._woken.set()
        self._thread.join()
        # It still leads, so the calls under way are answered. A successor repeats slow ones.
        closing = threading.Thread(target=self._controller.close)
        closing.start()
        closing.join(_HAND_OVER_S if self._leadership else None)
        self._stopped = True
        self._heart.join()

    def ask(self, question: Callable[[Controller], Answer]) -> Answer:
        """Run a function on the loop's thread, and return its result after the next turn."""
        answer: Future[Answer] = Future()
        self._questions.put((question, answer))
        self._woken.set()
        return answer.result(_ANSWER_WITHIN_S)

    def _beat(self) -> None:
        if self._leadership:
            self._leadership.keep(lambda: self._stopped, lambda: not self.stuck, self._woken.set)

    def _turn(self) -> None:
        """Take turns until stopped. A turn that fails is logged, and tried again after a pause."""
        while not self._stopping:
            self._woken.clear()
            self._turned_at = time.monotonic()
            answers = self._answer_questions()
            try:
                if self._leadership:
                    self._follow(self._leadership)
                self._between_turns()
                pause_s = self._controller.step()
                self._controller.metrics.turns.add(time.monotonic() - self._turned_at)
            except DeposedError:
                self._stand_by()
                continue
            except Exception as error:
                self._controller.metrics.failed_turns += 1
                foreseen = isinstance(error, DatabaseError | InputError)
                log.error(
                    "A turn of the loop failed, and nothing of it was kept. %s",
                    error,
                    exc_info=not foreseen,
                )
                time.sleep(_AFTER_FAILURE_S)
                continue
            finally:
                for future, answer in answers:
                    future.set_result(answer)
            gather_s = min((time.monotonic() - self._turned_at) * _GATHER_FACTOR, _MAX_GATHER_S)
            time.sleep(gather_s)
            self._woken.wait(pause_s - gather_s)

    def _follow(self, leadership: Leadership) -> None:
        """Make the controller lead or stand by, as the election has decided."""
        epoch = leadership.epoch
        if self._controller.epoch not in (None, epoch):
            self._stand_by()
        if epoch is None or epoch == self._last_epoch:
            return
        try:
            self._controller.lead(epoch)
        except DeposedError:
            return
        except InputError:
            leadership.resign()  # Another server's config may be fit for what is running.
            raise
        self._last_epoch = epoch
        log.warning("This server leads, in epoch %d.", epoch)

    def _stand_by(self) -> None:
        log.warning("Another server has taken the lead. This one stands by.")
        self._controller.stand_by()

    def _answer_questions(self) -> list[tuple[Future[Any], Any]]:
        answers = []
        while not self._questions.empty():
            question, future = self._questions.get()
            try:
                answers.append((future, question(self._controller)))
            except Exception as error:
                future.set_exception(error)
        return answers
