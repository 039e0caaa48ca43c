//! The body of `key!`.

use proc_macro2::{TokenStream, TokenTree};
use quote::{quote, quote_spanned};
use syn::parse::{Parse, ParseStream};
use syn::spanned::Spanned;
use syn::{Expr, ExprLit, ExprUnary, Lit, Token, Type};

use crate::expand::rules::assert;

syn::custom_keyword!(parent);

pub struct Input {
    library: TokenTree,
    model: Type,
    id: Expr,
    parent: Option<Expr>,
}

impl Parse for Input {
    fn parse(input: ParseStream) -> syn::Result<Self> {
        let library = input.parse()?;
        let model = input.parse()?;
        input.parse::<Token![,]>()?;
        let mut parsed = Self { library, model, id: input.parse()?, parent: None };
        if input.parse::<Option<Token![,]>>()?.is_some() && !input.is_empty() {
            input.parse::<parent>()?;
            input.parse::<Token![=]>()?;
            parsed.parent = Some(input.parse()?);
            input.parse::<Option<Token![,]>>()?;
        }
        Ok(parsed)
    }
}

pub fn expand(Input { library, model, id, parent }: Input) -> syn::Result<TokenStream> {
    let private = quote!(#library::__private);
    let (check, id_value) = match literal(&id) {
        Some(Lit::Str(_)) => (quote!(key_name), quote!(#private::named(#id))),
        Some(Lit::Int(_)) => (quote!(id), quote!(#private::numbered(#id))),
        _ => {
            let message = "`key!` takes a literal: for a value known at run time, use \
                           `Key::from_name` or `Key::from_id`";
            return Err(syn::Error::new_spanned(id, message));
        }
    };
    let check = assert(id.span(), quote!(#private::names::#check(#id)));
    let key = match parent {
        Some(parent) => {
            quote_spanned!(model.span()=> (#parent).child::<#model>(#id_value))
        }
        None => quote_spanned!(model.span()=> #private::root_key::<#model>(#id_value)),
    };
    Ok(quote!({ const _: () = #check; #key }))
}

fn literal(id: &Expr) -> Option<&Lit> {
    match id {
        Expr::Lit(ExprLit { lit, .. }) => Some(lit),
        Expr::Unary(ExprUnary { expr, .. }) => literal(expr),
        Expr::Group(group) => literal(&group.expr),
        _ => None,
    }
}
