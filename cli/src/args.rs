//! The command line. The comments here are the text of `--help`.

use std::num::{NonZeroU32, NonZeroU64, NonZeroUsize};
use std::path::PathBuf;
use std::time::SystemTime;

use clap::{Parser, Subcommand};
use typed_datastore::{Key, Kind, Record};

use crate::filter::{Condition, SortOrder};
use crate::{key_path, show};

const EXAMPLES: &str = "\
Examples:
  typed-datastore --file shop.jsonl kinds
  typed-datastore --project my-project get Customer/ada
  typed-datastore --project my-project model Customer Order > src/models.rs
  typed-datastore --project my-project dump --output shop.jsonl
  typed-datastore --project test --emulator localhost:8081 load shop.jsonl

Exit status:
  0  Done                        5  The credentials are missing or refused
  1  Any other failure           6  The service is out of reach
  2  A wrong argument            7  The query needs an index
  3  No such entity or kind      8  Some writes were made, or may have been
  4  A bad dump                  9  A delete was not confirmed";

/// Shows what is in Firestore in Datastore mode, writes Rust models for it, and dumps and loads it
#[derive(Parser)]
#[command(name = "typed-datastore", version, after_help = EXAMPLES)]
pub struct Args {
    #[command(subcommand)]
    pub command: Command,
    #[command(flatten)]
    pub target: Target,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Database")]
pub struct Target {
    /// The project [default: the one that Google's clients would use]
    #[arg(long, short, global = true, value_name = "ID")]
    pub project: Option<String>,
    /// A named database [default: the default one]
    #[arg(long, short, global = true, value_name = "ID")]
    pub database: Option<String>,
    /// A namespace, of which '' is the default one
    #[arg(long, short, global = true, value_name = "NAME")]
    pub namespace: Option<String>,
    /// One of Google's emulators [default: $DATASTORE_EMULATOR_HOST]
    #[arg(long, global = true, value_name = "HOST:PORT")]
    pub emulator: Option<String>,
    /// The Redis in which Python's NDB caches entities, so that writes keep that cache right
    #[arg(long, global = true, value_name = "URL")]
    #[arg(env = "TYPED_DATASTORE_NDB_CACHE", hide_env_values = true)]
    pub ndb_cache: Option<String>,
    /// A PEM certificate to trust for a rediss:// cache
    #[arg(long, global = true, value_name = "FILE")]
    pub ndb_cache_certificate: Option<PathBuf>,
    /// Work on a copy of this dump in memory. The file never changes
    #[arg(long, short, global = true, value_name = "DUMP")]
    #[arg(conflicts_with_all = ["project", "database", "emulator"])]
    pub file: Option<PathBuf>,
}

#[derive(Subcommand)]
pub enum Command {
    #[command(flatten)]
    OnDatabase(Action),
    /// Print a script that completes these commands in a shell
    #[command(after_help = "Example:\n  source <(typed-datastore completions bash)")]
    Completions { shell: clap_complete::Shell },
}

#[derive(Subcommand)]
pub enum Action {
    /// List the kinds in the namespace
    #[command(after_help = "Example:\n  typed-datastore kinds --namespace acme")]
    Kinds,
    /// List the namespaces
    #[command(after_help = "Example:\n  typed-datastore namespaces --project my-project")]
    Namespaces,
    /// Show one entity, with its types and index flags
    #[command(after_help = r#"Examples:
  typed-datastore get Customer/ada/Order/7
  typed-datastore get 'Customer/"7"'          # a name, where 7 would be an ID
  typed-datastore get agRzaG9wchELEghDdXN0b21lciIDYWRhDA"#)]
    Get(Get),
    /// Show the entities of a kind that pass some filters
    #[command(after_help = "Examples:
  typed-datastore query Order --where 'total>=20' --order total:desc --limit 5
  typed-datastore query Order --ancestor Customer/ada --json")]
    Query(Query),
    /// Count the entities of a kind that pass some filters
    #[command(after_help = "Example:\n  typed-datastore count Order --where status=open")]
    Count(Selection),
    /// Describe a kind's properties, and flag what goes against the best practices
    #[command(after_help = "Example:\n  typed-datastore profile Customer --sample 5000")]
    Profile {
        #[arg(value_parser = kind)]
        kind: Kind,
        #[command(flatten)]
        sample: Sample,
    },
    /// Write Rust models for some kinds
    #[command(
        after_help = "Example:\n  typed-datastore model Customer Order --all > src/models.rs"
    )]
    Model {
        #[arg(value_parser = kind, required = true, value_name = "KIND")]
        kinds: Vec<Kind>,
        #[command(flatten)]
        sample: Sample,
    },
    /// Write one snapshot of some kinds, or of all, as JSON lines
    #[command(after_help = "Examples:
  typed-datastore dump Customer Order --output shop.jsonl
  typed-datastore dump --namespace acme | gzip > acme.jsonl.gz")]
    Dump(Dump),
    /// Store the entities of a dump
    ///
    /// Each goes to the namespace that it came from, or to the one that --namespace names. The whole
    /// dump is checked before anything is written, and a load that was stopped can be run again.
    #[command(after_help = "Examples:
  typed-datastore load shop.jsonl --project staging
  gunzip < acme.jsonl.gz | typed-datastore load - --namespace acme-copy --overwrite")]
    Load(Load),
    /// Delete the entities of a kind, or of a whole namespace
    #[command(after_help = "Examples:
  typed-datastore delete Session
  typed-datastore delete --namespace acme --all-kinds --yes")]
    Delete(Delete),
    /// Show the indexes that a kind's catalog lists, each with its state and its next step
    #[command(after_help = "Example:\n  typed-datastore indexes Task")]
    Indexes {
        #[arg(value_parser = kind)]
        kind: Kind,
    },
    /// Show the namespace's jobs and how far they have come
    #[command(after_help = "Example:\n  typed-datastore jobs --project my-project")]
    Jobs,
}

