"""The ZeroMQ sockets for ranks and for commands, in a folder that only the owner can open."""

import os
import resource
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import TypeVar

import msgspec
import zmq

from ftsup.protocol import control
from ftsup.protocol import messages as msg
from ftsup.supervisor.core.inputs import FromRank

T = TypeVar("T")

# An ipc path ends at about 104 bytes, which is why the sockets are not in the run directory.
_LONGEST_TEMP_FOLDER = 60
_MESSAGES_PER_TURN = 5000
_MESSAGES_OF_A_FLOOD = 16
_NO_WAIT = int(zmq.NOBLOCK)
# Two connections from each rank of a live, a standby and a dying generation.
_FILES_PER_RANK = 6
_OTHER_FILES = 256
_ROUTINE = (msg.Heartbeat, msg.StepDone)
_decode_envelope = msgspec.msgpack.Decoder(msg.Envelope).decode
_decode_request = msgspec.msgpack.Decoder(control.AnyRequest).decode


def decode_envelope(data: bytes) -> msg.Envelope | None:
    """None for anything that is not a message of this version."""
    envelope = _try(_decode_envelope, data)
    return envelope if envelope and envelope.version == msg.MESSAGE_VERSION else None


def _try(decode: Callable[[bytes], T], data: bytes) -> T | None:
    try:
        return decode(data) if len(data) <= msg.MAX_MESSAGE_BYTES else None
    except (msgspec.DecodeError, ValueError, RecursionError, OverflowError):
        return None


def allow_connections(ranks: int) -> None:
    """The usual limit of 1,024 open files is raised only if need be, since ranks inherit it."""
    limit, ceiling = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _FILES_PER_RANK * ranks + _OTHER_FILES
    if ceiling != resource.RLIM_INFINITY:
        wanted = min(wanted, ceiling)
    if limit != resource.RLIM_INFINITY and limit < wanted:
        with suppress(OSError, ValueError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, ceiling))


class Sockets:
    def __init__(self, ranks: int) -> None:
        allow_connections(ranks)
        parent = tempfile.gettempdir()
        short = len(os.fsencode(parent)) <= _LONGEST_TEMP_FOLDER and parent.isascii()
        self.folder = tempfile.mkdtemp(prefix="ftsup-", dir=parent if short else "/tmp")
        self.context: zmq.Context[zmq.Socket[bytes]] = zmq.Context()
        self.context.max_sockets = 32
        self.rank_endpoint = f"ipc://{self.folder}/ranks"
        self.control_endpoint = f"ipc://{self.folder}/control"
        self._pollers: dict[zmq.Socket[bytes], zmq.Poller] = {}
        self.ranks = self._bind(self.rank_endpoint)
        self.control = self._bind(self.control_endpoint)
        self.dropped = 0
        self.heard_only_routine = False
        """The last call of `from_ranks` found nothing but heartbeats and step reports."""
        self._addresses: dict[int, dict[int, bytes]] = {}

    def _bind(self, endpoint: str) -> "zmq.Socket[bytes]":
        socket = self.context.socket(zmq.ROUTER)
        socket.linger = 200
        socket.backlog = 4096
        # Somewhat larger messages are read so that they can be counted; ZeroMQ cuts off the rest.
        socket.maxmsgsize = 16 * msg.MAX_MESSAGE_BYTES
        socket.bind(endpoint)
        self._pollers[socket] = zmq.Poller()
        self._pollers[socket].register(socket, zmq.POLLIN)
        return socket

    def open_generation(self, generation: int) -> None:
        self._addresses[generation] = {}

    def close_generation(self, generation: int) -> None:
        self._addresses.pop(generation, None)

    def from_ranks(self) -> Iterator[FromRank]:
        self.heard_only_routine = True
        for address, data in self._receive(self.ranks):
            envelope = decode_envelope(data)
            if envelope is None:
                self.dropped += 1
            elif (addresses := self._addresses.get(envelope.generation)) is not None:
                if (kind := type(envelope.message)) not in _ROUTINE:
                    self.heard_only_routine = False
                if kind is msg.Hello:
                    addresses[envelope.rank] = address
                yield FromRank(envelope.generation, envelope.rank, envelope.message)

    def to_ranks(self, generation: int, rank: int | None, command: msg.AnyCommand) -> None:
        """A ROUTER drops what it cannot deliver, so this never blocks."""
        data, addresses = msgspec.msgpack.encode(command), self._addresses.get(generation, {})
        for each in addresses if rank is None else addresses.keys() & {rank}:
            self.ranks.send_multipart([addresses[each], data])

    def requests(self) -> Iterator[tuple[bytes, control.AnyRequest]]:
        for address, data in self._receive(self.control):
            request = _try(_decode_request, data)
            if request is not None and request.version == control.CONTROL_VERSION:
                yield address, request
            else:
                self.dropped += 1
                self.reply(address, control.Refused("the supervisor does not know this request"))

    def reply(self, address: bytes, reply: control.Reply) -> None:
        self.control.send_multipart([address, msgspec.msgpack.encode(reply)])

    def _receive(self, socket: "zmq.Socket[bytes]") -> Iterator[tuple[bytes, bytes]]:
        """`recv_multipart` and `zmq.Again` each cost several times what these calls do."""
        is_readable = self._pollers[socket].poll
        for received in range(_MESSAGES_PER_TURN):
            # In a flood, one `Again` at its end costs less than asking each time.
            if received < _MESSAGES_OF_A_FLOOD and not is_readable(0):
                return
            try:
                address = socket.recv(_NO_WAIT)
            except zmq.Again:
                return
            # A message arrives whole, and a ROUTER puts the address before it.
            frame = socket.recv(copy=False)
            if not frame.more:
                yield address, frame.bytes
                continue
            self.dropped += 1
            while socket.recv(copy=False).more:
                pass

    def close(self) -> None:
        self.ranks.close(linger=0)
        self.control.close()
        self.context.term()
        shutil.rmtree(self.folder, ignore_errors=True)
