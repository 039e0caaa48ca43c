//! Reads a page of a query.

use super::Query;
use super::reader::Reader;
use crate::error::{Error, Result};
use crate::model::Entity;
use crate::query::token::Position;
use crate::query::{Page, PageToken, Row};
use crate::rpc::call::Call;

const MAX_PAGE: usize = 10_000;
/// About the most bytes in a page of a job, which holds one for each of its ranges.
const JOB_PAGE_BYTES: usize = 4 << 20;

impl<T: Entity, R: Row<Entity = T>> Query<T, R> {
    /// Up to `size` rows (1 to 10,000), from the start or from where an earlier page's
    /// [`next`](Page::next) points.
    ///
    /// It reads one more row than that, to know whether any follows. A row that does not decode
    /// fails the page; [`fallible`](Self::fallible) goes on past it.
    pub async fn page(&self, size: usize, token: Option<&PageToken>) -> Result<Page<R>> {
        let call = self.db.call("page", &self.spec.kind);
        call.end(self.read_page(size, None, token, &call).await)
    }

    /// Like [`page`](Self::page), but it has fewer rows if they are large.
    pub(crate) async fn bounded_page(
        &self,
        size: usize,
        token: Option<&PageToken>,
    ) -> Result<Page<R>> {
        let call = self.db.call("page", &self.spec.kind);
        call.end(self.read_page(size, Some(JOB_PAGE_BYTES), token, &call).await)
    }

    /// The first row, if there is one.
    pub async fn first(&self) -> Result<Option<R>> {
        let call = self.db.call("first", &self.spec.kind);
        let first = async {
            let mut reader = Reader::new::<T>(self.runner(R::select())?, &Position::default());
            let rows = reader.next(1, &call).await?;
            rows.first().map(|fetched| fetched.decode(reader.constants(), &self.db)).transpose()
        };
        call.end(first.await)
    }

    /// A token with any content that passes this query's check, which is no secret.
    #[cfg(fuzzing)]
    #[doc(hidden)]
    pub fn forge_token(&self, position: &[u8]) -> Result<PageToken> {
        let (_, plan) = self.runner(R::select())?;
        Ok(PageToken::sealed(&plan.fingerprint(self.db.partition()), position.to_vec()))
    }

    async fn read_page(
        &self,
        size: usize,
        max_bytes: Option<usize>,
        token: Option<&PageToken>,
        call: &Call,
    ) -> Result<Page<R>> {
        if !(1..=MAX_PAGE).contains(&size) {
            return Err(Error::invalid_query(format!(
                "a page has 1 to {MAX_PAGE} rows, not {size}: for more, use `stream`"
            )));
        }
        let (runner, plan) = self.runner(R::select())?;
        let fingerprint = plan.fingerprint(self.db.partition());
        let mut position =
            token.map(|token| token.open(&fingerprint)).transpose()?.unwrap_or_default();
        let mut reader = Reader::new::<T>((runner, plan), &position);
        if let Some(bytes) = max_bytes {
            reader = reader.within_bytes(bytes);
        }
        let mut items = Vec::new();
        let mut bytes = 0;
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
                    return Ok(Page { items, next: Some(PageToken::new(&fingerprint, &position)) });
                }
                items.push(fetched.decode(reader.constants(), &self.db)?);
                bytes += fetched.row.entity.len();
                fetched.advance(&mut position)?;
            }
        }
    }
}
