//! Progress bars, on standard error and only if that is a terminal.

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use typed_datastore::jobs::Job;
use typed_datastore::scale::Ramp;

use crate::args::Pace;
use crate::failure::Result;

const OPEN_ENDED: &str = "{prefix} {human_pos} entities, {elapsed}";
const COUNTED: &str = "{prefix} {wide_bar} {human_pos}/{human_len}, {eta} left";

/// A bar that is cleared when it is dropped.
pub fn bar(doing: &'static str) -> ProgressBar {
    let bar = ProgressBar::no_length().with_style(style(OPEN_ENDED));
    bar.with_prefix(doing).with_finish(ProgressFinish::AndClear)
}

fn style(template: &str) -> ProgressStyle {
    ProgressStyle::with_template(template).unwrap_or_else(|_| ProgressStyle::default_bar())
}

/// Runs a job under a bar.
pub async fn run<W>(doing: &'static str, job: Job<W>) -> <Job<W> as IntoFuture>::Output
where
    Job<W>: IntoFuture,
{
    let bar = bar(doing);
    let mut changes = job.progress();
    let draw = async {
        while let Some(now) = changes.next().await {
            if let Some(total) = now.total {
                if bar.length().is_none() {
                    bar.set_style(style(COUNTED));
                }
                bar.set_length(total);
            }
            bar.set_position(now.done);
        }
    };
    tokio::join!(job.into_future(), draw).0
}

impl Pace {
    pub fn apply<W>(&self, job: Job<W>) -> Result<Job<W>> {
        Ok(match self.max_rate {
            Some(most) => job.ramp(Ramp::new().up_to(most.get())?),
            None if self.no_ramp => job.without_ramp(),
            None => job,
        })
    }
}
