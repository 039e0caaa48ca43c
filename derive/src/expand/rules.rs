//! Has the compiler apply the library's rules, each reported at the token that it is about.

use proc_macro2::{Span, TokenStream};
use quote::{format_ident, quote, quote_spanned};
use syn::spanned::Spanned;

use crate::model::{Model, Role, Shape, StoredName};

/// A constant expression that fails the build with the message of `check`.
pub fn assert(span: Span, check: TokenStream) -> TokenStream {
    quote_spanned! {span=>
        if let ::core::result::Result::Err(__rule) = #check { ::core::panic!("{}", __rule) }
    }
}

pub fn form_of(ty: &TokenStream) -> TokenStream {
    quote_spanned!(ty.span()=> <#ty as __td::Property>::FORM)
}

pub fn of_type(span: Span, rule: &str, ty: &TokenStream) -> TokenStream {
    let rule = format_ident!("{rule}");
    let form = form_of(ty);
    assert(span, quote!(__td::rules::#rule(#form)))
}

fn of_name(rule: &str, StoredName { text, legacy }: &StoredName) -> TokenStream {
    let rule = format_ident!("{}{rule}", if *legacy { "legacy_" } else { "" });
    assert(text.span(), quote!(__td::names::#rule(#text)))
}

pub fn of_model(model: &Model) -> Vec<TokenStream> {
    let mut rules = Vec::new();
    if model.role == Role::Entity {
        rules.push(of_name("kind", &model.kind));
    }
    if let Some(text) = model.tag.clone() {
        rules.push(of_name("property", &StoredName { text, legacy: false }));
    }
    for field in model.fields() {
        let ty = &field.ty;
        rules.push(of_type(ty.span(), "storable", ty));
        if model.shape == Shape::Newtype {
            continue;
        }
        rules.push(of_name("property", &field.name));
        let aliases = field.aliases.iter().cloned();
        rules.extend(aliases.map(|text| of_name("property", &StoredName { text, legacy: true })));
        match &field.index {
            Some(index) if index.has_companion() => rules.push(of_type(index.span, "sharded", ty)),
            Some(index) if !index.unsharded && !model.shared => {
                rules.push(of_type(index.span, "plain_index", ty));
            }
            _ => {}
        }
        if let Some(index) = &field.index
            && let Some(scope) = model.scope_of(field)
        {
            rules.push(of_type(index.scope.span(), "scope", &scope.ty));
        }
        if let Some(unique) = &field.unique {
            rules.push(of_type(unique.span, "unique", ty));
            rules.extend(unique.ignore_case.map(|span| of_type(span, "ignore_case", ty)));
            let scope = unique.scope.iter().filter_map(|it| Some((it.span(), model.field(it)?)));
            rules.extend(scope.map(|(span, field)| of_type(span, "unique", &field.ty)));
        }
        let times = [field.created, field.updated, field.expires.map(|(span, _)| span)];
        rules.extend(times.into_iter().flatten().map(|span| of_type(span, "time", ty)));
        if let Some(span) = field.dotted {
            rules.push(of_type(span, "dotted", ty));
        }
        if model.shared {
            rules.push(of_type(ty.span(), "shared", ty));
        }
    }
    rules
}
