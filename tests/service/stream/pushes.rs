//! Drops that carry the key's new value.

use futures_util::future::join;
use tenantcache::{
    auth::{Scope, TokenSpec},
    proto::*,
};

use super::{HANDLE, RawStream};
use crate::{
    request,
    support::{Server, caller::Caller, wait_until},
};

const KEY: &str = "k";
/// A drop has no value by chance once in 16 times, so this many in a row are no coincidence.
const PLAIN_DROP_COUNT: usize = 8;

/// A client with a near cache, and another that writes its tenant's keys.
struct Clients {
    server: Server,
    reader: RawStream,
    writer: Caller,
}

impl Clients {
    /// Returns once the replica pushes values to the reader.
    async fn start() -> Self {
        let server = Server::start("").await;
        let (reader, writer) = (RawStream::open(&server, "42").await, server.caller("42"));
        let mut clients = Self {
            server,
            reader,
            writer,
        };
        clients.writer.set(KEY, "first").await;
        clients.wait_for_push("v").await;
        clients
    }

    /// Writes `value` until it is pushed to a reader that may have it.
    async fn wait_for_push(&mut self, value: &str) -> Drop {
        self.rebind_reader(Scope::Read, true).await;
        let mut pushed = None;
        wait_until("the value is pushed", async || {
            self.cache_key().await;
            pushed = self.write_key(value).await;
            pushed.is_some()
        })
        .await;
        pushed.unwrap()
    }

    async fn cache_key(&mut self) {
        wait_until("the reader may cache the key", async || {
            self.reader.renew_lease(true).await;
            self.reader.read_near_ttl_ms(KEY).await > 0
        })
        .await;
    }

    /// Writes the key, which the reader must hold, and returns the drop if that pushes a value.
    async fn write_key(&mut self, value: &str) -> Option<Drop> {
        let (write, drops) = (
            self.writer.set(KEY, value),
            self.reader.receive_and_confirm_drops(),
        );
        let (pushes, plain_drops): (Vec<_>, Vec<_>) = join(write, drops)
            .await
            .1
            .into_iter()
            .partition(|drop| drop.near_ms > 0);
        assert!(plain_drops.iter().all(|drop| drop.value.is_empty()));
        pushes.into_iter().next()
    }

    /// Binds the reader's handle again, with a token that has only `scope`.
    async fn rebind_reader(&mut self, scope: Scope, pushed_values: bool) {
        let token = self.server.token_for(&TokenSpec {
            tenants: vec!["42".parse().unwrap()],
            scopes: vec![scope],
            ..TokenSpec::default()
        });
        let bind = request!(Bind {
            handle: HANDLE,
            token: token,
            near_cache: true,
            pushed_values: pushed_values
        });
        self.reader
            .send(request!(StreamRequest { binds: vec![bind] }));
        let bound = self
            .reader
            .receive_matching(|frame| frame.bound.into_iter().next());
        assert_eq!(bound.await.failure, None);
    }
}

#[tokio::test]
async fn freshness_a_pushed_value_is_the_one_written_and_is_tracked() {
    let mut clients = Clients::start().await;
    let Drop {
        handle,
        key,
        value,
        near_ms,
    } = clients.wait_for_push("new").await;
    assert_eq!((handle, &key[..], &value[..]), (HANDLE, KEY, &b"new"[..]));
    assert!(
        near_ms <= 60_000,
        "near_ms {near_ms} exceeds the default l1.ttl"
    );

    let (removal, drops) = (
        clients.writer.remove(KEY),
        clients.reader.receive_and_confirm_drops(),
    );
    let expected = request!(Drop {
        handle: HANDLE,
        key: KEY
    });
    assert_eq!(join(removal, drops).await.1, [expected]);
}

/// Alternates between a write that is pushed, as a control, and one that must not be.
async fn assert_not_pushed(scope: Scope, pushed_values: bool, value: &str) {
    let mut clients = Clients::start().await;
    for _ in 0..PLAIN_DROP_COUNT {
        clients.cache_key().await;
        clients.rebind_reader(scope, pushed_values).await;
        assert_eq!(clients.write_key(value).await, None);
        clients.wait_for_push(&"v".repeat(4_096)).await;
    }
}

#[tokio::test]
async fn isolation_a_credential_that_cannot_read_is_pushed_nothing() {
    assert_not_pushed(Scope::Write, true, "secret").await;
}

#[tokio::test]
async fn a_client_that_did_not_ask_for_values_is_pushed_nothing() {
    assert_not_pushed(Scope::Read, false, "v").await;
}

#[tokio::test]
async fn a_value_above_4_kib_is_not_pushed() {
    assert_not_pushed(Scope::Read, true, &"v".repeat(4_097)).await;
}

#[tokio::test]
async fn a_key_that_is_no_longer_read_leaves_the_near_cache() {
    let mut clients = Clients::start().await;
    // The chance of a thousand pushes in a row is below 1e-28.
    for _ in 0..1_000 {
        // L1 stops caching, and so pushing, a key that nobody reads from it.
        clients.writer.get(KEY).await;
        let lease = clients.reader.renew_lease(true).await;
        if lease.suspended || clients.write_key("v").await.is_none() {
            return;
        }
    }
    panic!("every write pushed its value");
}
