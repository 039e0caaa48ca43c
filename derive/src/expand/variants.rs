//! Emits what the library knows of an enum's variants.

use proc_macro2::TokenStream;
use quote::quote;

use super::{ImplTarget, optional};
use crate::model::{Field, Shape, Variant};

/// The constant `__VARIANTS`, which the other impls refer to.
pub fn expand(target: &ImplTarget) -> TokenStream {
    let model = target.model;
    if matches!(model.shape, Shape::Struct | Shape::Newtype) {
        return TokenStream::new();
    }
    let ty = &model.input.ident;
    let names = model.variants.iter().map(|variant| &variant.name);
    let fallback = model.variants.iter().position(|variant| variant.fallback.is_some());
    let can_be_cast = model.shape != Shape::Tagged && fallback.is_none() && !target.is_generic();
    let ranks = model.variants.iter().zip(0i64..).map(|(Variant { ident, .. }, position)| {
        if can_be_cast { quote!(#ty::#ident {} as i64) } else { quote!(#position) }
    });
    let fallback = optional(fallback.map(|position| quote!(#position)));
    quote! {
        const __VARIANTS: &__td::Variants =
            &__td::Variants { names: &[#(#names),*], ranks: &[#(#ranks),*], fallback: #fallback };
    }
}

/// The `FieldInfo` of the tag, which every variant but the fallback has.
pub fn tag_info(target: &ImplTarget) -> Option<TokenStream> {
    let tag = plain_tag(target)?;
    Some(match only_in_those(target, |variant| variant.fallback.is_none()) {
        Some(only_in) => quote!(#tag.only_in(#only_in)),
        None => tag,
    })
}

/// The `OnlyIn` of a field that some variants lack.
pub fn only_in(target: &ImplTarget, field: &Field) -> Option<TokenStream> {
    only_in_those(target, |variant| variant.stored().any(|it| it.property() == field.property()))
}

fn only_in_those(target: &ImplTarget, has_it: impl Fn(&Variant) -> bool) -> Option<TokenStream> {
    let variants = &target.model.variants;
    let tag = plain_tag(target).filter(|_| !variants.iter().all(&has_it))?;
    let owners = (0..variants.len()).filter(|at| has_it(&variants[*at]));
    Some(
        quote!(__td::OnlyIn { tag: const { &#tag }, variants: __VARIANTS, owners: &[#(#owners),*] }),
    )
}

fn plain_tag(target: &ImplTarget) -> Option<TokenStream> {
    let name = target.model.tag.as_ref()?;
    let constructor =
        if target.model.polymodel.is_some() { quote!(class_list) } else { quote!(tag) };
    Some(quote!(__td::FieldInfo::#constructor(#name)))
}
