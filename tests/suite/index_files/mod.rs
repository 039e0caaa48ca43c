//! `index.yaml` as the Cloud SDK reads it, and the fewest indexes that serve some queries.

mod fewest;
mod syntax;
