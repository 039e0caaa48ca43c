//! The command-line tool of `typed-datastore`, built on the library's public API alone.

mod args;
mod commands;
mod connect;
mod failure;
mod filter;
mod key_path;
mod model;
mod profile;
mod progress;
mod show;
mod survey;
mod terminal;

use std::process::ExitCode;

use clap::Parser;

#[tokio::main(flavor = "current_thread")]
async fn main() -> ExitCode {
    match commands::run(args::Args::parse()).await {
        Ok(()) => ExitCode::SUCCESS,
        Err(failure) => failure.report(),
    }
}
