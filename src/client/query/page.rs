//! Reads a page of a query.

use bytes::Bytes;

use super::Query;
use super::reader::{Reader, decode};
use crate::error::{Error, ErrorKind, Result};
use crate::model::Entity;
use crate::query::token::Position;
use crate::query::{Page, PageToken, Row};
use crate::rpc::call::Call;

const MAX_PAGE: usize = 10_000;

impl<T: Entity, R: Row<Entity = T>> Query<T, R> {
    /// Up to `size` rows (1 to 10,000), from the start or from where an earlier page's
    /// [`next`](Page::next) points.
    ///
    /// It reads one more row than that, to know whether any follows. A row that does not decode
    /// fails the page; [`fallible`](Self::fallible) goes on past it.
    pub async fn page(&self, size: usize, token: Option<&PageToken>) -> Result<Page<R>> {
        let call = self.db.call("page", &self.spec.kind);
        call.end(self.read_page(size, token, &call).await)
    }

    /// The first row, if there is one.
    pub async fn first(&self) -> Result<Option<R>> {
        let call = self.db.call("first", &self.spec.kind);
        let first = async {
            let mut reader = Reader::new::<T>(self.runner(R::select())?, &Position::default())?;
            let rows = reader.next(1, &call).await?;
            rows.first().map(|fetched| decode(fetched, reader.constants(), &self.db)).transpose()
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
        let mut reader = Reader::new::<T>((runner, plan), &position)?;
        let mut items = Vec::new();
        let mut more = false;
        while !more {
            let rows = reader.next(size + 1 - items.len(), call).await?;
            if rows.is_empty() {
                break;
            }
            more = items.len() + rows.len() > size;
            for fetched in rows.into_iter().take(size - items.len()) {
                items.push(decode(&fetched, reader.constants(), &self.db)?);
                for (part, cursor) in fetched.cursors {
                    if cursor.is_empty() {
                        return Err(Error::new(
                            ErrorKind::Internal,
                            "the service sent a row with no cursor",
                        ));
                    }
                    position.cursors.resize(position.cursors.len().max(part + 1), Bytes::new());
                    position.cursors[part] = cursor;
                }
            }
        }
        position.rows = position.rows.saturating_add(items.len() as u64);
        Ok(Page { items, next: more.then(|| PageToken::new(&fingerprint, &position)) })
    }
}
