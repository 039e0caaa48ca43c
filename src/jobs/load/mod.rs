//! Stores the entities of a dump.

mod contents;
mod pieces;
mod swaps;

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::io::{Read, Seek, SeekFrom};
use std::iter::Peekable;
use std::sync::OnceLock;

use futures::StreamExt;
use futures::future::{BoxFuture, try_join_all};

use self::contents::{Contents, Namespace};
use self::swaps::Waiting;
use super::bulk::{BulkWriter, Unwritten};
use super::context::JobContext;
use super::window::{DEFAULT_SIZE, ShuffleWindow};
use super::{Change, Failure, Job, Summary};
use crate::client::Datastore;
use crate::client::internal::worst_failure;
use crate::dump::{RawEntity, Reader, cannot_read, is_portable};
use crate::error::{Error, Result};
use crate::model::codec::read::EntityReader;
use crate::model::codec::write::EntityWriter;
use crate::model::entity::{Codec, FieldInfo, Schema};
use crate::model::save::draft::Draft;
use crate::model::{Entity, Key, Kind, Record, ValueError, Writable};

/// How many entities are read at a time, and how many bytes of them.
const CHUNK: usize = 1000;
const CHUNK_BYTES: usize = 4 << 20;

/// The work of a [`Job`] that stores a dump; see [`Datastore::load`].
pub struct Load<R> {
    input: R,
    existing: Existing,
}

/// What becomes of an entity whose key is in the dump.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Existing {
    Kept,
    Overwritten,
}

impl Datastore {
    /// A job that stores the entities of a [dump](crate::dump) in this handle's project, database
    /// and namespace. The keys that they hold move with them.
    ///
    /// It reads `input` more than once, in the task that awaits it: first to check every
    /// [line](Error::line), so that a bad one stores nothing. An entity whose key is taken stays as it
    /// is, and counts as [`spared`](Summary::spared). So a load that was stopped can be run again.
    ///
    /// A counter or a replica is stored or spared whole. A load that could hide the entities of a
    /// [migration](Self::migration) is refused with [`Config`](crate::ErrorKind::Config).
    ///
    /// ```
    /// # use typed_datastore::Datastore;
    /// # #[tokio::main] async fn main() -> typed_datastore::Result<()> {
    /// # let db = Datastore::in_memory();
    /// let fixtures = r#"{"key": {"path": [{"kind": "Task", "name": "milk"}]}}"#;
    /// assert_eq!(db.load(std::io::Cursor::new(fixtures)).await?.changed, 1);
    /// # Ok(()) }
    /// ```
    pub fn load<R: Read + Seek + Send + 'static>(&self, input: R) -> Job<Load<R>> {
        let work = Load { input, existing: Existing::Kept };
        Job { context: JobContext::new(&self.exactly_once()), work }
    }

    /// A handle on a new [embedded engine](crate::memory) that holds the entities of the dump or the
    /// fixtures at `path`, each in the namespace that it names. The file is only read.
    #[cfg(feature = "memory")]
    pub async fn in_memory_from(path: impl AsRef<std::path::Path>) -> Result<Self> {
        let path = path.as_ref();
        let in_file = |error: Error| error.context(path.display());
        let file = std::fs::File::open(path).map_err(cannot_read).map_err(in_file)?;
        let engine = crate::memory::Engine::new();
        let loader = engine.datastore();
        loader.load(file).all_namespaces().overwrite().await.map_err(in_file)?;
        // That deletes its receipts.
        loader.close().await;
        Ok(engine.datastore())
    }
}

impl<R> Job<Load<R>> {
    /// Replaces the entities whose keys are taken.
    pub fn overwrite(mut self) -> Self {
        self.work.existing = Existing::Overwritten;
        self
    }

    /// Stores each entity in the namespace that its key names, and not in the handle's. Without
    /// this, a dump of several namespaces is refused.
    pub fn all_namespaces(mut self) -> Self {
        self.context.all_namespaces = true;
        self
    }
}

impl<R: Read + Seek + Send + 'static> IntoFuture for Job<Load<R>> {
    type Output = Result<Summary>;
    type IntoFuture = BoxFuture<'static, Self::Output>;

    fn into_future(self) -> Self::IntoFuture {
        Box::pin(async move {
            let context = self.context.started()?;
            let Load { input, existing } = self.work;
            context.writable()?;
            let loader = Loader { writer: BulkWriter::new(context), existing };
            loader.load(&mut Input::new(input)?).await
        })
    }
}

