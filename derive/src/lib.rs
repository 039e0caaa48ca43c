//! The macros of `typed-datastore`. Use them through that crate, which documents them.
//!
//! Attributes are parsed into a `model::Model`, checked by `check`, and turned by `expand` into
//! thin impls whose logic lives in the library.

mod attributes;
mod check;
mod expand;
mod key;
mod model;
mod projection;
mod with;

use model::{Model, Role};
use proc_macro::TokenStream;
use syn::{DeriveInput, parse_macro_input};

/// Makes a struct or an enum a model.
#[proc_macro_derive(Entity, attributes(datastore))]
pub fn derive_entity(input: TokenStream) -> TokenStream {
    derive_model(parse_macro_input!(input), Role::Entity)
}

/// Makes a struct, a newtype or an enum a field type.
#[proc_macro_derive(Property, attributes(datastore))]
pub fn derive_property(input: TokenStream) -> TokenStream {
    derive_model(parse_macro_input!(input), Role::Property)
}

/// Makes a struct the row of a query that reads only some indexed fields of a model.
#[proc_macro_derive(Projection, attributes(datastore))]
pub fn derive_projection(input: TokenStream) -> TokenStream {
    finish(projection::expand(&parse_macro_input!(input)))
}

#[doc(hidden)]
#[proc_macro]
pub fn checked_key(input: TokenStream) -> TokenStream {
    finish(syn::parse(input).and_then(key::expand))
}

fn derive_model(input: DeriveInput, role: Role) -> TokenStream {
    let mut errors = attributes::Errors::default();
    let model = Model::parse(&input, role, &mut errors);
    check::model(&model, &mut errors);
    finish(errors.finish().map(|()| expand::model(&model)))
}

fn finish(expansion: syn::Result<proc_macro2::TokenStream>) -> TokenStream {
    expansion.unwrap_or_else(syn::Error::into_compile_error).into()
}
