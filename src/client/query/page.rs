//! Reads a page of a query.

use bytes::Bytes;

use super::Query;
use super::forms::QueryForm;
use super::reader::Reader;
use crate::error::{Error, Result};
use crate::model::Entity;
use crate::query::plan::Select;
use crate::query::token::{Position, TokenSeal, Travel, invalid_token};
use crate::query::{Page, PageToken, Row};
use crate::rpc::call::Call;
use crate::rpc::reply::EntityResult;

const MAX_PAGE: usize = 10_000;
/// About the most bytes in a page of a job, which holds one for each of its ranges.
const JOB_PAGE_BYTES: usize = 4 << 20;

/// Whom a page is for.
#[derive(Clone, Copy, PartialEq, Eq)]
enum PageFor {
    /// Its token may leave the program.
    Caller,
    /// Its token goes no further than a checkpoint, which must outlast any key.
    Job,
}

fn unencrypted_secret() -> Error {
    Error::config(
        "a page token of this query would show a secret key: give the builder a `page_token_key`, or use `stream`",
    )
}

impl<T: Entity, R: Row<Entity = T>> Query<T, R> {
    /// Up to `size` rows (1 to 10,000), from the start or from where an earlier page's
    /// [`next`](Page::next) or [`previous`](Page::previous) points.
    ///
    /// It reads one more row than that, to know whether any follows. A row that does not decode
    /// fails the page; [`fallible`](Self::fallible) goes on past it. Where a token could show a
    /// `secret_key`, the client needs a [`page_token_key`](crate::Builder::page_token_key).
    ///
    /// # Errors
    ///
    /// - [`InvalidQuery`](crate::ErrorKind::InvalidQuery) if the size is out of range, or the query
    ///   cannot be run without missing rows.
    /// - [`InvalidPageToken`](crate::ErrorKind::InvalidPageToken) if the token is damaged, or
    ///   belongs to another query or namespace.
    /// - [`MissingIndex`](crate::ErrorKind::MissingIndex) or
    ///   [`IndexNotReady`](crate::ErrorKind::IndexNotReady) if an index is not deployed, or not yet
    ///   built.
    /// - [`Decode`](crate::ErrorKind::Decode) if a row does not fit its type.
    /// - [`Config`](crate::ErrorKind::Config) if the token could show a secret key.
    /// - Those of [any call](crate::Datastore#errors).
    pub async fn page(&self, size: usize, token: Option<&PageToken>) -> Result<Page<R>> {
        let call = self.call("page");
        let page = self.read_page(size, PageFor::Caller, token, &call).await;
        call.end_with_rows(page, |page| page.items.len())
    }

    /// A page for a job. It has fewer rows if they are large, and its token is never encrypted.
    pub(crate) async fn bounded_page(
        &self,
        size: usize,
        token: Option<&PageToken>,
    ) -> Result<Page<R>> {
        let call = self.call("page");
        let page = self.read_page(size, PageFor::Job, token, &call).await;
        call.end_with_rows(page, |page| page.items.len())
    }

    /// The first row, if there is one.
    ///
    /// It fails as [`page`](Self::page) does, except that it has no token.
    pub async fn first(&self) -> Result<Option<R>> {
        let call = self.call("first");
        Ok(call.end_with_rows(self.read_first(1, &call).await, Vec::len)?.pop())
    }

    /// The first `most` rows (up to 10,000), or all if there are fewer.
    ///
    /// Unlike a [`page`](Self::page), it reads no more than those, and does not say whether any follows.
    ///
    /// It fails as [`page`](Self::page) does, except that it has no token.
    pub async fn fetch(&self, most: usize) -> Result<Vec<R>> {
        let call = self.call("fetch");
        call.end_with_rows(self.read_first(most, &call).await, Vec::len)
    }

