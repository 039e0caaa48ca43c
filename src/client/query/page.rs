//! Reads a page of a query.

use bytes::Bytes;

use super::Query;
use super::forms::QueryForm;
use super::reader::Reader;
use crate::error::{Error, Result};
use crate::model::Entity;
use crate::query::plan::Select;
use crate::query::token::{Position, TokenSeal};
use crate::query::{Page, PageToken, Row};
use crate::rpc::call::Call;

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
    /// [`next`](Page::next) points.
    ///
    /// It reads one more row than that, to know whether any follows. A row that does not decode
    /// fails the page; [`fallible`](Self::fallible) goes on past it. Where a token could show a
    /// `secret_key`, the client needs a [`page_token_key`](crate::Builder::page_token_key).
    pub async fn page(&self, size: usize, token: Option<&PageToken>) -> Result<Page<R>> {
        let call = self.db.call("page", &self.spec.kind);
        call.end(self.read_page(size, PageFor::Caller, token, &call).await)
    }

    /// A page for a job. It has fewer rows if they are large, and its token is never encrypted.
    pub(crate) async fn bounded_page(
        &self,
        size: usize,
        token: Option<&PageToken>,
    ) -> Result<Page<R>> {
        let call = self.db.call("page", &self.spec.kind);
        call.end(self.read_page(size, PageFor::Job, token, &call).await)
    }

    /// The first row, if there is one.
    pub async fn first(&self) -> Result<Option<R>> {
        let call = self.db.call("first", &self.spec.kind);
        let call = &call;
        let first = |form: QueryForm<'_>| {
            let mut reader = Reader::new(form.runner, form.plan, &Position::default());
            async move {
                let rows = reader.next(1, call).await?;
                rows.first().map(|fetched| fetched.decode(reader.constants(), &self.db)).transpose()
            }
        };
        call.end(self.in_ready_form(R::select(), call, first).await)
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
        let mut position =
            token.map(|token| seal.open(&fingerprint, token)).transpose()?.unwrap_or_default();
        let mut reader = Reader::new(runner, plan, &position);
        if let Some(bytes) = max_bytes {
            reader = reader.within_bytes(bytes);
        }
        let mut items = Vec::new();
        let mut bytes = 0;
        let mut last_entity = Bytes::new();
        let has_room =
            |rows: usize, bytes: usize| rows < size && max_bytes.is_none_or(|most| bytes < most);
        loop {
            let want = if has_room(items.len(), bytes) { size + 1 - items.len() } else { 1 };
            let rows = reader.next(want, call).await?;
            if rows.is_empty() {
                return Ok(Page { items, next: None });
            }
            for fetched in rows {
                if !has_room(items.len(), bytes) {
                    if is_exposed && self.spec.is_at_secret(&last_entity)? {
                        return Err(unencrypted_secret());
                    }
                    return Ok(Page { items, next: Some(seal.seal(&fingerprint, &position)?) });
                }
                items.push(fetched.decode(reader.constants(), &self.db)?);
                bytes += fetched.row.entity.len();
                if !has_room(items.len(), bytes) {
                    last_entity = fetched.row.entity.clone();
                }
                fetched.advance(&mut position)?;
            }
        }
    }
}
