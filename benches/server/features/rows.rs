//! The operations to time, each with the reply that it must get.

use std::time::Duration;

use anyhow::Result;
use futures_util::{FutureExt, future::LocalBoxFuture};
use tenantcache::{
    bench::client::Handle,
    proto::{call::Request, reply::Response, *},
};

use super::{STORED_KEY_COUNT, VALUE, call};

/// A label, and a function that takes a unique sequence number, makes the call, and returns whether the
/// reply was the expected one.
pub type OperationRow<'a> = (
    &'static str,
    Box<dyn Fn(usize) -> LocalBoxFuture<'a, Result<bool>> + 'a>,
);

pub fn build_row<'a, F>(
    label: &'static str,
    make_call: impl Fn(usize) -> F + 'a,
) -> OperationRow<'a>
where
    F: Future<Output = Result<bool>> + 'a,
{
    (
        label,
        Box::new(move |sequence| make_call(sequence).boxed_local()),
    )
}

pub fn format_key(sequence: usize) -> String {
    format!("key-{}", sequence % STORED_KEY_COUNT)
}

pub async fn is_stale(space: &Handle, sequence: usize) -> Result<bool> {
    Ok(call!(
        space,
        Get,
        GetRequest {
            key: format_key(sequence),
            allow_stale: true
        }
    )
    .stale)
}

pub fn build_expiry_rows<'a>(
    plain: &'a Handle,
    sliding: &'a Handle,
    stale: &'a Handle,
    early: &'a Handle,
) -> Vec<OperationRow<'a>> {
    vec![
        build_row("Get, a hit", move |sequence| async move {
            Ok(plain.get(&format_key(sequence)).await?.is_some())
        }),
        build_row("GetOrLease, a hit", move |sequence| async move {
            Ok(call!(
                plain,
                GetOrLease,
                GetOrLeaseRequest {
                    key: format_key(sequence)
                }
            )
            .found)
        }),
        build_row(
            "GetOrLease, with early refresh and jitter",
            move |sequence| async move {
                let found = call!(
                    early,
                    GetOrLease,
                    GetOrLeaseRequest {
                        key: format_key(sequence)
                    }
                );
                let (key, lease) = (format_key(sequence), found.lease);
                if lease.is_empty() {
                    return Ok(found.found);
                }
                Ok(call!(
                    early,
                    Fill,
                    FillRequest {
                        key,
                        lease,
                        value: VALUE
                    }
                )
                .stored)
            },
        ),
        build_row("Get, stale", move |sequence| is_stale(stale, sequence)),
        build_row(
            "GetOrLease, RenewLease, ReleaseLease to the stale value",
            move |sequence| async move {
                let lease = call!(
                    stale,
                    GetOrLease,
                    GetOrLeaseRequest {
                        key: format_key(sequence)
                    }
                )
                .lease;
                if lease.is_empty() {
                    return is_stale(stale, sequence).await;
                }
                let renewal = RenewLeaseRequest {
                    key: format_key(sequence),
                    lease: lease.clone(),
                    lease_ttl: None,
                };
                stale.call(Request::RenewLease(renewal)).await?;
                Ok(call!(
                    stale,
                    ReleaseLease,
                    ReleaseLeaseRequest {
                        key: format_key(sequence),
                        lease
                    }
                )
                .stale)
            },
        ),
        build_row("Get, sliding", move |sequence| async move {
            Ok(sliding.get(&format_key(sequence)).await?.is_some())
        }),
        build_row("Refresh", move |sequence| async move {
            Ok(call!(
                sliding,
                Refresh,
                RefreshRequest {
                    key: format_key(sequence)
                }
            )
            .found)
        }),
        build_row("Inspect", move |sequence| async move {
            Ok(call!(
                plain,
                Inspect,
                InspectRequest {
                    key: format_key(sequence)
                }
            )
            .found)
        }),
        build_row("ListKeys, a page", move |_| async move {
            let page = call!(
                plain,
                ListKeys,
                ListKeysRequest {
                    prefix: "key-".into()
                }
            );
            Ok(!page.keys.is_empty())
        }),
    ]
}

pub fn build_increment_request(sequence: usize, request: impl std::fmt::Display) -> Request {
    Request::Increment(IncrementRequest {
        key: format_key(sequence),
        delta: 1,
        request_id: format!("{request}-{sequence}"),
        ..Default::default()
    })
}

