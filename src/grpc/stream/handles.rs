//! A stream's handles. A `Bind` associates a handle with a credential, tenant and space, so that calls need no
//! authentication of their own.

use std::sync::Arc;

use futures_util::{Stream, future::BoxFuture, stream::select};
use hashbrown::HashMap;
use prost::Message;
use tokio::sync::watch;
use tokio_stream::wrappers::WatchStream;

use super::{memory::StreamMemory, pending_binds::AuthenticatedBind};
use crate::{
    auth::{Access, Credential, RequestCredentials},
    cache::Session,
    grpc::context::ServiceContext,
    model::{BootInstant, Error, Result},
    proto::{Bind, Bound},
    runtime::{MemoryPermit, Priority, shrink_if_sparse},
    tracking::NearCaches,
};

const MAX_HANDLES: usize = 65_536;
/// A bind is stored for authenticating it again, so its size is limited, like that of a unary call's metadata.
const MAX_BIND_BYTES: usize = 32 << 10;
/// The estimated memory of a handle without its bind: its entry, its session or error, and its near cache's state.
const HANDLE_BYTES: usize = 768;

struct BoundHandle {
    /// Boxed to keep the table small: every call looks up its handle, and only a reload needs the bind.
    bind: Box<(Bind, MemoryPermit)>,
    session: Result<Arc<Session>>,
}

pub struct HandleTable {
    context: &'static ServiceContext,
    memory: Arc<StreamMemory>,
    /// The credentials of the `Stream` request, which apply to a bind without a token.
    credentials: RequestCredentials,
    by_id: HashMap<u32, BoundHandle>,
    /// Notified of revocations and of configuration reloads.
    changes: [watch::Receiver<()>; 2],
}

impl HandleTable {
    pub fn new(
        context: &'static ServiceContext,
        memory: Arc<StreamMemory>,
        credentials: RequestCredentials,
    ) -> Self {
        Self {
            changes: [
                context.auth.subscribe_to_revocations(),
                context.cache.watch_changes(),
            ],
            context,
            memory,
            credentials,
            by_id: HashMap::new(),
        }
    }

    pub fn get_session(&self, handle: u32) -> Result<&Arc<Session>> {
        let unbound_error = || {
            Error::invalid(format_args!(
                "handle {handle} must have been bound on this stream"
            ))
        };
        let handle = self.by_id.get(&handle).ok_or_else(unbound_error)?;
        handle.session.as_ref().map_err(Error::clone)
    }

    /// Like [`Self::get_session`], but does not allocate an error.
    pub fn find_session(&self, handle: u32) -> Option<&Session> {
        self.by_id.get(&handle)?.session.as_deref().ok()
    }

    /// Opens a session for an authenticated bind, and returns the reply. A failure is stored too, so that the
    /// handle's calls fail with the same error.
    pub fn bind(
        &mut self,
        authenticated: AuthenticatedBind,
        near_caches: &mut NearCaches,
    ) -> Bound {
        let AuthenticatedBind {
            bind, credential, ..
        } = authenticated;
        let handle = bind.handle;
        let mut bound = Bound {
            handle,
            ..Bound::default()
        };
        if bind.encoded_len() > MAX_BIND_BYTES {
            self.unbind(handle, near_caches);
            let error = Error::invalid(format_args!(
                "a bind must be at most {MAX_BIND_BYTES} bytes, but is {}",
                bind.encoded_len()
            ));
            bound.failure = Some(error.into());
            return bound;
        }
        // The memory of the handle's previous bind is released first, so that renewing a credential needs no more.
        self.by_id.remove(&handle);
        let (mut session, permit) = match self.create_session(&bind, credential) {
            Ok((session, permit)) => (Ok(session), permit),
            Err(error) => match self.reserve_failed_bind(&bind) {
                Some(permit) => (Err(error), permit),
                None => {
                    near_caches.detach_handle(handle);
                    bound.failure = Some(error.into());
                    return bound;
                }
            },
        };
        match &mut session {
            Ok(session) if bind.near_cache => {
                session.attach_near_cache(near_caches, handle, bind.pushed_values)
            }
            _ => near_caches.detach_handle(handle),
        }
        match &session {
            Ok(session) => {
                bound.outage_stale_for = session
                    .space
                    .get_outage_window()
                    .and_then(|it| it.try_into().ok());
                bound.tenant = session.access.tenant().to_string();
                let expires_at =
                    Some(session.access.expires_at()).filter(|&at| at != BootInstant::NEVER);
                bound.expires_in =
                    expires_at.and_then(|at| (at - BootInstant::now()).try_into().ok());
            }
            Err(error) => bound.failure = Some(error.clone().into()),
        }
        let session = session.map(Arc::new);
        let bind = Box::new((bind, permit));
        self.by_id.insert(handle, BoundHandle { bind, session });
        bound
    }

