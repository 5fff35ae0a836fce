//! The stream protocol at the frame level, from the side of a client with a near cache.

mod pushes;

use std::{
    collections::BTreeSet,
    time::{Duration, Instant},
};

use futures_util::future::{join, join_all};
use tenantcache::proto::{ErrorReason as Reason, *};
use tokio::sync::mpsc;
use tokio_stream::wrappers::UnboundedReceiverStream;
use tonic::{Code, Streaming};

use crate::{
    request,
    support::{
        Server, Signal, await_with_timeout,
        caller::{Transport, duration_ms},
        redis::Redis,
        transactions::{build_remove_item, build_set_item, build_transaction},
        wait_until,
    },
};

const HANDLE: u32 = 7;

pub struct RawStream {
    sender: mpsc::UnboundedSender<StreamRequest>,
    incoming: Streaming<StreamResponse>,
    last_drop_sequence: u64,
}

impl RawStream {
    async fn connect(server: &Server, tenant: &str) -> Self {
        let (sender, outgoing) = mpsc::unbounded_channel();
        let opened = server
            .client(tenant)
            .stream(UnboundedReceiverStream::new(outgoing))
            .await;
        Self {
            sender,
            incoming: opened.unwrap().into_inner(),
            last_drop_sequence: 0,
        }
    }

    pub async fn open(server: &Server, tenant: &str) -> Self {
        let mut frames = Self::connect(server, tenant).await;
        let bind = request!(Bind {
            handle: HANDLE,
            near_cache: true
        });
        frames.send(request!(StreamRequest {
            protocol_version: 1_u32,
            binds: vec![bind]
        }));
        assert_eq!(
            frames
                .receive_matching(|frame| frame.bound.into_iter().next())
                .await
                .failure,
            None
        );
        frames
    }

    fn send(&self, frame: StreamRequest) {
        self.sender.send(frame).unwrap();
    }

    fn send_call(&self, request: call::Request) {
        let calls = vec![request!(Call {
            id: 2_u64,
            handle: HANDLE,
            request: request
        })];
        self.send(request!(StreamRequest { calls: calls }));
    }

    async fn receive_matching<T>(&mut self, select: impl Fn(StreamResponse) -> Option<T>) -> T {
        loop {
            let frame = await_with_timeout("a frame arrives", self.incoming.message()).await;
            let frame = frame.unwrap().unwrap();
            self.last_drop_sequence = self.last_drop_sequence.max(frame.drop_sequence);
            if let Some(selected) = select(frame) {
                return selected;
            }
        }
    }

    /// Reads `key`, and returns for how many milliseconds the near cache may keep the value.
    async fn read_near_ttl_ms(&mut self, key: &'static str) -> u32 {
        self.send(request!(StreamRequest {
            gets: build_packed_gets(HANDLE, key.as_bytes())
        }));
        let values = self.receive_matching(|frame| frame.values).await;
        values.near_ms.first().copied().unwrap_or(0)
    }

    pub async fn read_until_cacheable(&mut self, key: &'static str) {
        wait_until("the reply allows near caching", async || {
            self.read_near_ttl_ms(key).await > 0
        })
        .await;
    }

    /// Requests a near-cache lease, and returns its expiry time.
    async fn request_lease(&mut self) -> Instant {
        let sent = Instant::now();
        sent + Duration::from_micros(self.renew_lease(false).await.micros.into())
    }

    async fn renew_lease(&mut self, confirms_drops: bool) -> NearLease {
        self.send(request!(StreamRequest {
            lease_request: 1_u64
        }));
        let lease = self.receive_matching(|frame| frame.lease).await;
        if confirms_drops {
            self.confirm_received_drops();
        }
        lease
    }

    fn confirm_received_drops(&self) {
        self.send(request!(StreamRequest {
            drops_applied: self.last_drop_sequence
        }));
    }

    pub async fn acknowledge_drops(&mut self) -> Vec<String> {
        let drops = self.receive_and_confirm_drops().await;
        drops.into_iter().map(|drop| drop.key).collect()
    }

    async fn receive_and_confirm_drops(&mut self) -> Vec<Drop> {
        let frame = self
            .receive_matching(|frame| (frame.drop_sequence != 0).then_some(frame))
            .await;
        self.confirm_received_drops();
        frame.drops
    }
}

fn build_packed_gets(handle: u32, key: &'static [u8]) -> PackedGets {
    PackedGets {
        ids: vec![1],
        handles: vec![handle],
        key_lengths: vec![key.len() as u32],
        keys: key.into(),
    }
}

