//! The mistakes that must not compile, and what the compiler says of each.
//!
//! After a change of wording or of compiler, review the output of
//! `TRYBUILD=overwrite cargo test --test compile_fail`.

#[test]
fn mistakes_are_explained_at_the_users_token() {
    trybuild::TestCases::new().compile_fail("tests/compile_fail/*.rs");
}
