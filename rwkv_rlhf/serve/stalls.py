"""Drops the connections of clients that stop sending their request or reading their response."""

import asyncio

import h11
from uvicorn.protocols.http.h11_impl import H11Protocol

CHECK_SECONDS = 15.0
MIN_BYTES_BETWEEN_CHECKS = 15_000


class DropsStalledClients(H11Protocol):
    """uvicorn's HTTP protocol, with the timeouts that it lacks.

    A client is dropped if, from one check to the next, it sends almost nothing of an unfinished
    request, or reads nothing of a waiting response. Time that it spends waiting for the model does
    not count.
    """

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._take_note()

    def data_received(self, data: bytes) -> None:
        self._received += len(data)
        super().data_received(data)

    def connection_lost(self, exc: Exception | None) -> None:
        self._next_check.cancel()
        super().connection_lost(exc)

    def _take_note(self) -> None:
        self._received, self._unsent = 0, self.transport.get_write_buffer_size()
        self._noted = self._phase()
        self._next_check = self.loop.call_later(CHECK_SECONDS, self._check)

    def _phase(self) -> tuple[object, object]:
        """Returns the latest request, and how much of it or of the next the client has sent."""
        return self.cycle, self.conn.their_state

    def _check(self) -> None:
        is_awaited = self.conn.their_state in (h11.IDLE, h11.SEND_BODY)
        sends_nothing = self._phase() == self._noted and self._received < MIN_BYTES_BETWEEN_CHECKS
        unsent = self.transport.get_write_buffer_size()
        if unsent == self._unsent if unsent else is_awaited and sends_nothing:
            self.transport.abort()
        else:
            self._take_note()
