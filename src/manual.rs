//! Has `cargo test` compile and run the code in the manual.

macro_rules! pages {
    ($($module:ident: $path:literal,)*) => {$(
        #[doc = include_str!($path)]
        mod $module {}
    )*};
}

pages! {
    indexes: "../docs/indexes.md",
    testing: "../docs/testing.md",
}