pub fn build_structure_rows(space: &Handle) -> Vec<OperationRow<'_>> {
    vec![
        build_row("Increment", move |sequence| async move {
            let reply = space
                .call(build_increment_request(sequence, "next"))
                .await?;
            Ok(matches!(reply, Response::Increment(counter) if counter.value > 1))
        }),
        build_row("GetCounter", move |sequence| async move {
            Ok(call!(
                space,
                GetCounter,
                GetCounterRequest {
                    key: format_key(sequence)
                }
            )
            .found)
        }),
        build_row(
            "AcquireLock, RenewLock, ReleaseLock",
            move |sequence| async move {
                let (key, owner) = (|| format!("lock-{sequence}"), || "owner".to_owned());
                Ok(call!(
                    space,
                    AcquireLock,
                    AcquireLockRequest {
                        key: key(),
                        owner: owner()
                    }
                )
                .acquired
                    && call!(
                        space,
                        RenewLock,
                        RenewLockRequest {
                            key: key(),
                            owner: owner()
                        }
                    )
                    .held
                    && call!(
                        space,
                        ReleaseLock,
                        ReleaseLockRequest {
                            key: key(),
                            owner: owner()
                        }
                    )
                    .released)
            },
        ),
        build_row("AddMembers, RemoveMembers", move |sequence| async move {
            let (key, members) = (
                || format!("set-{}", sequence % 100),
                || vec![sequence.to_string()],
            );
            let added = call!(
                space,
                AddMembers,
                AddMembersRequest {
                    key: key(),
                    members: members()
                }
            );
            let removed = call!(
                space,
                RemoveMembers,
                RemoveMembersRequest {
                    key: key(),
                    members: members()
                }
            );
            Ok((added.added, removed.removed) == (1, 1))
        }),
        build_row("ContainsMembers", move |sequence| async move {
            let (key, members) = ("set".into(), vec![format_key(sequence)]);
            Ok(call!(
                space,
                ContainsMembers,
                ContainsMembersRequest { key, members }
            )
            .contained
                == [true])
        }),
        build_row("ListMembers, a page", move |_| async move {
            let page = call!(space, ListMembers, ListMembersRequest { key: "set".into() });
            Ok(!page.members.is_empty())
        }),
    ]
}

pub fn build_unary_rows(stub: &crate::unary::Stub) -> Vec<OperationRow<'_>> {
    let keys = |sequence: usize| (0..100).map(move |key| format_key(sequence * 100 + key));
    vec![
        build_row("Unary Get", move |sequence| async move {
            let request = GetRequest {
                key: format_key(sequence),
                ..Default::default()
            };
            Ok(stub.clone().get(request).await?.into_inner().found)
        }),
        build_row("Unary Set", move |sequence| async move {
            let request = SetRequest {
                key: format!("unary-{}", format_key(sequence)),
                value: VALUE,
                ..Default::default()
            };
            Ok(stub.clone().set(request).await?.into_inner().stored)
        }),
        build_row("Unary GetMany of 100", move |sequence| async move {
            let keys = keys(sequence).collect();
            let reply = stub.clone().get_many(GetManyRequest { keys }).await?;
            Ok(reply.into_inner().results.iter().all(|get| get.found))
        }),
        build_row("Unary SetMany of 100", move |sequence| async move {
            let item = |key| SetRequest {
                key,
                value: VALUE,
                ..Default::default()
            };
            let items = keys(sequence).map(item).collect();
            let reply = stub.clone().set_many(SetManyRequest { items }).await?;
            Ok(reply.into_inner().results.iter().all(|set| set.stored))
        }),
        build_row("Unary RemoveMany of 100", move |sequence| async move {
            let keys = keys(sequence).collect();
            stub.clone().remove_many(RemoveManyRequest { keys }).await?;
            Ok(true)
        }),
    ]
}

pub fn build_write_rows(space: &Handle) -> Vec<OperationRow<'_>> {
    let set_if = move |key: String, condition| async move {
        Ok(call!(
            space,
            Set,
            SetRequest {
                key,
                value: VALUE,
                condition
            }
        ))
    };
    let call_for_ack = move |request| async move { Ok(space.call(request).await.map(|_| true)?) };
    vec![
        build_row("Set", move |sequence| async move {
            Ok(set_if(format_key(sequence), None).await?.stored)
        }),
        build_row("Set if absent", move |sequence| async move {
            let absent = set_request::Condition::IfAbsent(true);
            Ok(set_if(format!("absent-{sequence}"), Some(absent))
                .await?
                .stored)
        }),
        build_row(
            "Set, then Set if the version matches",
            move |sequence| async move {
                let first: SetResponse = set_if(format!("versioned-{sequence}"), None).await?;
                let unchanged = set_request::Condition::IfVersion(first.version);
                Ok(set_if(format!("versioned-{sequence}"), Some(unchanged))
                    .await?
                    .stored)
            },
        ),
        build_row("Remove", move |sequence| {
            call_for_ack(Request::Remove(RemoveRequest {
                key: format!("absent-{sequence}"),
            }))
        }),
        build_row("InvalidateTag", move |sequence| {
            call_for_ack(Request::InvalidateTag(InvalidateTagRequest {
                tag: format_key(sequence),
                keep_retained: false,
            }))
        }),
        build_row("InvalidateTenant", move |_| {
            call_for_ack(Request::InvalidateTenant(InvalidateTenantRequest {}))
        }),
    ]
}

/// Each call requires that all of its keys are absent, and sets them. A short lifetime bounds Redis's memory.
pub fn build_transaction_rows(space: &Handle) -> Vec<OperationRow<'_>> {
    let create_keys = move |key_count: usize, sequence: usize| async move {
        let build_item = |index| TransactItem {
            key: format!("transact-{key_count}-{sequence}-{index}"),
            condition: Some(transact_item::Condition::IfAbsent(true)),
            action: Some(transact_item::Action::Set(TransactValue {
                value: VALUE,
                ttl: Duration::from_secs(1).try_into().ok(),
                ..Default::default()
            })),
        };
        let items = (0..key_count).map(build_item).collect();
        let reply = call!(space, Transact, TransactRequest { items });
        Ok(reply.applied && reply.versions.len() == key_count)
    };
    vec![
        build_row("Transact of 2 keys", move |sequence| {
            create_keys(2, sequence)
        }),
        build_row("Transact of 100 keys", move |sequence| {
            create_keys(100, sequence)
        }),
    ]
}
