//! The workloads and their floors.

use Call::*;
use Floor::*;
use Load::*;

pub struct Row {
    pub name: &'static str,
    pub shape: Shape,
    pub call: Call,
    pub load: Load,
    pub floor: Floor,
    /// Whether the server delays each reply.
    pub distant: bool,
    /// Whether the client also has a thread on the server's core.
    pub two_threads: bool,
}

/// One of the structs in `models`.
#[derive(Clone, Copy, PartialEq)]
pub enum Shape {
    Task,
    Pair,
    Wide,
    Large,
    Order,
    Partial,
}

#[derive(Clone, Copy)]
pub enum Call {
    Get,
    Put,
    GetAll(usize),
    PutAll(usize),
    Scan,
    Create,
    Save,
    Update,
    Transact,
}

#[derive(Clone, Copy)]
pub enum Load {
    /// So many tasks, each making one call after another.
    Callers(usize),
    /// So many calls a second at random times, whether or not earlier ones have returned.
    Poisson(u32),
}

/// What a row measures, and the worst that is good enough.
#[derive(Clone, Copy)]
pub enum Floor {
    /// So many times less CPU for each entity than the baseline.
    LessCpu(f64),
    /// So many times the baseline's calls a second.
    MoreCalls(f64),
    /// A median latency of at most so many times the baseline's.
    Latency(f64),
    /// This share of the calls a second that the round trip allows.
    ShareOfCeiling(f64),
    /// A median latency of at most so many round trips.
    RoundTrips(f64),
}

const fn row(name: &'static str, call: Call, load: Load, floor: Floor) -> Row {
    Row { name, shape: Shape::Task, call, load, floor, distant: false, two_threads: false }
}

const fn distant(name: &'static str, load: Load, floor: Floor) -> Row {
    Row { distant: true, ..row(name, Get, load, floor) }
}

const fn two_threads(name: &'static str, call: Call) -> Row {
    Row { two_threads: true, ..row(name, call, MANY, MoreCalls(1.0)) }
}

const fn shaped(name: &'static str, shape: Shape, call: Call) -> Row {
    Row { shape, ..row(name, call, ONE, NO_SLOWER) }
}

const ONE: Load = Callers(1);
const MANY: Load = Callers(256);
const NO_SLOWER: Floor = LessCpu(1.0);

pub const ROWS: &[Row] = &[
    row("get, 256 callers", Get, MANY, LessCpu(10.0)),
    row("put, 256 callers", Put, MANY, LessCpu(14.0)),
    row("get_all of 1,000", GetAll(1000), ONE, LessCpu(4.5)),
    row("put_all of 500", PutAll(500), ONE, LessCpu(5.0)),
    row("stream of 100,000", Scan, ONE, LessCpu(5.0)),
    row("get, one caller", Get, ONE, Latency(1.05)),
    distant("5ms, 256 callers", MANY, ShareOfCeiling(0.92)),
    distant("5ms, Poisson 2,000/s", Poisson(2_000), RoundTrips(1.1)),
    distant("5ms, Poisson 30,000/s", Poisson(30_000), RoundTrips(1.1)),
    Row { floor: LessCpu(3.0), ..shaped("2 properties, get_all", Shape::Pair, GetAll(1000)) },
    Row { floor: LessCpu(3.0), ..shaped("2 properties, put_all", Shape::Pair, PutAll(500)) },
    shaped("200 properties, get_all", Shape::Wide, GetAll(100)),
    shaped("200 properties, put_all", Shape::Wide, PutAll(100)),
    shaped("500 KB, get", Shape::Large, Get),
    shaped("500 KB, put", Shape::Large, Put),
    shaped("nested lists, get_all", Shape::Order, GetAll(100)),
    shaped("nested lists, put_all", Shape::Order, PutAll(100)),
    shaped("2 of 50 properties, get_all", Shape::Partial, GetAll(1000)),
    row("create, one caller", Create, ONE, NO_SLOWER),
    row("create, 256 callers", Create, MANY, NO_SLOWER),
    row("save, one caller", Save, ONE, NO_SLOWER),
    row("save, 256 callers", Save, MANY, LessCpu(6.0)),
    row("update, one caller", Update, ONE, NO_SLOWER),
    row("update, 256 callers", Update, MANY, LessCpu(6.0)),
    row("transaction, one caller", Transact, ONE, NO_SLOWER),
    row("transaction, 256 callers", Transact, MANY, LessCpu(1.5)),
    two_threads("two threads, get", Get),
    two_threads("two threads, put", Put),
];