/// The first call gets the fill lease. Later ones wait until the key is written.
fn build_waiting_request() -> GetOrLeaseRequest {
    request!(GetOrLeaseRequest {
        key: "k",
        lease_ttl: duration_ms(600_000),
        wait: duration_ms(600_000)
    })
}

async fn start_two_replicas() -> (Redis, Server, Server) {
    let redis = Redis::start().await;
    let config = format!("backends.shared.url = '{}'", redis.url());
    let (a, b) = join(Server::start(&config), Server::start(&config)).await;
    (redis, a, b)
}

#[tokio::test]
async fn a_near_cache_receives_the_keys_to_drop() {
    let (_redis, a, b) = start_two_replicas().await;
    let (writer, mut near_cache) = (a.caller("42"), RawStream::open(&b, "42").await);
    for (key, tags) in [("{key}", &[][..]), ("tagged", &["t"]), ("other", &["u"])] {
        writer.set_tagged(key, "v", tags).await;
        near_cache.read_until_cacheable(key).await;
    }
    assert_eq!(
        join(writer.remove("{key}"), near_cache.acknowledge_drops())
            .await
            .1,
        ["{key}"]
    );
    assert_eq!(
        join(writer.invalidate_tag("t"), near_cache.acknowledge_drops())
            .await
            .1,
        ["tagged"]
    );
    assert_eq!(
        join(writer.invalidate_tag("*"), near_cache.acknowledge_drops())
            .await
            .1,
        [""]
    );
}

#[tokio::test]
async fn freshness_a_transaction_drops_its_keys_from_every_near_cache_and_its_own() {
    let (_redis, a, b) = start_two_replicas().await;
    let (mut writer, mut reader) = (
        RawStream::open(&a, "42").await,
        RawStream::open(&b, "42").await,
    );
    for key in ["set", "removed"] {
        a.caller("42").set(key, "old").await;
        writer.read_until_cacheable(key).await;
        reader.read_until_cacheable(key).await;
    }
    let lease_expiry = reader.request_lease().await;
    let items = [build_set_item("set", "new"), build_remove_item("removed")];
    writer.send_call(call::Request::Transact(build_transaction(items)));
    let (mut own_drops, mut other_drops) = (BTreeSet::new(), BTreeSet::new());
    loop {
        let frame = writer.receive_matching(Some).await;
        own_drops.extend(frame.drops.into_iter().map(|drop| drop.key));
        if !frame.replies.is_empty() {
            break;
        }
    }
    assert!(
        Instant::now() >= lease_expiry,
        "the reader has confirmed no drop"
    );
    assert_eq!(Vec::from_iter(&own_drops), ["removed", "set"]);
    while other_drops != own_drops {
        other_drops.extend(reader.acknowledge_drops().await);
    }
}

#[tokio::test]
async fn freshness_writers_wait_for_the_lease_of_an_unresponsive_or_disconnected_near_cache() {
    let (_redis, a, b) = start_two_replicas().await;
    for (server, disconnects) in [(&a, false), (&b, false), (&a, true), (&b, true)] {
        let writer = server.caller("42");
        let mut near_cache = Some(RawStream::open(&b, "42").await);
        writer.set("k", "old").await;
        near_cache.as_mut().unwrap().read_until_cacheable("k").await;
        let lease_expiry = near_cache.as_mut().unwrap().request_lease().await;
        near_cache.take_if(|_| disconnects);
        // The second write finds the key already invalidated but not acknowledged, and must also
        // wait.
        let write = async |value| {
            writer.set("k", value).await;
            assert!(Instant::now() >= lease_expiry);
        };
        join(write("first"), write("second")).await;
    }
}

#[tokio::test]
async fn freshness_a_write_waits_for_an_unconfirmed_drop_or_flush_that_covers_it() {
    let server = Server::start("").await;
    let writer = server.caller("42");
    let invalidate = async |target: &str| match target {
        "k" => writer.remove("k").await,
        tag => writer.invalidate_tag(tag).await,
    };
    // "k" is the key, "t" its tag, and "*" the space, which flushes the handle.
    for (first, second) in [
        ("*", "k"),
        ("*", "t"),
        ("*", "*"),
        ("t", "k"),
        ("t", "t"),
        ("k", "t"),
    ] {
        let mut near_cache = RawStream::open(&server, "42").await;
        writer.set_tagged("k", "v", &["t"]).await;
        let lease_expiry = near_cache.request_lease().await;
        near_cache.read_until_cacheable("k").await;
        join(invalidate(first), async {
            near_cache
                .receive_matching(|frame| frame.drops.into_iter().next())
                .await;
            invalidate(second).await;
            assert!(Instant::now() >= lease_expiry, "{second} after {first}");
        })
        .await;
    }
}

