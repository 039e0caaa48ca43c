//! A stable share of users.

use std::fmt::Display;

use crate::error::{Error, Result};
use crate::wire::hash;

pub(super) const BUCKETS: u64 = 1_000_000;

/// A uniform choice of some percent of all users, the same in every process and release.
///
/// Raising the percentage only ever adds users. Cohorts with different salts are independent.
///
/// ```
/// use typed_datastore::scale::Cohort;
///
/// let early = Cohort::new("new-orders", 10)?;
/// let later = Cohort::new("new-orders", 25)?;
/// assert!((0..1000).all(|user| !early.contains(user) || later.contains(user)));
/// # Ok::<(), typed_datastore::Error>(())
/// ```
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Cohort {
    salt: String,
    buckets: u64,
}

impl Cohort {
    /// It fails unless `percent` is from 0 to 100. That is rounded to four decimal places.
    pub fn new(salt: impl Into<String>, percent: impl Into<f64>) -> Result<Self> {
        let percent = percent.into();
        if !(0.0..=100.0).contains(&percent) {
            let message = format!("a cohort holds from 0 to 100 percent of users, not {percent}");
            return Err(Error::config(message));
        }
        Ok(Self { salt: salt.into(), buckets: (percent * (BUCKETS / 100) as f64).round() as u64 })
    }

    /// Whether this user is in it. The ID counts as text, so `7` and `"7"` are one user.
    pub fn contains(&self, id: impl Display) -> bool {
        bucket("cohort", &self.salt, &id.to_string()) < self.buckets
    }

    /// The percentage of users that it holds.
    pub fn percent(&self) -> f64 {
        self.buckets as f64 / (BUCKETS / 100) as f64
    }
}

pub(super) fn bucket(purpose: &str, salt: &str, id: &str) -> u64 {
    let [a, b, c, d, e, f, g, h, ..] = hash::digest([purpose, salt, id]);
    u64::from_be_bytes([a, b, c, d, e, f, g, h]) % BUCKETS
}
