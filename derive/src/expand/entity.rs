//! Emits what makes a type a model.

use proc_macro2::TokenStream;
use quote::{quote, quote_spanned};
use syn::spanned::Spanned;

use super::{ImplTarget, optional, path_of};
use crate::model::Field;

pub fn expand(target: &ImplTarget) -> TokenStream {
    let model = target.model;
    let ty = &target.ty;
    let kind = &model.kind.text;
    let schema = schema(target);
    let entity = target.implement(
        quote!(__td::Entity for),
        quote! {
            const KIND: &'static str = #kind;
            const SCHEMA: __td::Schema<Self> = #schema;

            type Fields = __Fields<Self, Self>;

            fn fields() -> Self::Fields { __Fields(const { &__td::Prefix::root::<Self>() }, __td::PhantomData) }
        },
    );
    let visibility = &model.input.vis;
    let inherent = target.implement(quote!(), quote! {
        /// A handle for each field, to filter and sort by.
        #visibility fn fields() -> <Self as __td::Entity>::Fields { <Self as __td::Entity>::fields() }
    });
    let root = is_root(target).then(|| target.implement(quote!(__td::Root for), quote!()));
    let parents =
        model.parents.iter().map(|it| target.implement(quote!(__td::ChildOf<#it> for), quote!()));
    let writable = (!model.shared).then(|| {
        target.implement(
            quote!(__td::Writable for),
            quote! {
                type Entity = #ty;

                fn draft(&self) -> __td::Draft<'_, Self> { __td::Draft::bare(self) }
            },
        )
    });
    let secret = model.secret.then(|| quote!(__td::inventory::submit!(__td::SecretKind(#kind));));
    quote!(#entity #inherent #root #(#parents)* #writable #secret)
}

/// A model that can be its own parent is a root too, since the top of its tree has no parent.
fn is_root(target: &ImplTarget) -> bool {
    let parents = &target.model.parents;
    parents.is_empty() || parents.iter().any(|parent| is_self(target, parent))
}

fn is_self(target: &ImplTarget, parent: &TokenStream) -> bool {
    syn::parse2::<syn::Path>(parent.clone()).is_ok_and(|path| {
        path.segments.len() == 1 && path.segments[0].ident == target.model.input.ident
    })
}

fn schema(target: &ImplTarget) -> TokenStream {
    let model = target.model;
    let shared = model.shared;
    let secret = model.secret;
    let is_root = is_root(target);
    let all_parents = &model.parents;
    let parents = model.parents.iter().filter(|parent| !is_self(target, parent));
    let companions = target.fields.iter().flat_map(|field| companions(target, field));
    let uniques = target.fields.iter().filter_map(|field| unique(target, field));
    let expiring = target.fields.iter().find(|field| field.expires.is_some());
    let expires = optional(expiring.map(|field| target.info(field)));
    let variant_expires = optional(expiring.and_then(|_| variant_expires(target)));
    let validate =
        optional(model.validate.as_ref().map(
            |validate| quote!(|__value| #validate(__value).map_err(::core::convert::Into::into)),
        ));
    let after_read = optional(model.after_read.clone());
    let before_write = optional(model.before_write.clone());
    let has_skipped = model.variants.iter().flat_map(|it| &it.fields).any(|field| field.skip);
    let clone =
        optional(model.before_write.as_ref().filter(|_| has_skipped).map(
            |hook| quote_spanned!(hook.span()=> <Self as ::core::clone::Clone>::clone(__value)),
        ));
    let restamp = optional(restamp(target));
    let swap_skipped = optional(swap_skipped(target));
    quote! {
        __td::Schema {
            shared: #shared,
            secret: #secret #(|| <#parents as __td::Entity>::SCHEMA.secret)*,
            is_root: #is_root,
            parents: &[#(__td::is_path_of::<#all_parents>),*],
            companions: &[#(#companions),*],
            uniques: &[#(#uniques),*],
            expires: #expires,
            variant_expires: #variant_expires,
            validate: #validate,
            after_read: #after_read,
            before_write: #before_write,
            clone: |__value| #clone,
            restamp: #restamp,
            swap_skipped: #swap_skipped,
        }
    }
}

fn variant_expires(target: &ImplTarget) -> Option<TokenStream> {
    let variants = &target.model.variants;
    let tag = target.model.tag.is_some().then(|| target.tag_info())?;

    let expiring =
        (0..variants.len()).filter(|&at| variants[at].stored().any(|it| it.expires.is_some()));
    Some(quote!(
        |__entity| ::core::matches!(__entity.tag(#tag, __VARIANTS), __td::Ok(#(#expiring)|*))
    ))
}

fn companions(target: &ImplTarget, field: &Field) -> impl Iterator<Item = TokenStream> {
    let shards = field.index.as_ref().and_then(|index| index.shards);
    let scope = target.model.scope_of(field).map(|scope| &scope.name.text);
    let kinds = [
        shards.map(|count| quote!(Shards(#count))),
        scope.map(|scope| quote!(Scope(#scope))),
        field.expires.and_then(|(_, shards)| shards).map(|count| quote!(Expiry(#count))),
    ];
    let name = &field.name.text;
    kinds
        .into_iter()
        .flatten()
        .map(move |kind| quote!(__td::Companion { field: #name, kind: __td::CompanionKind::#kind }))
}

fn unique(target: &ImplTarget, field: &Field) -> Option<TokenStream> {
    let unique = field.unique.as_ref()?;
    let name = &field.name.text;
    let scope = unique.scope.iter().filter_map(|it| Some(&target.model.field(it)?.name.text));
    let ignores_case = unique.ignore_case.is_some();
    Some(
        quote!(__td::UniqueField { field: #name, scope: &[#(#scope),*], ignores_case: #ignores_case }),
    )
}

fn swap_skipped(target: &ImplTarget) -> Option<TokenStream> {
    let mut swaps = Vec::new();
    for variant in &target.model.variants {
        let path = path_of(variant);
        for Field { member, .. } in variant.fields.iter().filter(|field| field.skip) {
            swaps.push(quote! {
                #[allow(irrefutable_let_patterns)]
                if let (#path { #member: __a, .. }, #path { #member: __b, .. }) = (&mut *__one, &mut *__other) {
                    ::core::mem::swap(__a, __b);
                }
            });
        }
    }
    (!swaps.is_empty()).then(|| quote!(|__one, __other| { #(#swaps)* }))
}

fn restamp(target: &ImplTarget) -> Option<TokenStream> {
    let mut copies = Vec::new();
    for variant in &target.model.variants {
        for field in variant.stored().filter(|field| field.created.or(field.updated).is_some()) {
            let path = path_of(variant);
            let member = &field.member;
            let info = target.info(field);
            let ty = &field.ty;
            let refresh =
                if field.with.is_some() { quote!(refresh_with::<#ty>) } else { quote!(refresh) };
            copies.push(quote! {
                #[allow(irrefutable_let_patterns)]
                if let #path { #member: __time, .. } = __value {
                    __entity.#refresh(#info, __time);
                }
            });
        }
    }
    (!copies.is_empty()).then(|| quote!(|__value, __entity| { #(#copies)* }))
}
