//! Emits what lets a newtype's handle do what that of its field could.

use proc_macro2::TokenStream;
use quote::quote;
use syn::parse_quote;

use super::ImplTarget;

pub fn markers(target: &ImplTarget) -> Option<TokenStream> {
    let inner = &target.fields.first()?.ty;
    let ty = &target.ty;
    // Without the `for`, a bound that does not hold would be an error, and not just no impl.
    let implement = |marker: TokenStream, bound: TokenStream, mut generics: syn::Generics, body| {
        generics.make_where_clause().predicates.push(parse_quote!(for<'__a> #inner: #bound));
        let (parameters, _, bounds) = generics.split_for_impl();
        quote! {
            #[automatically_derived]
            #[diagnostic::do_not_recommend]
            #[allow(private_bounds, unused_lifetimes)]
            impl #parameters #marker for #ty #bounds { #body }
        }
    };
    let plain = [quote!(__td::Arithmetic), quote!(__td::Text)]
        .map(|marker| implement(marker.clone(), marker, target.generics.clone(), quote!()));
    // The sum is a parameter, since an associated type could not name a private field type.
    let mut generics = target.generics.clone();
    generics.params.push(parse_quote!(__S: __td::Property));
    let number = implement(
        quote!(__td::Number),
        quote!(__td::Number<Sum = __S>),
        generics,
        quote!(
            type Sum = __S;
        ),
    );
    Some(quote!(#(#plain)* #number))
}
