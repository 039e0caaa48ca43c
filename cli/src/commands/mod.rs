//! Runs each command.

mod delete;
mod get;
mod list;
mod query;
mod status;
mod transfer;

use std::io::Write;

use clap::CommandFactory;
use typed_datastore::Datastore;

use crate::args::{Action, Args, Command, Target};
use crate::failure::Result;
use crate::survey::Survey;
use crate::terminal::Stdout;
use crate::{model, profile};

pub async fn run(Args { command, target }: Args) -> Result {
    match command {
        Command::Completions { shell } => {
            // Through a buffer, since the generator panics if it cannot write.
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Args::command(), "typed-datastore", &mut script);
            Stdout.write_all(&script)?;
        }
        Command::OnDatabase(action) => {
            let db = target.connect().await?;
            let result = act(action, &db, &target).await;
            db.close().await;
            result?;
        }
    }
    Ok(Stdout.flush()?)
}

async fn act(action: Action, writable: &Datastore, target: &Target) -> Result {
    let db = &writable.read_only();
    match action {
        Action::Kinds => list::kinds(db, target).await,
        Action::Namespaces => list::namespaces(db, target).await,
        Action::Get(args) => get::get(db, target, args).await,
        Action::Query(args) => query::query(db, args).await,
        Action::Count(selection) => query::count(db, selection).await,
        Action::Profile { kind, sample } => profile::print(&Survey::of(db, kind, &sample).await?),
        Action::Model { mut kinds, sample } => {
            kinds.sort_unstable();
            kinds.dedup();
            let mut surveys = Vec::new();
            for kind in kinds {
                surveys.push(Survey::of(db, kind, &sample).await?);
            }
            Ok(Stdout.write_all(model::source(&surveys).as_bytes())?)
        }
        Action::Dump(args) => transfer::dump(db, target, args).await,
        Action::Load(args) => transfer::load(writable, target, args).await,
        Action::Delete(args) => delete::delete(writable, target, args).await,
        Action::Indexes { kind } => status::indexes(db, &kind).await,
        Action::Jobs => status::jobs(db).await,
    }
}
