//! One task's part of a job that runs on many machines.

use crate::error::{Error, Result};

/// The variables that give a task's index, the count and the execution: Cloud Run's, then those for
/// Kubernetes.
const VARIABLES: [(&str, &str, &str); 2] = [
    ("CLOUD_RUN_TASK_INDEX", "CLOUD_RUN_TASK_COUNT", "CLOUD_RUN_EXECUTION"),
    ("JOB_COMPLETION_INDEX", "JOB_COMPLETION_COUNT", "JOB_EXECUTION"),
];

/// Which of a job's tasks this process is; see [`Job::share`](super::Job::share).
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Share {
    index: u32,
    count: u32,
    /// A digest of the execution's ID.
    execution: Option<[u8; 32]>,
}

impl Share {
    /// The only task.
    pub const WHOLE: Self = Self { index: 0, count: 1, execution: None };

    /// Task `index`, from zero, of `count`.
    ///
    /// It fails with [`Config`](crate::ErrorKind::Config) unless `index` is below `count`.
    pub fn new(index: u32, count: u32) -> Result<Self> {
        if index >= count {
            return Err(Error::config(format!(
                "there is no task {index} of {count}: they count from 0"
            )));
        }
        Ok(Self { index, count, execution: None })
    }

    /// Says which execution of the fleet this task belongs to, by an ID that all its tasks have and
    /// no other execution does. Once that has finished the job, a late task of it does nothing.
    #[must_use]
    pub fn in_execution(self, id: &str) -> Self {
        Self { execution: Some(crate::wire::hash::digest([id])), ..self }
    }

    /// This task of a Cloud Run Job or a Kubernetes Indexed Job, and [`WHOLE`](Self::WHOLE) elsewhere.
    ///
    /// Kubernetes gives no count and no [execution](Self::in_execution), so its manifest must set
    /// `JOB_COMPLETION_COUNT`, and should set `JOB_EXECUTION`.
    ///
    /// It fails with [`Config`](crate::ErrorKind::Config) if only one of the index and the count is
    /// set, or they make no share.
    pub fn from_env() -> Result<Self> {
        for (index, count, execution) in VARIABLES {
            match (number(index)?, number(count)?) {
                (Some(index), Some(count)) => {
                    let share = Self::new(index, count)?;
                    let id = std::env::var_os(execution).filter(|id| !id.is_empty());
                    return Ok(id.map_or(share, |id| share.in_execution(&id.to_string_lossy())));
                }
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

    pub(super) fn execution(self) -> Option<String> {
        self.execution.map(hex::encode)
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
