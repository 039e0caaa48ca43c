//! Emits the type that `fields()` returns.

use proc_macro2::TokenStream;
use quote::{format_ident, quote};
use syn::{Ident, parse_quote};

use super::ImplTarget;
use crate::model::{Field, Role, Variant, method_name};

pub fn expand(target: &ImplTarget) -> TokenStream {
    let model = target.model;
    let ty = &target.ty;
    let visibility = &model.input.vis;
    let fields = target.fields.iter().map(|field| handle(target, field));
    let variants =
        model.variants.iter().enumerate().filter_map(|(at, it)| variant_filters(target, it, at));
    let has_key = model.role == Role::Entity && target.fields.iter().all(|it| it.ident != "key");
    let key = has_key.then(|| quote! {
        /// The entity's key.
        #visibility fn key(&self) -> __td::Field<__E, __td::Key<__E>, __td::Indexed> { __td::Field::key() }
    });
    // A sharded index is not written inside another entity, so a model has no handles there.
    let nested = (model.role == Role::Property).then(|| target.implement(quote!(__td::Nested for), quote! {
        type Fields<__E> = __Fields<__E, Self>;

        fn fields<__E>(__prefix: __td::Prefix) -> Self::Fields<__E> { __Fields(__prefix, __td::PhantomData) }
    }));
    // Only a model's own handles have a path that is known when compiling.
    let (prefix, copy) = match model.role {
        Role::Entity => (
            quote!(&'static __td::Prefix),
            quote! {
                impl<E, T> ::core::marker::Copy for __Fields<E, T> {}

                impl<E, T> ::core::clone::Clone for __Fields<E, T> {
                    fn clone(&self) -> Self { *self }
                }
            },
        ),
        _ => (
            quote!(__td::Prefix),
            quote! {
                impl<E, T> ::core::clone::Clone for __Fields<E, T> {
                    fn clone(&self) -> Self { Self(::core::clone::Clone::clone(&self.0), self.1) }
                }
            },
        ),
    };
    let mut generics = target.generics.clone();
    generics.params.push(parse_quote!(__E: __td::Entity));
    let (parameters, _, bounds) = generics.split_for_impl();
    quote! {
        /// The handles of a type's fields.
        #[derive(::core::fmt::Debug)]
        #visibility struct __Fields<E, T>(#prefix, __td::PhantomData<fn() -> (E, T)>);

        #copy

        impl #parameters __Fields<__E, #ty> #bounds { #(#fields)* #(#variants)* #key }

        #nested
    }
}

fn handle(target: &ImplTarget, field: &Field) -> TokenStream {
    let Field { ident, visibility, ty, .. } = field;
    let scope = target.model.scope_of(field).map(|scope| &scope.ty);
    let index = match (&field.index, scope) {
        (None, _) => quote!(Unindexed),
        (Some(index), Some(scope)) if index.shards.is_none() => quote!(Scoped<#scope>),
        (Some(_), Some(scope)) => quote!(ShardedAndScoped<#scope>),
        (Some(index), None) if index.shards.is_some() => quote!(Sharded),
        (Some(_), None) => quote!(Indexed),
    };
    let info = target.info(field);

    // Escaped, since a name with line breaks could hold a doctest.
    let doc = format!("The property `{}`.", field.property().escape_debug());
    quote! {
        #[doc = #doc]
        #visibility fn #ident(&self) -> __td::Field<__E, #ty, __td::#index> {
            self.0.field(#info)
        }
    }
}

fn variant_filters(target: &ImplTarget, variant: &Variant, position: usize) -> Option<TokenStream> {
    let ident = variant.ident.as_ref()?;
    let visibility = &target.model.input.vis;
    let tag = target.tag_info();
    // A name that is taken gets a suffix. Fields come first, and then the plain filters.
    let is_field = |name: &Ident| target.fields.iter().any(|field| field.ident == *name);
    let mut variants = target.model.variants.iter().filter_map(|it| it.ident.as_ref());
    let mut is = method_name("is_", ident);
    if is_field(&is) {
        is = format_ident!("{is}_variant");
    }
    let mut is_not = method_name("is_not_", ident);
    if is_field(&is_not) || variants.any(|other| method_name("is_", other) == is_not) {
        is_not = format_ident!("{is_not}_negated");
    }
    Some(quote! {
        /// Matches this variant.
        #visibility fn #is(&self) -> __td::Filter<__E> { self.0.is_variant(#tag, __VARIANTS, #position) }

        /// Matches every other variant, and `None`.
        #visibility fn #is_not(&self) -> __td::Filter<__E> { self.0.is_not_variant(#tag, __VARIANTS, #position) }
    })
}