    async fn read_first(&self, most: usize, call: &Call) -> Result<Vec<R>> {
        if most > MAX_PAGE {
            return Err(Error::invalid_query(format!(
                "`fetch` returns up to {MAX_PAGE} rows, not {most}: for more, use `stream`"
            )));
        }
        let read = |form: QueryForm<'_>| {
            let mut reader = Reader::new(form.runner.limited(), form.plan, &Position::default());
            async move {
                let mut items = Vec::new();
                while items.len() < most && !reader.is_done() {
                    let want = most - items.len();
                    for fetched in reader.next(want, call).await?.iter().take(want) {
                        items.push(fetched.decode(reader.constants(), &self.db)?);
                    }
                }
                Ok(items)
            }
        };
        self.in_ready_form(R::select(), call, read).await
    }

    /// A token with any content that passes this query's check, which is no secret.
    #[cfg(fuzzing)]
    #[doc(hidden)]
    pub fn forge_token(&self, position: &[u8]) -> Result<PageToken> {
        let (_, plan) = self.runner(R::select())?;
        self.db.token_seal().seal_bytes(&plan.fingerprint(self.db.partition()), position.to_vec())
    }

    async fn read_page(
        &self,
        size: usize,
        page_for: PageFor,
        token: Option<&PageToken>,
        call: &Call,
    ) -> Result<Page<R>> {
        if !(1..=MAX_PAGE).contains(&size) {
            return Err(Error::invalid_query(format!(
                "a page has 1 to {MAX_PAGE} rows, not {size}: for more, use `stream`"
            )));
        }
        let read = |form| self.read_form(form, size, page_for, token, call);
        let is_exposed =
            page_for == PageFor::Caller && matches!(self.db.token_seal(), TokenSeal::Checksum);
        let select = match R::select() {
            Select::Keys if is_exposed && self.spec.may_sort_by_secret() => Select::Entities,
            select => select,
        };
        self.in_ready_form(select, call, read).await
    }

    async fn read_form(
        &self,
        QueryForm { runner, plan, .. }: QueryForm<'_>,
        size: usize,
        page_for: PageFor,
        token: Option<&PageToken>,
        call: &Call,
    ) -> Result<Page<R>> {
        let (seal, max_bytes) = match page_for {
            PageFor::Caller => (self.db.token_seal(), None),
            PageFor::Job => (&TokenSeal::Checksum, Some(JOB_PAGE_BYTES)),
        };
        let is_exposed = page_for == PageFor::Caller && matches!(seal, TokenSeal::Checksum);
        if is_exposed && (runner.secret || self.spec.reads_secret_field(&R::select())) {
            return Err(unencrypted_secret());
        }
        let fingerprint = plan.fingerprint(self.db.partition());
        let start =
            token.map(|token| seal.open(&fingerprint, token)).transpose()?.unwrap_or_default();
        let is_reversible = plan.backward.is_some();
        if is_reversible {
            self.db.shared.service.expect_indexes(|| plan.indexes());
        }
        let plan = match start.travel() {
            Travel::Forward => plan,
            Travel::Backward => *plan.backward.ok_or_else(invalid_token)?,
        };
        let parts = plan.parts.len();
        let is_sharded = plan.shards.is_some();
        let mut reader = Reader::new(runner.limited(), plan, &start);
        if let Some(bytes) = max_bytes {
            reader = reader.within_bytes(bytes);
        }
        let ReadPage { mut items, first, end } =
            self.read_rows(reader, start.clone(), size, max_bytes, call).await?;

        let token_at = |position: Position, entity: &[u8]| {
            if is_exposed && self.spec.is_at_secret(entity)? {
                return Err(unencrypted_secret());
            }
            seal.seal(&fingerprint, &position)
        };
        let onward = end.map(|(position, entity)| token_at(position, &entity)).transpose()?;
        let back = match first {
            _ if !is_reversible || start.is_at_start() => None,
            // All the rows lie the other way.
            None => Some(seal.seal(&fingerprint, &start.other_end())?),
            Some(row) if is_sharded => {
                let position = Position { cursors: vec![row.cursor], ..start.other_end() };
                Some(token_at(position, &row.entity)?)
            }
            Some(row) => Some(token_at(start.turned(parts), &row.entity)?),
        };
        Ok(match start.travel() {
            Travel::Forward => Page { items, next: onward, previous: back },
            Travel::Backward => {
                items.reverse();
                Page { items, next: back, previous: onward }
            }
        })
    }

    async fn read_rows(
        &self,
        mut reader: Reader,
        mut position: Position,
        size: usize,
        max_bytes: Option<usize>,
        call: &Call,
    ) -> Result<ReadPage<R>> {
        let mut items = Vec::new();
        let mut bytes = 0;
        let mut first = None;
        let mut last_entity = Bytes::new();
        let has_room =
            |rows: usize, bytes: usize| rows < size && max_bytes.is_none_or(|most| bytes < most);
        loop {
            let want = if has_room(items.len(), bytes) { size + 1 - items.len() } else { 1 };
            let rows = reader.next(want, call).await?;
            if rows.is_empty() {
                return Ok(ReadPage { items, first, end: None });
            }
            for fetched in rows {
                if !has_room(items.len(), bytes) {
                    return Ok(ReadPage { items, first, end: Some((position, last_entity)) });
                }
                items.push(fetched.decode(reader.constants(), &self.db)?);
                bytes += fetched.row.entity.len();
                first.get_or_insert_with(|| fetched.row.clone());
                if !has_room(items.len(), bytes) {
                    last_entity = fetched.row.entity.clone();
                }
                fetched.advance(&mut position)?;
            }
        }
    }
}

/// The rows of a page, in the order in which they were read.
struct ReadPage<R> {
    items: Vec<R>,
    first: Option<EntityResult>,
    /// The position after the last row, and its entity, if another row follows.
    end: Option<(Position, Bytes)>,
}
