//! The mistakes that must not compile, and what the compiler says of each.
//!
//! After a change of wording or of compiler, review the output of
//! `TRYBUILD=overwrite cargo test --test compile_fail`.

#[test]
#[cfg_attr(
    any(feature = "serde", feature = "chrono", feature = "jiff", feature = "time"),
    ignore = "the compiler's hints list impls, which these features add to"
)]
fn mistakes_are_explained_at_the_users_token() {
    trybuild::TestCases::new().compile_fail("tests/compile_fail/*.rs");
}
