"""What node 0 of a cluster does beyond a lone container: it answers and watches the others."""

import threading
import time
from collections.abc import Callable
from contextlib import suppress

import msgspec

from ftsup.protocol.errors import FtsupError, UsageError
from ftsup.protocol.rundir import RunDir
from ftsup.protocol.units import format_duration
from ftsup.supervisor.cluster import addresses
from ftsup.supervisor.cluster.depot import Depot
from ftsup.supervisor.modal.cluster import FIRST_CALL_S, HEAD, News, Note, Place, node_name
from ftsup.supervisor.modal.job import Outcome

# Times `timeouts.host`, since a node whose link heals sooner joins again by itself.
_SILENT_FOR = 3
_LAST_LOGS_S, _FAREWELL_S, _DYING_S = 3.0, 20.0, 10.0


class Head:
    def __init__(
        self, place: Place, run: RunDir, host_timeout_s: float, leave: Callable[[str, str], object]
    ) -> None:
        """`leave` is called, in a thread, when Modal gives another node notice."""
        self._run, self._leave, self._silent_s = run, leave, _SILENT_FOR * host_timeout_s
        self._others = set(range(len(place.addresses))) - {HEAD}
        self._changed = threading.Condition()
        self._notes: dict[int, Note] = {}
        self._due_at = dict.fromkeys(self._others, time.monotonic() + FIRST_CALL_S)
        self._ending: Outcome | str | None = None
        self._told: set[int] = set()
        self._doomed: int | None = None
        listen, _ = addresses.listening(place.meeting)
        try:
            self._depot = Depot(run, place.keys, listen, place.depot[1], self._answer)
        except UsageError as error:
            problem = str(error).partition(";")[0]
            raise FtsupError(f"{node_name(HEAD)} {problem}; start the run again") from None

    def loss(self) -> tuple[int, str] | None:
        """A node that the job has to do without, and why."""
        with self._changed:
            for node, note in self._notes.items():
                if note.ended is not None:
                    return node, f"on {node_name(node)} {note.ended}"
            for node in self._silent():
                if node not in self._notes:
                    return node, f"{node_name(node)} has never reached {node_name(HEAD)}"
                return node, f"{node_name(node)} was silent for {format_duration(self._silent_s)}"
        return None

    def wait_for_logs(self) -> None:
        """After the coordinator has dismissed its members."""

        def are_in() -> bool:
            working = {node for node, note in self._notes.items() if note.ended is None}
            return working <= self._silent()

        with self._changed:
            self._changed.wait_for(are_in, _LAST_LOGS_S)

    def destroy(self, node: int) -> None:
        """An injected fault. Modal should answer it by ending this container before it returns."""
        self._doomed = node
        time.sleep(_DYING_S)

    def close(self, ending: Outcome | str) -> None:
        """The others wait for this, since Modal ends all containers once one has failed."""
        with self._changed:
            self._ending = ending
            self._changed.wait_for(lambda: self._others <= self._told | self._silent(), _FAREWELL_S)
        self._depot.close()

    def _silent(self) -> set[int]:
        return {node for node, at in self._due_at.items() if at < time.monotonic()}

    def _answer(self, data: bytes) -> bytes:
        note = msgspec.msgpack.decode(data, type=Note)
        with self._changed:
            earlier = self._notes.get(note.node, Note(note.node))
            if note.leaving is not None and note.leaving != earlier.leaving:
                threading.Thread(target=self._leave, args=note.leaving, daemon=True).start()
            self._notes[note.node], self._due_at[note.node] = (
                note,
                time.monotonic() + self._silent_s,
            )
            news = News(ending=self._ending, die=note.node == self._doomed)
            if news.ending is not None:
                self._told.add(note.node)
            self._changed.notify_all()
        with suppress(FileNotFoundError):
            news.holder = self._run.holder_file.read_bytes()
            news.touched_ns = self._run.holder_touched_ns()
        return msgspec.msgpack.encode(news)
