"""The client's HTTP/2 framing, against the h2 library as its server."""

import random

import pytest
from h2 import events
from h2.config import H2Configuration
from h2.connection import H2Connection
from h2.settings import SettingCodes

from tenantcache._http2 import Http2Connection, ProtocolError

HEADERS = [(":method", "POST"), (":scheme", "http"), (":authority", "localhost"), (":path", "/")]


class Peers:
    def __init__(self, extra_headers=()):
        self.received, self.body, self.server_events = [], bytearray(), []
        self.client = Http2Connection([*HEADERS, *extra_headers], self)
        self.server = H2Connection(H2Configuration(client_side=False))
        self.server.initiate_connection()
        self._rng = random.Random(1)

    def exchange_frames(self):
        """Until both sides are idle."""
        while self.run_round_trip(self.client.take_output()):
            pass

    def run_round_trip(self, client_output):
        """Returns whether the server responded. The client gets the response in pieces of random sizes."""
        new_events = self.server.receive_data(client_output)
        self.server_events += new_events
        for event in new_events:
            if isinstance(event, events.DataReceived):
                self.server.acknowledge_received_data(event.flow_controlled_length, 1)
        if not (data := bytearray(self.server.data_to_send())):
            return False
        while data:
            self.client.receive(data.take_bytes(min(self._rng.choice([1, 8, 9, 10, 40_000]), len(data))))
        return True

    def get_events(self, kind):
        return [event for event in self.server_events if isinstance(event, kind)]

    def on_headers(self, headers):
        self.received.append(headers)

    def on_data(self, data):
        self.body += data

    def on_go_away(self):
        self.received.append("go away")

    def on_stream_end(self):
        self.received.append("end")


@pytest.mark.parametrize("window_bytes", [100, 1 << 20])
def test_a_request_respects_the_servers_windows(window_bytes):
    large_header, body = "x" * 40_000, random.Random(1).randbytes(200_000)
    peers = Peers([("authorization", large_header)])
    peers.exchange_frames()
    peers.server.update_settings({SettingCodes.INITIAL_WINDOW_SIZE: window_bytes})
    peers.exchange_frames()
    peers.client.queue_data(body, ends_stream=True)
    peers.exchange_frames()
    assert dict(peers.get_events(events.RequestReceived)[0].headers)[b"authorization"] == large_header.encode()
    assert b"".join(event.data for event in peers.get_events(events.DataReceived)) == body
    assert len(peers.get_events(events.StreamEnded)) == 1


@pytest.mark.parametrize(
    ("window_bytes", "batches"),
    [
        pytest.param(1000, [[300] * 5], id="stream window"),
        pytest.param(1 << 20, [[16_384] * 5], id="connection window"),
        pytest.param(1 << 20, [[1, 16_385, 1]], id="frame size"),
        # The second batch is encoded after a WINDOW_UPDATE, while 4000 bytes of the first are still queued.
        pytest.param(1000, [[5000, 1], [300, 1]], id="small message after a blocked large one"),
    ],
)
def test_messages_stay_in_order_and_respect_the_servers_limits(window_bytes, batches):
    """Each batch lists the sizes of the messages that are encoded before one round trip."""
    peers, rng, body = Peers(), random.Random(1), b""
    peers.exchange_frames()
    peers.server.update_settings({SettingCodes.INITIAL_WINDOW_SIZE: window_bytes})
    peers.exchange_frames()
    for message_sizes in batches:
        messages = [rng.randbytes(size) for size in message_sizes]
        body += b"".join(messages)
        peers.run_round_trip(b"".join(peers.client.encode_data(message, ends_stream=False) for message in messages))
    peers.exchange_frames()
    peers.run_round_trip(peers.client.encode_data(b"last", ends_stream=True))
    peers.exchange_frames()
    assert b"".join(event.data for event in peers.get_events(events.DataReceived)) == body + b"last"
    assert len(peers.get_events(events.StreamEnded)) == 1


def test_the_first_message_follows_the_preface_and_the_headers():
    peers = Peers()
    peers.run_round_trip(peers.client.encode_data(b"first", ends_stream=False))
    assert [event.data for event in peers.get_events(events.DataReceived)] == [b"first"]


def test_a_response_with_padding_continuations_and_more_than_a_window_of_data():
    peers, block = Peers(), random.Random(1).randbytes(16_000)
    peers.exchange_frames()
    peers.server.send_headers(1, [(":status", "200"), ("large", "x" * 40_000)])
    for _ in range(600):
        peers.server.send_data(1, block, pad_length=255)
        peers.exchange_frames()
    peers.server.ping(b"12345678")
    peers.client.queue_ping()
    peers.server.send_headers(1, [("grpc-status", "0")], end_stream=True)
    peers.exchange_frames()
    assert peers.body == block * 600
    assert peers.received == [{b":status": b"200", b"large": b"x" * 40_000}, {b"grpc-status": b"0"}, "end"]
    assert [event.ping_data for event in peers.get_events(events.PingAckReceived)] == [b"12345678"]
    assert len(peers.get_events(events.PingReceived)) == 1


def test_a_reset_and_a_goaway_are_reported():
    peers = Peers()
    peers.exchange_frames()
    peers.server.reset_stream(1)
    peers.server.close_connection()
    peers.client.receive(peers.server.data_to_send())
    assert peers.received == ["end", "go away"]


@pytest.mark.parametrize("reply", [b"HTTP/1.1 400 Bad Request\r\n", b"-ERR unknown command\r\n"])
def test_another_protocol_is_named(reply):
    with pytest.raises(ProtocolError, match="does not speak HTTP/2"):
        Peers().client.receive(reply)


def test_random_frames_raise_only_protocol_errors():
    rng, handler, error_count = random.Random(1), Peers(), 0
    for _ in range(3000):
        payload = rng.randbytes(rng.choice([0, 1, 4, 6, 8, 20]))
        header = len(payload).to_bytes(3) + bytes([rng.randrange(11), rng.randrange(64), 0, 0, 0, rng.randrange(3)])
        try:
            Http2Connection([], handler).receive(header + payload)
        except ProtocolError:
            error_count += 1
    assert 0 < error_count < 3000