#[derive(clap::Args)]
pub struct Get {
    /// A path, or a key string of this library, App Engine, NDB, Go or Java
    #[arg(value_parser = key_path::parse)]
    pub key: Key<Record>,
    /// Print it as a line of a dump
    #[arg(long)]
    pub json: bool,
}

#[derive(clap::Args)]
pub struct Selection {
    #[arg(value_parser = kind)]
    pub kind: Kind,
    /// A property, one of = != < <= > >=, and a value. It can be repeated
    ///
    /// The value is null, true, false, a number, a time such as 2024-05-31T17:30:00Z, a key such as
    /// key:Customer/ada, or else a string. Put a string in double quotes if it looks like another
    /// type. A number finds both integers and doubles, unless it is written as int:7 or double:7.
    #[arg(long = "where", short = 'w', value_name = "FILTER")]
    pub conditions: Vec<Condition>,
    /// Only the entities at or below this key
    #[arg(long, value_parser = key_path::parse, value_name = "KEY")]
    pub ancestor: Option<Key<Record>>,
}

#[derive(clap::Args)]
pub struct Query {
    #[command(flatten)]
    pub selection: Selection,
    /// Sort by a property. It can be repeated
    #[arg(long = "order", value_name = "PROPERTY[:desc]")]
    pub orders: Vec<SortOrder>,
    /// The most rows [default: 50 in a table, and all as JSON]
    #[arg(long, short, value_name = "ROWS")]
    pub limit: Option<NonZeroU64>,
    /// Print whole entities, as the lines of a dump
    #[arg(long)]
    pub json: bool,
}

#[derive(clap::Args)]
pub struct Sample {
    /// How many entities to read, from all over the kind
    #[arg(long = "sample", default_value = "1000", value_name = "ENTITIES")]
    pub size: NonZeroUsize,
    /// Read every entity
    #[arg(long, conflicts_with = "size")]
    pub all: bool,
}

#[derive(clap::Args)]
pub struct Dump {
    /// The kinds [default: all]
    #[arg(value_parser = kind, value_name = "KIND")]
    pub kinds: Vec<Kind>,
    /// Write to this file, which appears only once the dump is whole [default: standard output]
    #[arg(long, short, value_name = "FILE")]
    pub output: Option<PathBuf>,
    /// Take every namespace
    #[arg(long, conflicts_with = "namespace")]
    pub all_namespaces: bool,
    /// Read the data as it was at this time, such as 2024-05-31T17:30:00Z [default: now]
    #[arg(long, value_parser = show::parse_time, value_name = "TIME")]
    pub at: Option<SystemTime>,
    #[command(flatten)]
    pub pace: Pace,
}

#[derive(clap::Args)]
pub struct Load {
    /// A dump or hand-written fixtures, or - for standard input
    #[arg(value_name = "DUMP")]
    pub input: PathBuf,
    /// Replace the entities that exist already, which otherwise stay as they are
    #[arg(long)]
    pub overwrite: bool,
    #[command(flatten)]
    pub pace: Pace,
}

#[derive(clap::Args)]
pub struct Delete {
    #[arg(value_parser = kind, required_unless_present = "all_kinds")]
    pub kind: Option<Kind>,
    /// Delete everything in the namespace that --namespace names
    #[arg(long, conflicts_with = "kind")]
    pub all_kinds: bool,
    /// Do not ask first
    #[arg(long, short)]
    pub yes: bool,
    #[command(flatten)]
    pub pace: Pace,
}

#[derive(clap::Args)]
pub struct Pace {
    /// The most entities a second. On Google Cloud a job starts at 500, and adds half every 5 minutes
    #[arg(long, value_name = "ENTITIES")]
    pub max_rate: Option<NonZeroU32>,
    /// Go at full speed from the start, which is safe only where nothing else needs the data
    #[arg(long, conflicts_with = "max_rate")]
    pub no_ramp: bool,
}

fn kind(name: &str) -> typed_datastore::Result<Kind> {
    Kind::legacy(name)
}
