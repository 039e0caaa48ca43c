//! A Redis server of one test's own, on loopback.

use std::process::{Child, Command, Stdio};

use redis::{Connection, FromRedisValue, ToRedisArgs};
use tempfile::TempDir;

use crate::support::*;

/// Stops when dropped.
pub struct Redis {
    pub port: u16,
    /// `PORT` stands for the port.
    flags: Vec<String>,
    folder: TempDir,
    process: Option<Child>,
}

impl Redis {
    pub fn start() -> Self {
        Self::with_flags(&["--port", "PORT"])
    }

    pub fn with_flags(flags: &[&str]) -> Self {
        let flags = flags.iter().map(|&flag| flag.into()).collect();
        let mut redis = Self { port: 0, flags, folder: TempDir::new().unwrap(), process: None };
        let started = (0..20).any(|_| {
            // Below the ports that the system hands to outgoing connections.
            redis.port = fastrand::u16(10_000..30_000);
            redis.try_start()
        });
        assert!(started, "redis-server does not start with {:?}", redis.flags);
        redis
    }

    fn try_start(&mut self) -> bool {
        let process = Command::new("redis-server")
            .args(["--bind", "127.0.0.1", "--save", "", "--unixsocket", "socket"])
            .args(self.flags.iter().map(|flag| flag.replace("PORT", &self.port.to_string())))
            .current_dir(&self.folder)
            .stdout(Stdio::null())
            .spawn();
        self.process = Some(process.expect("redis-server is installed"));
        while self.process.as_mut().unwrap().try_wait().unwrap().is_none() {
            if self.connect().is_some_and(|mut it| redis::cmd("PING").exec(&mut it).is_ok()) {
                return true;
            }
            std::thread::sleep(ms(5));
        }
        false
    }

    pub fn kill(&mut self) {
        if let Some(mut process) = self.process.take() {
            let _ = process.kill();
            process.wait().unwrap();
        }
    }

    /// It comes back empty.
    pub fn restart(&mut self) {
        self.kill();
        assert!(self.try_start());
    }

    pub fn address(&self) -> String {
        format!("127.0.0.1:{}", self.port)
    }

    pub fn url(&self) -> String {
        format!("redis://{}", self.address())
    }

    /// The socket is in its own folder, so whoever answers is this server.
    fn connect(&self) -> Option<Connection> {
        let url = format!("unix://{}/socket", self.folder.path().display());
        redis::Client::open(url).unwrap().get_connection().ok()
    }

    /// Runs the words of `command`, followed by `arguments`.
    pub fn ask<T: FromRedisValue>(&self, command: &str, arguments: impl ToRedisArgs) -> T {
        let words: Vec<_> = command.split(' ').collect();
        redis::Cmd::new().arg(words).arg(arguments).query(&mut self.connect().unwrap()).unwrap()
    }

    pub fn tell(&self, command: &str) {
        self.ask(command, None::<&str>)
    }

    pub fn set(&self, key: &[u8], value: &str) {
        self.ask("SET", (key, value))
    }

    pub fn get(&self, key: &[u8]) -> Option<String> {
        let value: Option<Vec<u8>> = self.ask("GET", key);
        value.map(|value| String::from_utf8_lossy(&value).into())
    }

    /// Whether it has a lock with one of this library's tokens.
    pub fn is_locked(&self, key: &[u8]) -> bool {
        self.get(key).is_some_and(|value| value.starts_with("00.") && value.contains('@'))
    }

    pub fn seconds_left(&self, key: &[u8]) -> i64 {
        self.ask("TTL", key)
    }

    pub fn size(&self) -> usize {
        self.ask("DBSIZE", None::<&str>)
    }

    pub fn scripts_run(&self) -> usize {
        let stats: String = self.ask("INFO", "commandstats");
        let calls = stats.split_once("cmdstat_eval:calls=");
        calls.map_or(0, |(_, rest)| rest.split(',').next().unwrap().parse().unwrap())
    }
}

impl Drop for Redis {
    fn drop(&mut self) {
        self.kill();
    }
}