/// A dump that can be read again and again.
struct Input<R> {
    file: R,
    start: u64,
}

impl<R: Read + Seek> Input<R> {
    fn new(mut file: R) -> Result<Self> {
        Ok(Self { start: file.stream_position().map_err(cannot_read)?, file })
    }

    fn reader(&mut self) -> Result<Reader<&mut R>> {
        self.file.seek(SeekFrom::Start(self.start)).map_err(cannot_read)?;
        Ok(Reader::new(&mut self.file))
    }

    /// Visits each entity that is to be stored, and gives an error its line.
    async fn for_each(&mut self, mut visit: impl FnMut(RawEntity) -> Result<()>) -> Result<()> {
        let mut reader = self.reader()?;
        while let Some(entity) = reader.next().transpose()? {
            if is_portable(entity.key().kind()) {
                visit(entity).map_err(|error| reader.at_line(error))?;
            }
            tokio::task::coop::consume_budget().await;
        }
        Ok(())
    }
}

/// Where the entities of a dump's namespace go.
fn destination(context: &JobContext, namespace: &str) -> Result<Datastore> {
    let db = &context.db;
    if context.all_namespaces { db.listed_namespace(namespace) } else { Ok(db.clone()) }
}

impl Summary {
    /// Ends a load that has come so far, if there are any errors.
    fn stop_at(&self, errors: impl AsRef<[Error]>) -> Result<()> {
        let stored = self.changed;
        let counts = format_args!("the load stopped with {stored} stored");
        worst_failure(errors.as_ref().iter(), stored, counts).map_or(Ok(()), Err)
    }
}

type Entities<'a> = dyn Iterator<Item = Result<RawEntity>> + Send + 'a;

struct Loader {
    writer: BulkWriter,
    existing: Existing,
}

impl Loader {
    fn context(&self) -> &JobContext {
        &self.writer.context
    }

    async fn load(&self, input: &mut Input<impl Read + Seek + Send>) -> Result<Summary> {
        let context = self.context();
        let contents = Contents::check(context, input).await?;
        let namespaces = Vec::from_iter(&contents.namespaces);
        for namespaces in namespaces.chunks(context.parallel) {
            let checks = namespaces.iter().map(|(name, it)| self.check_phases(name, it));
            try_join_all(Vec::from_iter(checks)).await?;
        }
        context.tracker.expect(Some(contents.entities), 1);
        let mut summary = Summary::default();
        // A migration's phase is among these, and must be there before its entities are.
        self.store_values(input, contents.piece_bytes, &mut summary).await?;
        self.store_entities(&mut input.reader()?, &mut summary).await?;
        context.tracker.finish();
        let kinds =
            BTreeSet::from_iter(contents.namespaces.values().flat_map(|it| it.kinds.keys()));
        let kinds = kinds.into_iter().cloned().map(Kind).collect();
        Ok(Summary { rows: summary.changed + summary.spared, kinds, ..summary })
    }

    async fn check_phases(&self, name: &str, dumped: &Namespace) -> Result<()> {
        let db = destination(self.context(), name)?;
        let has_kind = |kind: &str| dumped.kinds.contains_key(kind);
        let fit = self.context().with_retries(|| dumped.phases.require_fit(&db, has_kind)).await;
        let checked = fit.and_then(|()| match self.existing {
            Existing::Kept => dumped.phases.require_no_moves(),
            Existing::Overwritten => Ok(()),
        });
        checked.map_err(|error| match db.namespace_name() {
            "" => error,
            name => error.context(format_args!("in the namespace {name:?}")),
        })
    }

