//! Google's Python and Node clients, through the drivers in `benches/peers`.

use std::path::Path;
use std::process::{Command, Stdio};

use crate::client::PROJECT;
use crate::measure::{Bench, Sample, entities_per_call};
use crate::rows::{Call, Load, Row, Shape};

pub struct Peer {
    pub name: &'static str,
    /// Within the directory that `benches/peers/run` installs to.
    interpreter: &'static str,
    driver: &'static str,
}

pub const PEERS: &[Peer] = &[
    Peer { name: "Python", interpreter: "python/bin/python", driver: "datastore_driver.py" },
    Peer { name: "Python NDB", interpreter: "python/bin/python", driver: "ndb_driver.py" },
    Peer { name: "Node", interpreter: "node/node", driver: "node_driver.js" },
];

pub fn can_run(row: &Row) -> bool {
    workload(row).is_some()
}

/// The drivers' name for the call, and the number of callers.
fn workload(row: &Row) -> Option<(&'static str, usize)> {
    let call = match row.call {
        Call::Get => "get",
        Call::Put => "put",
        Call::GetAll(_) => "get_all",
        Call::PutAll(_) => "put_all",
        Call::Scan => "scan",
        _ => return None,
    };
    let Load::Callers(callers) = row.load else { return None };
    (row.shape == Shape::Task && !row.distant && !row.two_threads).then_some((call, callers))
}

impl Peer {
    /// A driver takes the call, the callers, the entities in a call and the seconds to run for. It
    /// prints its CPU for each entity and its median latency, in microseconds. It inherits the
    /// client's core.
    pub fn measure(&self, installed: &Path, bench: &Bench, row: &Row) -> Sample {
        let (call, callers) = workload(row).unwrap();
        let output = Command::new(installed.join(self.interpreter))
            .arg(Path::new(env!("CARGO_MANIFEST_DIR")).join("benches/peers").join(self.driver))
            .arg(call)
            .args([callers, entities_per_call(row.call)].map(|number| number.to_string()))
            // Longer, so that a just-in-time compiler has settled.
            .arg((bench.run_time * 2).as_secs_f64().to_string())
            // Nothing leads them to real credentials, gcloud, a proxy or a metadata server.
            .env_clear()
            .env("HOME", installed)
            .env("PATH", installed)
            .env("NO_GCE_CHECK", "true")
            .env("METADATA_SERVER_DETECTION", "none")
            .env("GOOGLE_CLOUD_PROJECT", PROJECT)
            .env("DATASTORE_EMULATOR_HOST", bench.server.address(false))
            .env("NODE_PATH", installed.join("node/node_modules"))
            .stderr(Stdio::inherit())
            .output()
            .expect("the peers are installed by benches/peers/run");
        assert!(output.status.success(), "the {} driver failed", self.name);
        let printed = String::from_utf8(output.stdout).unwrap();
        let (cpu, latency) = printed.trim().split_once(' ').unwrap();
        Sample {
            cpu_micros_per_entity: cpu.parse().unwrap(),
            median_latency_micros: latency.parse().unwrap(),
            ..Sample::default()
        }
    }
}
