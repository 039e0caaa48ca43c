//! `derive(Projection)`.

use proc_macro2::TokenStream;
use quote::{ToTokens, quote, quote_spanned};
use syn::spanned::Spanned;
use syn::{Data, DataStruct, DeriveInput, Fields, TypePath};

use crate::attributes::{Errors, each_option, has_value};
use crate::expand::{rules, with_library};

pub fn expand(input: &DeriveInput) -> syn::Result<TokenStream> {
    let name = &input.ident;
    let fields = match &input.data {
        Data::Struct(DataStruct { fields: Fields::Named(fields), .. })
            if input.generics.params.is_empty() =>
        {
            fields
        }
        _ => {
            let message = "a projection is a struct with named fields and no generics";
            return Err(syn::Error::new(name.span(), message));
        }
    };
    let mut errors = Errors::default();
    let mut model = None::<TypePath>;
    each_option(&input.attrs, &["of"], &mut errors, |_, meta| {
        model = Some(meta.value()?.parse()?);
        Ok(())
    });
    if model.is_none() {
        errors.at(name.span(), "say which model this reads, as in `#[datastore(of = Task)]`");
    }
    let mut checks = Vec::new();
    let mut properties = Vec::new();
    let mut values = Vec::new();
    for field in &fields.named {
        let ident = &field.ident;
        let ty = field.ty.to_token_stream();
        let mut is_key = false;
        let mut has_module = false;
        each_option(&field.attrs, &["key", "with"], &mut errors, |option, meta| {
            match option {
                "key" => is_key = true,
                _ if has_value(meta) => {
                    return Err(
                        meta.error("a projection uses the model's module: write only `with`")
                    );
                }
                _ => has_module = true,
            }
            Ok(())
        });
        if is_key {
            values.push(quote_spanned!(ty.span()=> #ident: ::core::clone::Clone::clone(__key)));
            continue;
        }
        let handle = quote_spanned!(ident.span()=> <#model as __td::Entity>::fields().#ident());
        properties.push(quote_spanned!(ident.span()=> __td::projected(#handle)));
        if has_module {
            values.push(
                quote_spanned!(ty.span()=> #ident: __td::read_projected_with(#handle, __entity)?),
            );
            continue;
        }
        checks.push(rules::of_type(ty.span(), "projected", &ty));
        values.push(quote_spanned!(ty.span()=> #ident: __td::read_projected::<_, #ty, _>(#handle, __entity)?));
    }
    errors.finish()?;
    Ok(with_library(quote! {
        #(const _: () = #checks;)*

        #[automatically_derived]
        impl __td::Projection for #name {
            type Entity = #model;

            fn properties() -> __td::Vec<&'static __td::FieldInfo> { [#(#properties),*].to_vec() }

            fn read(__key: &__td::Key<#model>, __entity: __td::EntityReader<'_>) -> __td::ValueResult<Self> {
                __td::Ok(Self { #(#values),* })
            }
        }
    }))
}
