//! Emits the impls for a checked model.

mod codec;
mod entity;
mod handles;
mod newtype;
pub mod rules;
mod variants;

use proc_macro_crate::{FoundCrate, crate_name};
use proc_macro2::TokenStream;
use quote::{format_ident, quote};
use syn::{Generics, parse_quote};

use crate::model::{Field, Model, Role, Shape};

/// Gives `items` the library's hidden module as `__td`, whatever the caller named the crate.
pub fn with_library(items: TokenStream) -> TokenStream {
    let library = match crate_name("typed-datastore") {
        Ok(FoundCrate::Name(name)) => format_ident!("{name}"),
        _ => format_ident!("typed_datastore"),
    };
    quote! {
        #[allow(dead_code, unreachable_pub, private_interfaces, clippy::all, clippy::pedantic, clippy::nursery)]
        const _: () = {
            use ::#library::__private as __td;
            #items
        };
    }
}

pub fn model(model: &Model) -> TokenStream {
    let target = ImplTarget::new(model);
    let mut items = vec![variants::expand(&target), codec::property(&target)];
    if matches!(model.shape, Shape::Struct | Shape::Tagged) {
        items.extend([codec::fields(&target), handles::expand(&target)]);
    }
    if model.shape == Shape::Newtype {
        items.extend(newtype::markers(&target));
    }
    items.extend(target.fields.iter().filter_map(|field| Some(field.with.as_ref()?.expand())));
    if model.role == Role::Entity {
        items.push(entity::expand(&target));
    }
    if !target.is_generic() {
        let rules = rules::of_model(model);
        items.push(quote!(#(const _: () = #rules;)*));
    }
    with_library(quote!(#(#items)*))
}

/// The type that the impls are for.
struct ImplTarget<'a> {
    model: &'a Model<'a>,
    ty: TokenStream,
    /// With the bounds that the impls need.
    generics: Generics,
    fields: Vec<&'a Field>,
}

impl<'a> ImplTarget<'a> {
    fn new(model: &'a Model<'a>) -> Self {
        let name = &model.input.ident;
        let (_, arguments, _) = model.input.generics.split_for_impl();
        let mut generics = model.input.generics.clone();
        for parameter in generics.type_params_mut() {
            parameter.bounds.push(parse_quote!(__td::Property));
            if model.role == Role::Entity {
                parameter.bounds.push(parse_quote!(__td::ThreadSafe));
            }
        }
        Self { model, ty: quote!(#name #arguments), generics, fields: model.fields() }
    }

    fn is_generic(&self) -> bool {
        !self.generics.params.is_empty()
    }

    /// An impl block. `of` is `Trait for`, or empty for an inherent impl.
    fn implement(&self, of: TokenStream, body: TokenStream) -> TokenStream {
        let ty = &self.ty;
        let (parameters, _, bounds) = self.generics.split_for_impl();
        let derived = (!of.is_empty()).then(|| quote!(#[automatically_derived]));
        quote!(#derived impl #parameters #of #ty #bounds { #body })
    }

    /// Where a field is in `FIELDS`.
    fn position(&self, field: &Field) -> usize {
        self.fields
            .iter()
            .position(|known| known.property() == field.property())
            .unwrap_or_default()
    }

    fn info(&self, field: &Field) -> TokenStream {
        self.info_at(self.position(field))
    }

    /// The tag comes after the fields.
    fn tag_info(&self) -> TokenStream {
        self.info_at(self.fields.len())
    }

    fn info_at(&self, position: usize) -> TokenStream {
        let ty = &self.ty;
        quote!(const { &<#ty as __td::Codec>::FIELDS[#position] })
    }
}

fn optional(value: Option<TokenStream>) -> TokenStream {
    value.map_or(quote!(__td::None), |value| quote!(__td::Some(#value)))
}

/// The path of a variant, or of the struct itself.
fn path_of(variant: &crate::model::Variant) -> TokenStream {
    variant.ident.as_ref().map_or(quote!(Self), |ident| quote!(Self::#ident))
}