    pub fn unbind(&mut self, handle: u32, near_caches: &mut NearCaches) {
        self.by_id.remove(&handle);
        shrink_if_sparse(&mut self.by_id);
        near_caches.detach_handle(handle);
    }

    /// Yields an item whenever [`Self::take_outdated`] has handles to return.
    pub fn subscribe_to_reloads(&self) -> impl Stream<Item = ()> + use<> {
        let [auth, cache] = self.changes.clone().map(WatchStream::from_changes);
        select(auth, cache)
    }

    /// Removes the handles whose credentials may have been revoked or whose tenants' settings may have changed,
    /// and returns the binds to repeat.
    pub fn take_outdated(&mut self) -> Vec<Bind> {
        let has_changed = |changes: &watch::Receiver<()>| changes.has_changed().unwrap_or(false);
        if !self.changes.iter().any(has_changed) {
            return Vec::new();
        }
        let [has_revocation, _] =
            (self.changes.each_mut()).map(|it| it.borrow_and_update().has_changed());
        let is_current = |session: &Arc<Session>| self.context.cache.is_current(&session.space);
        (self.by_id)
            .extract_if(|_, handle| {
                has_revocation || !handle.session.as_ref().is_ok_and(is_current)
            })
            .map(|(_, handle)| handle.bind.0)
            .collect()
    }

    pub fn authenticate(
        &self,
        bind: Bind,
        reply_slot: Option<usize>,
    ) -> BoxFuture<'static, AuthenticatedBind> {
        let auth = self.context.auth.clone();
        let credentials = filter_non_empty(&bind.token)
            .map_or_else(|| self.credentials.clone(), RequestCredentials::from_bearer);
        Box::pin(async move {
            let credential = auth.authenticate(&credentials).await;
            AuthenticatedBind {
                bind,
                reply_slot,
                credential,
            }
        })
    }

    /// Checks that `credential` grants what `bind` names, which makes the stream authenticated.
    pub fn authorize_bind(
        &self,
        bind: &Bind,
        credential: Result<Arc<Credential>>,
    ) -> Result<Access> {
        let access = credential?.authorize(
            filter_non_empty(&bind.tenant),
            filter_non_empty(&bind.space),
        )?;
        self.memory.record_authentication(&access);
        Ok(access)
    }

    fn create_session(
        &self,
        bind: &Bind,
        credential: Result<Arc<Credential>>,
    ) -> Result<(Session, MemoryPermit)> {
        let access = self.authorize_bind(bind, credential)?;
        if self.by_id.len() >= MAX_HANDLES {
            return Err(Error::invalid(format_args!(
                "a stream can have at most {MAX_HANDLES} handles"
            )));
        }
        let (cache, tenant_hash) = (&self.context.cache, access.tenant().compute_hash());
        let session = cache.open_session(access)?;
        let pool = &cache.get_memory_pools().state;
        // Above the priority of spaces, so that those which no handle refers to cannot keep a handle out.
        let permit = pool.reserve(tenant_hash, estimate_handle_bytes(bind), Priority::High)?;
        Ok((session, permit))
    }

    /// Returns `None` if the failure cannot be stored. The handle's calls then fail as unbound.
    fn reserve_failed_bind(&self, bind: &Bind) -> Option<MemoryPermit> {
        let reserve = || {
            self.memory
                .reserve(estimate_handle_bytes(bind), Priority::Normal)
        };
        (self.by_id.len() < MAX_HANDLES).then(reserve)?.ok()
    }
}

fn estimate_handle_bytes(bind: &Bind) -> usize {
    HANDLE_BYTES + bind.encoded_len()
}

fn filter_non_empty(text: &str) -> Option<&str> {
    Some(text).filter(|text| !text.is_empty())
}
