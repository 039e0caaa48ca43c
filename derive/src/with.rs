//! `#[datastore(with = module)]`, for a field of another crate's type.

use proc_macro2::TokenStream;
use quote::{ToTokens, format_ident, quote, quote_spanned};
use syn::spanned::Spanned;
use syn::{GenericArgument, Ident, PathArguments, Type};

/// A module, and the type that it stores.
pub struct With {
    pub module: TokenStream,
    /// The field's type, less any `Option` and `Vec` around it.
    stored: TokenStream,
    /// The type that stands for the module in the library's generics.
    marker: Ident,
}

impl With {
    /// Also returns the type that the field's handle has, in which the stored type is wrapped.
    pub fn new(
        module: TokenStream,
        field: &Ident,
        ty: &TokenStream,
    ) -> syn::Result<(Self, TokenStream)> {
        let mut stored: &Type = &syn::parse2(ty.clone())?;
        let mut containers = Vec::new();
        while let Some((container, inner)) = split_container(stored) {
            containers.push(container);
            stored = inner;
        }
        let marker = format_ident!("__With_{field}");
        let wrapped = containers.iter().rev().fold(
            quote_spanned!(ty.span()=> __td::With<#stored, #marker>),
            |inner, container| quote!(__td::#container<#inner>),
        );
        Ok((Self { module, stored: stored.to_token_stream(), marker }, wrapped))
    }

    pub fn expand(&self) -> TokenStream {
        let Self { module, stored, marker } = self;
        quote_spanned! {module.span()=>
            #[allow(non_camel_case_types, missing_docs, missing_debug_implementations)]
            pub enum #marker {}

            impl __td::Conversion<#stored> for #marker {
                const FORM: __td::Form = #module::FORM;

                fn write(__value: &#stored, __out: __td::ValueWriter<'_>) -> __td::ValueResult<()> {
                    #module::write(__value, __out)
                }

                fn read(__value: __td::ValueReader<'_>) -> __td::ValueResult<#stored> {
                    #module::read(__value)
                }
            }
        }
    }
}

/// An `Option` or a `Vec`, and what it holds. A `Vec<u8>` is one value.
fn split_container(ty: &Type) -> Option<(&Ident, &Type)> {
    let path = match ty {
        Type::Group(group) => return split_container(&group.elem),
        Type::Path(ty) => &ty.path,
        _ => return None,
    };
    let last = path.segments.last()?;
    let PathArguments::AngleBracketed(arguments) = &last.arguments else { return None };
    let GenericArgument::Type(inner) = arguments.args.first()? else { return None };
    let is_list = last.ident == "Vec" && inner.to_token_stream().to_string() != "u8";
    (is_list || last.ident == "Option").then_some((&last.ident, inner))
}
