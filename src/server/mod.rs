//! Wires the modules together, and runs the server from binding its ports to the end of the drain.
//!
//! A request passes through `listener`, `tls`, `connection` (one task per connection, writing through
//! `write_coalescing`) and `dispatch` (one task per request). From there it goes to the `unary` stack or to a
//! stream, and then to `grpc`.

mod admin_port;
mod allocator;
mod connection;
mod dispatch;
mod health;
mod instruments;
mod listener;
mod public_services;
mod reload;
pub mod tls;
mod unary;
mod write_buffer;
mod write_coalescing;

use std::{net::SocketAddr, sync::Arc, time::Duration};

use anyhow::{Context, Result};
use tokio::{
    net::TcpListener,
    signal::unix::{Signal, SignalKind, signal},
    time::{Instant, sleep, timeout, timeout_at},
};
use tokio_util::{sync::CancellationToken, task::TaskTracker};
use tonic::service::Routes;
use tracing::{info, warn};

use self::{
    connection::ConnectionManager,
    health::Health,
    listener::Listener,
    reload::Reloader,
    unary::{UnaryLayers, UnaryMetrics},
};
use crate::{
    auth::Authenticator,
    cache::{self, Cache},
    config::Config,
    grpc::ServiceContext,
    registry::RecordStore,
    telemetry::Telemetry,
};

/// How long the cache may take to shut down, which includes sending its leave message.
const CACHE_SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(3);

pub struct Server {
    pub listen: SocketAddr,
    pub admin_listen: SocketAddr,
    config: Config,
    listeners: Vec<Listener>,
    admin: TcpListener,
    authenticator: Arc<Authenticator>,
    cache: Arc<Cache>,
    record_store: Option<Arc<dyn RecordStore>>,
    reloader: Reloader,
    telemetry: Telemetry,
    stop_signals: StopSignals,
}

impl Server {
    /// Performs every startup step that can fail, and installs the signal handlers.
    pub async fn bind(config: Config) -> Result<Self> {
        let stop_signals = StopSignals::install()?;
        allocator::limit_huge_pages(config.server.max_memory)
            .unwrap_or_else(|error| warn!(%error, "cannot disable transparent huge pages"));
        let authenticator = Authenticator::new(&config.auth, config.server.get_token_cache_bytes())
            .with_context(|| config.get_error_prefix())?;
        let tls = config.tls.as_ref().map(tls::Acceptor::new).transpose();
        let tls = tls
            .with_context(|| config.get_error_prefix())?
            .map(Arc::new);
        let telemetry = Telemetry::start()?;
        let addresses = &config.listeners;
        let grpc = listener::bind_tcp("listen", addresses.listen).await?;
        let admin = listener::bind_tcp("admin_listen", addresses.admin_listen).await?;
        let listen = grpc.local_addr()?;
        let mut listeners = vec![Listener::Tcp(grpc, tls.clone())];
        if let Some(path) = &addresses.unix_listen {
            listeners.push(Listener::bind_unix(path).await?);
        }
        let record_store = config.resolve_registry().open_store().await;
        let record_store = record_store.with_context(|| config.get_error_prefix())?;
        let cache = cache::start(
            config.cache.clone(),
            config.routing.clone(),
            record_store.clone(),
        );
        let cache = cache.await.with_context(|| config.get_error_prefix())?;
        Ok(Self {
            listen,
            admin_listen: admin.local_addr()?,
            reloader: Reloader::new(&config, &authenticator, &cache, tls)?,
            record_store,
            config,
            listeners,
            admin,
            authenticator,
            cache,
            telemetry,
            stop_signals,
        })
    }

    /// Serves until SIGTERM or SIGINT, then drains. A second signal ends the drain immediately.
    pub async fn run(mut self) -> Result<()> {
        let settings = &self.config.server;
        let stopping = CancellationToken::new();
        let drain = CancellationToken::new();
        let tasks = TaskTracker::new();
        let health = Health::new(self.cache.clone(), stopping.clone());

        let window_bytes = settings.get_stream_window_bytes() as usize;
        let health_routes = Routes::new(health.start_grpc_service(drain.clone()).await);
        let unary_metrics: &UnaryMetrics = Box::leak(Box::default());
        let services = dispatch::Services {
            context: ServiceContext::create(
                self.cache.clone(),
                self.record_store,
                self.authenticator,
                window_bytes,
                settings.max_memory,
                drain.clone(),
            ),
            unary_layers: UnaryLayers::new(settings, unary_metrics),
            public_routes: public_services::add_reflection(health_routes)?.prepare(),
        };
        let pools = self.cache.get_memory_pools();
        let connections = ConnectionManager::new(services, settings, pools, drain.clone());
        // Log before accepting, so that no call is served before this line appears.
        info!(
            version = env!("CARGO_PKG_VERSION"),
            listen = %self.listen,
            admin_listen = %self.admin_listen,
            max_memory = %settings.max_memory,
            "listening"
        );
        for listener in self.listeners {
            tasks.spawn(listener.serve(connections.clone(), tasks.clone()));
        }
        let metrics = &self.telemetry.metrics;
        let metric_sources = instruments::MetricSources {
            cache: self.cache.clone(),
            health: health.clone(),
            connections: connections.clone(),
            unary: unary_metrics,
            config_status: self.reloader.status.clone(),
        };
        instruments::register_metrics(&metrics.create_meter(), metric_sources);
        tokio::spawn(admin_port::serve(self.admin, health, metrics.clone()));
        tokio::spawn(self.reloader.run());
        tokio::spawn(allocator::return_freed_memory());

        self.stop_signals.wait_for_signal().await;
        info!("draining");
        stopping.cancel();
        let deadline = Instant::now() + settings.drain_timeout;
        let drained = async {
            sleep(settings.drain_delay).await;
            drain.cancel();
            tasks.close();
            tasks.wait().await;
        };
        tokio::select! {
            drained = timeout_at(deadline, drained) => if drained.is_err() {
                warn!(
                    connections = tasks.len(),
                    "closing the connections that are still open after server.drain_timeout ({:?})",
                    settings.drain_timeout
                );
            },
            () = self.stop_signals.wait_for_signal() => drain.cancel(),
        }
        connections.force_close.cancel();
        // A timeout is safe: without the leave message, peers wait for this replica's lease to expire.
        let _ = timeout(CACHE_SHUTDOWN_TIMEOUT, self.cache.shutdown()).await;
        self.telemetry.shut_down().await;
        info!("stopped");
        Ok(())
    }
}

struct StopSignals {
    terminate: Signal,
    interrupt: Signal,
}

impl StopSignals {
    fn install() -> Result<Self> {
        Ok(Self {
            terminate: signal(SignalKind::terminate())?,
            interrupt: signal(SignalKind::interrupt())?,
        })
    }

    async fn wait_for_signal(&mut self) {
        tokio::select! {
            _ = self.terminate.recv() => {}
            _ = self.interrupt.recv() => {}
        }
    }
}
