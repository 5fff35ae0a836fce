//! A stream that the replica tracks as a near cache. It stores no value.

use std::{collections::HashMap, convert::Infallible, time::Duration};

use anyhow::{Context, Result, ensure};
use futures_util::FutureExt;
use tenantcache::proto::{
    Bind, Call, GetRequest, StreamRequest, StreamResponse,
    cache_service_client::CacheServiceClient, call::Request,
};
use tokio::{sync::mpsc, time::interval};
use tokio_stream::wrappers::UnboundedReceiverStream;
use tonic::{Streaming, transport::Channel};

const HANDLE: u32 = 1;
const LEASE_RENEWAL_INTERVAL: Duration = Duration::from_millis(100);

pub struct NearCacheClient {
    sender: mpsc::UnboundedSender<StreamRequest>,
    frames: Streaming<StreamResponse>,
    last_call_id: u64,
    /// The key of each outstanding read, by call id.
    read_keys: HashMap<u64, String>,
}

impl NearCacheClient {
    /// Reads `key` until the replica tracks it.
    pub async fn open(channel: Channel, token: &str, tenant: &str, key: &str) -> Result<Self> {
        let (sender, requests) = mpsc::unbounded_channel();
        sender.send(StreamRequest {
            protocol_version: 1,
            binds: vec![Bind {
                handle: HANDLE,
                token: token.into(),
                tenant: tenant.into(),
                near_cache: true,
                pushed_values: true,
                ..Bind::default()
            }],
            ..StreamRequest::default()
        })?;
        let mut service = CacheServiceClient::new(channel);
        let frames = service
            .stream(UnboundedReceiverStream::new(requests))
            .await?
            .into_inner();
        let mut client = Self {
            sender,
            frames,
            last_call_id: 0,
            read_keys: HashMap::new(),
        };
        loop {
            client.send_reads([key], 0)?;
            let reply = loop {
                let mut frame = client.frames.message().await?.context("the stream ended")?;
                if let Some(reply) = frame.replies.pop() {
                    break reply;
                }
            };
            client.read_keys.clear();
            if reply.near_ms > 0 {
                return Ok(client);
            }
        }
    }

    /// Holds `keys` as an application that keeps reading them would: it renews its lease, confirms each drop, and
    /// reads a key again unless its value was pushed. Returns only on an error.
    pub async fn hold_keys(mut self, keys: &[String]) -> Result<Infallible> {
        self.send_reads(keys.iter().map(String::as_str), 0)?;
        let mut renewals = interval(LEASE_RENEWAL_INTERVAL);
        loop {
            let frame = tokio::select! {
                frame = self.frames.message() => frame?.context("the stream ended")?,
                _ = renewals.tick() => {
                    self.sender.send(StreamRequest { lease_request: 1, ..StreamRequest::default() })?;
                    continue;
                }
            };
            let mut missing_keys = Vec::new();
            for drop in frame.drops {
                match drop.key.is_empty() {
                    true => missing_keys.extend_from_slice(keys),
                    false => missing_keys.extend((drop.near_ms == 0).then_some(drop.key)),
                }
            }
            for reply in frame.replies {
                // A value that was overwritten during its read is not tracked.
                missing_keys.extend(
                    self.read_keys
                        .remove(&reply.id)
                        .filter(|_| reply.near_ms == 0),
                );
            }
            if frame.drop_sequence != 0 || !missing_keys.is_empty() {
                self.send_reads(missing_keys.iter().map(String::as_str), frame.drop_sequence)?;
            }
        }
    }

    /// A stream that ended or was flushed costs the writes nothing, so the figures would be too low.
    pub fn check_still_tracked(&mut self) -> Result<()> {
        while let Some(frame) = self.frames.message().now_or_never() {
            let frame = frame?.context("an idle client's stream ended")?;
            ensure!(frame.drops.is_empty(), "an idle client's key was dropped");
        }
        Ok(())
    }

    fn send_reads<'a>(
        &mut self,
        keys: impl IntoIterator<Item = &'a str>,
        drops_applied: u64,
    ) -> Result<()> {
        let build_call = |key: &str| {
            self.last_call_id += 1;
            self.read_keys.insert(self.last_call_id, key.into());
            let get = GetRequest {
                key: key.into(),
                ..GetRequest::default()
            };
            Call {
                id: self.last_call_id,
                handle: HANDLE,
                request: Some(Request::Get(get)),
                ..Call::default()
            }
        };
        let calls = keys.into_iter().map(build_call).collect();
        Ok(self.sender.send(StreamRequest {
            calls,
            drops_applied,
            ..StreamRequest::default()
        })?)
    }
}
