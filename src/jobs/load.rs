//! Stores the entities of a dump.

use std::fmt;
use std::io::{Read, Seek, SeekFrom};
use std::iter::Peekable;
use std::sync::OnceLock;

use futures::StreamExt;
use futures::future::BoxFuture;

use super::bulk::{BulkWriter, Unwritten};
use super::context::JobContext;
use super::window::{DEFAULT_SIZE, ShuffleWindow};
use super::{Change, Job, Summary};
use crate::client::Datastore;
use crate::client::internal::worst_failure;
use crate::dump::{RawEntity, Reader, cannot_read, is_portable};
use crate::error::{Error, ErrorKind, Result};
use crate::model::codec::read::EntityReader;
use crate::model::codec::write::EntityWriter;
use crate::model::entity::{Codec, FieldInfo, Schema};
use crate::model::save::draft::Draft;
use crate::model::{Entity, ValueError, Writable};

/// How many entities are read at a time, and how many bytes of them.
const CHUNK: usize = 1000;
const CHUNK_BYTES: usize = 4 << 20;

/// The work of a [`Job`] that stores a dump; see [`Datastore::load`].
pub struct Load<R> {
    input: R,
    existing: Existing,
}

/// What becomes of an entity whose key is in the dump.
#[derive(Debug, Clone, Copy)]
enum Existing {
    Kept,
    Overwritten,
}

impl Datastore {
    /// A job that stores the entities of a [dump](crate::dump) in this handle's project, database
    /// and namespace. The keys that they hold move with them.
    ///
    /// It reads `input` twice, in the task that awaits it: first to check every [line](Error::line),
    /// so that a bad one stores nothing. An entity whose key is taken stays as it is, and counts as
    /// [`spared`](Summary::spared). So a load that was stopped can be run again.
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
            let Load { mut input, existing } = self.work;
            context.writable()?;
            let start = input.stream_position().map_err(cannot_read)?;
            let entities = check(&context, Reader::new(&mut input)).await?;
            input.seek(SeekFrom::Start(start)).map_err(cannot_read)?;
            context.tracker.expect(Some(entities), 1);
            let loader = Loader { writer: BulkWriter::new(context), existing };
            loader.store_all(&mut Reader::new(input)).await
        })
    }
}

/// Reads the whole dump, and counts the entities that are to be stored.
async fn check(context: &JobContext, mut reader: Reader<impl Read>) -> Result<u64> {
    let mut entities = 0;
    let mut namespace = None::<String>;
    while let Some(entity) = reader.next().transpose()? {
        if !is_portable(entity.key().kind()) {
            continue;
        }
        if namespace.as_deref() != Some(entity.namespace()) {
            let before = namespace.replace(entity.namespace().to_owned());
            if let Some(before) = before.filter(|_| !context.all_namespaces) {
                return Err(reader.at_line(Error::config(format!(
                    "the dump holds the namespaces {before:?} and {:?}, which cannot be loaded \
                     into one: load each into its own",
                    entity.namespace()
                ))));
            }
            destination(context, &entity).map_err(|error| reader.at_line(error))?;
        }
        entities += 1;
        if entities % CHUNK as u64 == 0 {
            tokio::task::yield_now().await;
        }
    }
    Ok(entities)
}

fn destination(context: &JobContext, entity: &RawEntity) -> Result<Datastore> {
    let db = &context.db;
    if context.all_namespaces { db.listed_namespace(entity.namespace()) } else { Ok(db.clone()) }
}

type Entities<'a> = dyn Iterator<Item = Result<RawEntity>> + Send + 'a;

struct Loader {
    writer: BulkWriter,
    existing: Existing,
}

impl Loader {
    async fn store_all(&self, entities: &mut Entities<'_>) -> Result<Summary> {
        let context = &self.writer.context;
        let is_wanted = |it: &Result<RawEntity>| it.iter().all(|it| is_portable(it.key().kind()));
        let mut entities = entities.filter(is_wanted);
        let mut entities = (&mut entities as &mut Entities<'_>).peekable();
        let mut summary = Summary::default();
        while let Some(next) = entities.peek() {
            let db = destination(context, next.as_ref().map_err(Error::clone)?)?;
            self.store_namespace(&db, &mut entities, &mut summary).await?;
        }
        context.tracker.finish();
        Ok(Summary { rows: summary.changed + summary.spared, ..summary })
    }

    /// Stores entities as long as they are for the namespace of `db`.
    async fn store_namespace(
        &self,
        db: &Datastore,
        entities: &mut Peekable<&mut Entities<'_>>,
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
            let errors = Vec::from_iter(failures.into_iter().map(|failure| failure.error));
            let fatal = errors.iter().filter(|error| !is_taken_key(error)).chain(stop.get());
            let stored = summary.changed;
            if let Some(error) =
                worst_failure(fatal, stored, format_args!("the load stopped with {stored} stored"))
            {
                return Err(error);
            }
            if errors.is_empty() {
                return Ok(());
            }
            summary.spared += errors.len() as u64;
        }
    }

    /// The next writes with their sizes. Their IDs are reserved, so that no new entity gets one.
    async fn next_chunk(
        &self,
        db: &Datastore,
        entities: &mut Peekable<&mut Entities<'_>>,
    ) -> Result<Vec<(Change<Verbatim>, usize)>> {
        let context = &self.writer.context;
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

/// A unique value that is taken has the same kind of error, but names its field.
fn is_taken_key(error: &Error) -> bool {
    error.kind() == ErrorKind::AlreadyExists && error.property().is_none()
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