#[tokio::test]
async fn freshness_a_key_is_tracked_again_after_its_drop_or_flush_is_complete() {
    let server = Server::start("").await;
    let (writer, mut near_cache) = (server.caller("42"), RawStream::open(&server, "42").await);
    for (tag, expected_drop) in [("t", "k"), ("t", "k"), ("*", ""), ("t", "k"), ("*", "")] {
        writer.set_tagged("k", "v", &["t"]).await;
        near_cache.read_until_cacheable("k").await;
        let ((), drops) = join(writer.invalidate_tag(tag), near_cache.acknowledge_drops()).await;
        assert_eq!(drops, [expected_drop]);

        writer.set("k", "v").await;
        near_cache.read_until_cacheable("k").await;
        let ((), drops) = join(writer.remove("k"), near_cache.acknowledge_drops()).await;
        assert_eq!(drops, ["k"]);
    }
}

#[tokio::test]
async fn fairness_a_slow_near_cache_delays_one_write_and_is_suspended_until_it_keeps_up() {
    let server = Server::start("").await;
    let (writer, mut near_cache) = (server.caller("42"), RawStream::open(&server, "42").await);
    writer.set("k", "first").await;
    near_cache.read_until_cacheable("k").await;
    near_cache.request_lease().await;

    // The client renews its lease, but confirms no drop.
    let renew_until_suspended = wait_until("the near cache is suspended", async || {
        near_cache.renew_lease(false).await.suspended
    });
    join(writer.set("k", "second"), renew_until_suspended).await;
    // Without a lease or a tracked key, a write has nothing to wait for.
    assert_eq!(near_cache.renew_lease(false).await.micros, 0);
    assert_eq!(near_cache.read_near_ttl_ms("k").await, 0);

    near_cache.confirm_received_drops();
    wait_until("the suspension ends", async || {
        near_cache.renew_lease(true).await.micros > 0
    })
    .await;
    near_cache.read_until_cacheable("k").await;
}

#[tokio::test]
async fn a_clients_own_write_replaces_its_copy_without_an_acknowledgement() {
    let server = Server::start("").await;
    let mut near_cache = RawStream::open(&server, "42").await;
    server.caller("42").set("k", "old").await;
    near_cache.read_until_cacheable("k").await;
    let set = call::Request::Set(request!(SetRequest {
        key: "k",
        value: "new"
    }));
    near_cache.send_call(set);
    let frame = near_cache
        .receive_matching(|frame| (!frame.replies.is_empty()).then_some(frame))
        .await;
    assert_eq!((frame.drops.len(), frame.drop_sequence), (1, 0));
    assert!(frame.replies[0].near_ms > 0);
}

#[tokio::test]
async fn a_tenant_can_be_kept_out_of_near_caches_and_l1() {
    let server =
        Server::start("tenants.no-near.near_cache = false\ntenants.no-l1.l1 = false").await;
    for (tenant, level) in [("no-near", CacheLevel::L1), ("no-l1", CacheLevel::L2)] {
        let caller = server.caller(tenant);
        caller.set("k", "v").await;
        assert_eq!(
            RawStream::open(&server, tenant)
                .await
                .read_near_ttl_ms("k")
                .await,
            0
        );
        assert_eq!(caller.inspect("k").await.level(), level);
    }
}

#[tokio::test]
async fn isolation_a_waiter_whose_credential_is_revoked_gets_no_value() {
    let server = Server::start("").await;
    let wait = build_waiting_request();
    server.caller("42").call(wait.clone()).await;
    let callers = [Transport::Unary, Transport::Stream]
        .map(|transport| server.caller_in("42", "_", transport));
    let waiters = join_all(
        callers
            .iter()
            .map(|caller| caller.expect_error(wait.clone())),
    );
    let (failures, ()) = join(waiters, async {
        join_all(
            callers
                .iter()
                .map(|caller| caller.get("arrives after the waiter")),
        )
        .await;
        assert!(
            server
                .reload("auth.secret = 'another secret, which is long enough too'")
                .await
        );
    })
    .await;
    assert!(failures.iter().all(Failure::is_not_applied));
}

