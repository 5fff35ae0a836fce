//! Export, import, move, offboarding, adoption and Redis users, through the command line.

mod acl;
mod adopt;
mod backup;
mod colocation;
mod duplicates;
mod limits;
mod moves;
mod offboard;
mod purge_backends;
mod two_backends;

use serde_json::Value;
use tenantcache::proto::*;

use crate::{
    request,
    support::{
        Server,
        caller::{Caller, duration_ms, to_millis, to_strings},
    },
};

const LARGE_SET_SIZE: u64 = 2_000;

pub struct CommandOutput {
    pub code: i32,
    pub lines: Vec<Value>,
    stderr: String,
}

impl CommandOutput {
    /// The arguments of the `tenantcache` command that the error suggests.
    pub fn get_suggested_command(&self) -> &str {
        let (_, suffix) = self.stderr.split_once("`tenantcache ").expect(&self.stderr);
        suffix.split_once('`').unwrap().0
    }

    pub fn totals(&self) -> &Value {
        let totals = self.lines.iter().find(|line| line.get("entries").is_some());
        totals.unwrap_or_else(|| panic!("no totals: {}", self.stderr))
    }

    pub fn receipt(&self) -> &Value {
        &self.lines.last().unwrap()["receipt"]
    }

    #[track_caller]
    pub fn assert_success(self) -> Self {
        assert_eq!(self.code, 0, "{}", self.stderr);
        self
    }

    #[track_caller]
    pub fn assert_failure(self, code: i32, cause: &str) -> Self {
        assert!(
            self.code == code && self.stderr.contains(cause),
            "{}: {}",
            self.code,
            self.stderr
        );
        self
    }
}

/// Runs the space-separated command `line` with `--json`.
pub async fn run_cli(server: &Server, line: &str) -> CommandOutput {
    let output = server
        .run(&Vec::from_iter(line.split(' ').chain(["--json"])))
        .await;
    let stdout = String::from_utf8(output.stdout).unwrap();
    CommandOutput {
        code: output.status.code().unwrap(),
        lines: stdout
            .lines()
            .map(|line| serde_json::from_str(line).unwrap())
            .collect(),
        stderr: String::from_utf8(output.stderr).unwrap(),
    }
}

fn build_temp_path(server: &Server, name: &str) -> String {
    server.directory.path().join(name).display().to_string()
}

pub async fn write_numbered_entries(server: &Server, tenant: &str, count: usize) {
    let build_item = |n| {
        request!(SetRequest {
            key: format!("key:{n}"),
            value: format!("value {n}")
        })
    };
    let items = (0..count).map(build_item).collect();
    server
        .client(tenant)
        .set_many(SetManyRequest { items })
        .await
        .unwrap();
}

pub async fn assert_has_numbered_entries(server: &Server, tenant: &str, count: usize) {
    let keys = (0..count).map(|n| format!("key:{n}")).collect();
    let found = server
        .client(tenant)
        .get_many(GetManyRequest { keys })
        .await;
    let values = found
        .unwrap()
        .into_inner()
        .results
        .into_iter()
        .map(|result| result.value);
    assert!(values.eq((0..count).map(|n| format!("value {n}"))));
}

fn build_increment(request_id: &str) -> IncrementRequest {
    request!(IncrementRequest {
        key: "counter",
        delta: -7,
        request_id: request_id
    })
}

/// Writes six live entries of different kinds, a lock, and one invalidated entry.
async fn write_every_kind(server: &Server, tenant: &str) {
    let caller = server.caller(tenant);
    let options = request!(EntryOptions {
        stale_for: duration_ms(500_000)
    });
    caller
        .call(request!(SetRequest {
            key: "{odd} %\n",
            value: "v",
            tags: to_strings(&["t"]),
            ttl: duration_ms(200_000),
            options: options
        }))
        .await;
    let options = request!(EntryOptions {
        sliding: duration_ms(100_000)
    });
    caller
        .call(request!(SetRequest {
            key: "sliding",
            value: "s",
            options: options
        }))
        .await;
    caller.call(build_increment("first")).await;
    caller
        .call(request!(AddMembersRequest {
            key: "small",
            members: to_strings(&["a", "b"])
        }))
        .await;
    for page in 0..LARGE_SET_SIZE / 1_000 {
        let members = Vec::from_iter((0..1_000).map(|n| format!("{page}.{n}")));
        caller
            .call(request!(AddMembersRequest {
                key: "large",
                members: members
            }))
            .await;
    }
    create_shop_caller(server, tenant).set("k", "shop").await;
    caller
        .call(request!(AcquireLockRequest {
            key: "lock",
            owner: "me",
            ttl: duration_ms(200_000)
        }))
        .await;
    caller.set_tagged("dead", "v", &["dead"]).await;
    caller.invalidate_tag("dead").await;
}

fn create_shop_caller(server: &Server, tenant: &str) -> Caller {
    server.caller_in(tenant, "shop", crate::support::caller::Transport::Unary)
}

async fn assert_has_every_kind(server: &Server, tenant: &str) {
    let caller = server.caller(tenant);
    assert!(
        caller.has_value("{odd} %\n", "v").await
            && create_shop_caller(server, tenant)
                .has_value("k", "shop")
                .await
    );
    assert!((100_000..=200_000).contains(&to_millis(caller.inspect("{odd} %\n").await.ttl)));
    assert_eq!(to_millis(caller.inspect("sliding").await.sliding), 100_000);
    assert_eq!(
        caller
            .call(request!(GetCounterRequest { key: "counter" }))
            .await
            .value,
        -7
    );
    assert_eq!(caller.inspect("small").await.size, 2);
    assert_eq!(caller.inspect("large").await.size, LARGE_SET_SIZE);
    assert_eq!(caller.get("dead").await, None);
    caller.invalidate_tag("t").await;
    assert_eq!(caller.get("{odd} %\n").await, None);
}
