//! One task's part of a job that runs on many machines.

use crate::error::{Error, Result};

/// The variables that give a task's index and the count: Cloud Run's, then those for Kubernetes.
const VARIABLES: [(&str, &str); 2] = [
    ("CLOUD_RUN_TASK_INDEX", "CLOUD_RUN_TASK_COUNT"),
    ("JOB_COMPLETION_INDEX", "JOB_COMPLETION_COUNT"),
];

/// Which of a job's tasks this process is; see [`Job::share`](super::Job::share).
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Share {
    index: u32,
    count: u32,
}

impl Share {
    /// The only task.
    pub const WHOLE: Self = Self { index: 0, count: 1 };

    /// Task `index`, from zero, of `count`.
    pub fn new(index: u32, count: u32) -> Result<Self> {
        if index >= count {
            return Err(Error::config(format!(
                "there is no task {index} of {count}: they count from 0"
            )));
        }
        Ok(Self { index, count })
    }

    /// This task of a Cloud Run Job or a Kubernetes Indexed Job, and [`WHOLE`](Self::WHOLE) elsewhere.
    ///
    /// Kubernetes gives no count, so its manifest must set `JOB_COMPLETION_COUNT`.
    pub fn from_env() -> Result<Self> {
        for (index, count) in VARIABLES {
            match (number(index)?, number(count)?) {
                (Some(index), Some(count)) => return Self::new(index, count),
                (None, None) => {}
                _ => {
                    return Err(Error::config(format!("{index} and {count} must be set together")));
                }
            }
        }
        Ok(Self::WHOLE)
    }

    /// This task's index, from zero.
    pub fn index(self) -> u32 {
        self.index
    }

    /// How many tasks there are.
    pub fn count(self) -> u32 {
        self.count
    }

    /// Which of a namespace's `parts` are this task's. They go to the tasks in turn, starting at
    /// one that depends on the namespace, so that namespaces with one part do not all go to the
    /// first.
    pub(super) fn of(self, namespace: &str, parts: usize) -> Vec<usize> {
        let [a, b, c, d, ..] = crate::wire::hash::digest([namespace]);
        let first = u64::from(u32::from_be_bytes([a, b, c, d]));
        let count = u64::from(self.count);
        let is_mine = |part: &usize| (first + *part as u64) % count == u64::from(self.index);
        let mut mine: Vec<_> = (0..parts).filter(is_mine).collect();
        // In this order, parts that run at about the same time lie far apart in the key space.
        mine.sort_by_key(|part| (part / self.count as usize).reverse_bits());
        mine
    }
}

fn number(variable: &str) -> Result<Option<u32>> {
    let Some(text) = std::env::var_os(variable) else { return Ok(None) };
    match text.to_string_lossy().parse() {
        Ok(number) => Ok(Some(number)),
        Err(_) => Err(Error::config(format!("{variable} must be a whole number, not {text:?}"))),
    }
}