    /// Stores all but the pieces of counters and replicas.
    async fn store_entities(&self, all: &mut Entities<'_>, summary: &mut Summary) -> Result<()> {
        let is_wanted =
            |key: &Key<Record>| is_portable(key.kind()) && pieces::value_of(key).is_none();
        let mut entities = all.filter(|it| it.iter().all(|it| is_wanted(it.key())));
        let mut entities = (&mut entities as &mut Entities<'_>).peekable();
        let mut waiting = BTreeMap::<String, Waiting>::new();
        while let Some(next) = entities.peek() {
            let namespace = next.as_ref().map_err(Error::clone)?.namespace().to_owned();
            let db = destination(self.context(), &namespace)?;
            let waiting = waiting.entry(namespace).or_default();
            self.store_namespace(&db, &mut entities, waiting, summary).await?;
        }
        for (namespace, waiting) in waiting {
            self.store_waiting(&namespace, waiting, summary).await?;
        }
        Ok(())
    }

    /// Stores entities as long as they are for the namespace of `db`.
    async fn store_namespace(
        &self,
        db: &Datastore,
        entities: &mut Peekable<&mut Entities<'_>>,
        waiting: &mut Waiting,
        summary: &mut Summary,
    ) -> Result<()> {
        let stop = &OnceLock::new();
        let chunks = futures::stream::unfold(entities, |entities| async move {
            let chunk =
                self.next_chunk(db, entities).await.map_err(|error| stop.set(error)).ok()?;
            (!chunk.is_empty()).then(|| (futures::stream::iter(chunk), entities))
        });
        let mut input = Unwritten::new(ShuffleWindow::new(chunks.flatten().boxed(), DEFAULT_SIZE));
        loop {
            let (stored, failures) = self.writer.write_until_failure(db, &mut input).await;
            summary.changed += stored;
            let is_done = failures.is_empty();
            let mut errors = Vec::new();
            for Failure { change, error } in failures {
                match change {
                    Change::Put(key, value) if error.is_taken_value() => {
                        waiting.insert(key.raw.local(), value);
                    }
                    _ if error.is_taken_key() => summary.spared += 1,
                    _ => errors.push(error),
                }
            }
            errors.extend(stop.get().cloned());
            summary.stop_at(errors)?;
            if is_done {
                return Ok(());
            }
        }
    }

    /// The next writes with their sizes. Their IDs are reserved, so that no new entity gets one.
    async fn next_chunk(
        &self,
        db: &Datastore,
        entities: &mut Peekable<&mut Entities<'_>>,
    ) -> Result<Vec<(Change<Verbatim>, usize)>> {
        let context = self.context();
        let is_here =
            |it: &RawEntity| !context.all_namespaces || it.namespace() == db.namespace_name();
        let mut chunk = Vec::new();
        let mut bytes = 0;
        while chunk.len() < CHUNK
            && bytes < CHUNK_BYTES
            && let Some(entity) = entities.next_if(|it| it.iter().all(is_here))
        {
            let (key, properties) = entity?.moved_to(db.partition())?;
            let size = key.raw.path().len() + properties.len() + 128;
            let change = match self.existing {
                Existing::Kept => Change::Insert { key: key.cast()?, value: Verbatim(properties) },
                Existing::Overwritten => Change::Put(key.cast()?, Verbatim(properties)),
            };
            chunk.push((change, size));
            bytes += size;
        }
        let keys = chunk.iter().map(|(change, _)| change.key());
        let numbered = Vec::from_iter(keys.filter(|key| key.id().is_some_and(|id| id > 0)));
        context.with_retries(|| db.reserve_ids(&numbered)).await?;
        Ok(chunk)
    }
}

/// Encoded properties. They are written as a `Record` is, and so keep the kind's indexes.
struct Verbatim(Vec<u8>);

impl Codec for Verbatim {
    const FIELDS: &'static [FieldInfo] = &[];

    fn write_fields(&self, out: &mut EntityWriter<'_>) -> Result<(), ValueError> {
        out.encoded(&self.0);
        Ok(())
    }

    fn read_fields(entity: EntityReader<'_>) -> Result<Self, ValueError> {
        Ok(Self(entity.encoded().to_vec()))
    }
}

impl Entity for Verbatim {
    const KIND: &'static str = "";
    const SCHEMA: Schema<Self> = Schema::PLAIN;

    type Fields = ();

    fn fields() {}
}

impl Writable for Verbatim {
    type Entity = Self;

    fn draft(&self) -> Draft<'_, Self> {
        Draft::bare(self)
    }
}

impl<R> fmt::Debug for Load<R> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Load").field("existing", &self.existing).finish_non_exhaustive()
    }
}