#[tokio::test]
async fn an_invalid_call_fails_alone_and_an_invalid_frame_ends_the_stream() {
    let server = Server::start("").await;
    let mut frames = RawStream::open(&server, "42").await;
    for invalid_frame in [
        request!(StreamRequest {
            gets: build_packed_gets(HANDLE + 1, b"k")
        }),
        request!(StreamRequest {
            gets: build_packed_gets(HANDLE, b"\xff")
        }),
        request!(StreamRequest {
            calls: vec![request!(Call { handle: HANDLE })]
        }),
    ] {
        frames.send(invalid_frame);
        let reply = frames
            .receive_matching(|frame| frame.replies.into_iter().next())
            .await;
        let Some(reply::Response::Failure(failure)) = reply.response else {
            panic!("{reply:?}");
        };
        assert_eq!(failure.reason(), Reason::InvalidArgument);
    }
    let wrong_key_length = PackedGets {
        key_lengths: vec![9],
        ..build_packed_gets(HANDLE, b"k")
    };
    frames.send(request!(StreamRequest {
        gets: wrong_key_length
    }));
    assert_eq!(
        frames.incoming.message().await.unwrap_err().code(),
        Code::InvalidArgument
    );
}

#[tokio::test]
async fn bound_names_the_tenant_unless_the_bind_fails() {
    let server = Server::start("").await;
    let mut frames = RawStream::open(&server, "42").await;
    for (tenant, expected_tenant) in [("", "42"), ("42", "42"), ("not-granted", "")] {
        let bind = request!(Bind {
            handle: HANDLE,
            tenant: tenant
        });
        frames.send(request!(StreamRequest { binds: vec![bind] }));
        let bound = frames
            .receive_matching(|frame| frame.bound.into_iter().next())
            .await;
        assert_eq!(bound.tenant, expected_tenant);
        assert_eq!(bound.failure.is_some(), expected_tenant.is_empty());
    }
}

#[tokio::test]
async fn honest_outcomes_a_large_first_frame_with_an_invalid_token_fails_only_its_calls() {
    let server = Server::start("").await;
    let set = call::Request::Set(request!(SetRequest {
        key: "k",
        value: vec![0; 1 << 20]
    }));
    let frame = request!(StreamRequest {
        protocol_version: 1_u32,
        binds: vec![request!(Bind {
            handle: HANDLE,
            token: "withdrawn"
        })],
        calls: vec![request!(Call {
            id: 2_u64,
            handle: HANDLE,
            request: set
        })]
    });
    let mut frames = RawStream::connect(&server, "42").await;
    frames.send(frame);
    let reply = frames
        .receive_matching(|frame| frame.replies.into_iter().next())
        .await;
    let Some(reply::Response::Failure(failure)) = reply.response else {
        panic!("{reply:?}");
    };
    assert_eq!(failure.reason(), Reason::CredentialInvalid);
}

#[tokio::test]
async fn empty_frames_arrive_while_a_call_waits() {
    let server = Server::start("").await;
    let (lease_holder, mut frames) = (server.caller("42"), RawStream::open(&server, "42").await);
    let get_or_lease = build_waiting_request();
    lease_holder.call(get_or_lease.clone()).await;
    frames.send_call(call::Request::GetOrLease(get_or_lease));
    for _ in 0..3 {
        assert_eq!(
            frames.receive_matching(Some).await,
            StreamResponse::default()
        );
    }
    lease_holder.set("k", "v").await;
    let reply = frames
        .receive_matching(|frame| frame.replies.into_iter().next())
        .await;
    assert!(
        matches!(reply.response, Some(reply::Response::GetOrLease(response)) if response.value == "v")
    );
}

#[tokio::test]
async fn a_paused_replica_ends_its_streams_and_does_not_run_a_buffered_set() {
    let server = Server::start("").await;
    let caller = server.caller_in("42", "_", Transport::Stream);
    server.caller("42").set("k", "old").await;
    let (idle, writer) = join(
        RawStream::open(&server, "42"),
        RawStream::open(&server, "42"),
    )
    .await;

    server.pause().await;
    writer.send_call(call::Request::Set(request!(SetRequest {
        key: "k",
        value: "late"
    })));
    // The length of the pause is the input under test. A longer one has the same effect.
    tokio::time::sleep(Duration::from_millis(1_200)).await;
    server.signal(Signal::CONT);

    for mut frames in [idle, writer] {
        let status = await_with_timeout("the stream ends", frames.incoming.message()).await;
        assert_eq!(
            Failure::from(status.unwrap_err()).reason(),
            Reason::OutcomeUnknown
        );
    }
    let mut value = None;
    wait_until("a new stream is served", async || {
        caller
            .try_get("k")
            .await
            .map(|read_value| value = read_value)
            .is_ok()
    })
    .await;
    assert_eq!(value.as_deref(), Some("old"));
}
