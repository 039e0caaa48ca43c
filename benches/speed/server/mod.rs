//! A null Datastore server in a child process, so that its CPU is not counted as the client's.

mod listen;
mod replies;

use std::cell::RefCell;
use std::io::{BufRead, BufReader, Write, stdin};
use std::process::{Child, ChildStdout, Command, Stdio};
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use core_affinity::CoreId;
use tokio::net::TcpListener;

pub use self::listen::{DelayLine, delay_line, listen};
pub use self::replies::Replies;

/// The argument that makes this program the server, followed by its core.
pub const SERVE: &str = "--serve-on-core=";
/// What the distant address adds to each RPC.
pub const DELAY: Duration = Duration::from_millis(5);
/// How many entities a query finds in each kind.
pub const SCAN_ROWS: usize = 100_000;

/// The child's side. Prints its two addresses, answers each line of input with its count of RPCs,
/// and ends with its input.
pub fn serve(core: usize) {
    core_affinity::set_for_current(CoreId { id: core });
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let replies = Arc::new(Replies::new());
    runtime.block_on(async {
        for delay in [None, Some(delay_line())] {
            let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
            println!("{}", listener.local_addr().unwrap());
            tokio::spawn(listen(listener, replies.clone(), delay));
        }
        let count = move || {
            stdin().lines().for_each(|_| println!("{}", replies.rpcs.load(Ordering::Relaxed)));
        };
        tokio::task::spawn_blocking(count).await.unwrap();
    });
}

/// The parent's side.
pub struct Server {
    child: Child,
    output: RefCell<BufReader<ChildStdout>>,
    near: String,
    distant: String,
}

impl Server {
    pub fn start(core: CoreId) -> Self {
        let mut child = Command::new(std::env::current_exe().unwrap())
            .arg(format!("{SERVE}{}", core.id))
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        let mut output = BufReader::new(child.stdout.take().unwrap());
        let (near, distant) = (next_line(&mut output), next_line(&mut output));
        Self { child, output: output.into(), near, distant }
    }

    /// As `host:port`.
    pub fn address(&self, distant: bool) -> &str {
        if distant { &self.distant } else { &self.near }
    }

    /// How many RPCs it has answered.
    pub fn rpcs(&self) -> u64 {
        writeln!(self.child.stdin.as_ref().unwrap()).unwrap();
        next_line(&mut self.output.borrow_mut()).parse().unwrap()
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        // Waiting closes its input first.
        let _ = self.child.wait();
    }
}

fn next_line(output: &mut BufReader<ChildStdout>) -> String {
    output.lines().next().expect("the server has ended").unwrap()
}
