//! Emits the reading and writing.

use proc_macro2::TokenStream;
use quote::{format_ident, quote, quote_spanned};
use syn::LitByteStr;
use syn::spanned::Spanned;

use super::{ImplTarget, optional, path_of, rules, variants};
use crate::model::{Field, Shape, Variant};

/// `impl Property`, by which the type is a field of another.
pub fn property(target: &ImplTarget) -> TokenStream {
    let model = target.model;
    let mut missing = TokenStream::new();
    let (form, write, read) = match (model.shape, target.fields.first()) {
        (Shape::Newtype, Some(Field { ty, .. })) => {
            let inner = quote_spanned!(ty.span()=> <#ty as __td::Property>);
            missing = quote!(fn missing() -> __td::Option<Self> { #inner::missing().map(Self) });
            (
                rules::form_of(ty),
                quote!(#inner::write(&self.0, __out)),
                quote!(#inner::read(__value).map(Self)),
            )
        }
        (Shape::Names, _) => {
            let writes = model.variants.iter().map(|variant| {
                let path = path_of(variant);
                let name = &variant.name;
                match variant.fallback {
                    Some(_) => quote!(#path(__name) => <__td::String as __td::Property>::write(__name, __out),),
                    None => quote!(#path {} => __out.text(#name),),
                }
            });
            let values = model.variants.iter().map(|variant| {
                let path = path_of(variant);
                match variant.fallback {
                    Some(_) => quote!(#path(<__td::String as __td::Property>::read(__value)?)),
                    None => quote!(#path {}),
                }
            });
            let chosen = choose(quote!(__VARIANTS.by_name(__value)?), values);
            (
                quote!(__td::Form::of_names(__VARIANTS)),
                quote!(match self { #(#writes)* }),
                quote!(__td::Ok(#chosen)),
            )
        }
        (Shape::Integer, _) => {
            let paths: Vec<_> = model.variants.iter().map(path_of).collect();
            let positions = 0..paths.len();
            let rank = quote!(__VARIANTS.ranks[match self { #(#paths {} => #positions,)* }]);
            let chosen = choose(
                quote!(__VARIANTS.by_rank(__value)?),
                paths.iter().map(|path| quote!(#path {})),
            );
            (
                rules::form_of(&quote!(i64)),
                quote!(__td::Property::write(&#rank, __out)),
                quote!(__td::Ok(#chosen)),
            )
        }
        _ => {
            let form = if model.shared { quote!(SHARED_STRUCT) } else { quote!(STRUCT) };
            let form = quote!(__td::Form::#form.with_fields(|| <Self as __td::Codec>::FIELDS));
            match &model.tag {
                Some(tag) => (
                    quote!(#form.with_tag(#tag)),
                    quote!(__out.embedded(self)),
                    quote!(__value.tagged(#tag)),
                ),
                None => (form, quote!(__out.embedded(self)), quote!(__value.embedded())),
            }
        }
    };
    target.implement(
        quote!(__td::Property for),
        quote! {
            const FORM: __td::Form = #form;

            fn write(&self, __out: __td::ValueWriter<'_>) -> __td::ValueResult<()> { #write }

            fn read(__value: __td::ValueReader<'_>) -> __td::ValueResult<Self> { #read }

            #missing
        },
    )
}

/// `impl Codec`, by which the type is a set of properties.
pub fn fields(target: &ImplTarget) -> TokenStream {
    let model = target.model;
    let infos =
        target.fields.iter().map(|field| info(target, field)).chain(variants::tag_info(target));
    // A generic type's rules can only be applied once its parameters are known.
    let rules = if target.is_generic() { rules::of_model(model) } else { Vec::new() };
    let writes = model.variants.iter().map(|variant| write_variant(target, variant));
    let places = target.fields.iter().enumerate().flat_map(|(position, field)| {
        let names = [&field.name.text].into_iter().chain(&field.aliases).zip(0u8..);
        names.map(move |(name, age)| {
            let name = LitByteStr::new(name.value().as_bytes(), name.span());
            quote!(#name => __td::Some((#position, #age)),)
        })
    });
    let count = target.fields.len();
    let tag = target.tag_info();
    let variant = match model.shape {
        Shape::Tagged => quote!(__entity.tag(#tag, __VARIANTS)?),
        _ => quote!(0),
    };
    let read = choose(variant, model.variants.iter().map(|variant| read_variant(target, variant)));
    target.implement(quote!(__td::Codec for), quote! {
        const FIELDS: &'static [__td::FieldInfo] = { #(#rules;)* &[#(#infos),*] };

        fn write_fields(&self, __out: &mut __td::EntityWriter<'_>) -> __td::ValueResult<()> {
            match self { #(#writes)* }
            __td::Ok(())
        }

        fn read_fields(__entity: __td::EntityReader<'_>) -> __td::ValueResult<Self> {
            let mut __found = [__td::None; #count];
            __entity.locate(&mut __found, |__name| match __name { #(#places)* _ => __td::None })?;
            __td::Ok(#read)
        }
    })
}

/// A `match` on `position` that evaluates to the choice at that position.
fn choose(
    position: TokenStream,
    choices: impl ExactSizeIterator<Item = TokenStream>,
) -> TokenStream {
    let last = choices.len().saturating_sub(1);
    let arms = choices.enumerate().map(|(at, choice)| {
        if at == last { quote!(_ => #choice,) } else { quote!(#at => #choice,) }
    });
    quote!(match #position { #(#arms)* })
}

fn info(target: &ImplTarget, field: &Field) -> TokenStream {
    let index = match &field.index {
        Some(index) if !index.has_companion() => quote!(Yes),
        None if field.unindexed.is_none() => quote!(Unspecified),
        _ => quote!(No),
    };
    let created = field.created.map(|_| quote!(__td::Stamp::Created));
    let stamp = optional(created.or(field.updated.map(|_| quote!(__td::Stamp::Updated))));
    let name = &field.name.text;
    let aliases = &field.aliases;
    let dotted = field.dotted.is_some();
    let form = rules::form_of(&field.ty);
    let ty = &field.ty;
    let default = default_of(field)
        .map(|default| quote!(|| { let __default: #ty = #default(); __td::recast(&__default) }));
    let default = optional(default);
    let only_in = optional(variants::only_in(target, field));
    quote! {
        __td::FieldInfo {
            name: #name,
            aliases: &[#(#aliases),*],
            form: #form,
            index: __td::Index::#index,
            stamp: #stamp,
            dotted: #dotted,
            default: #default,
            only_in: #only_in,
        }
    }
}

/// A function that returns the field's default as a `Property`.
fn default_of(field @ Field { ty, .. }: &Field) -> Option<TokenStream> {
    let default = field.default.as_ref()?;
    Some(match field.with {
        Some(_) => quote!((|| <#ty as __td::Wrapper>::from_plain(#default()))),
        None => default.clone(),
    })
}

fn write_variant(target: &ImplTarget, variant: &Variant) -> TokenStream {
    let model = target.model;
    // A fallback writes no tag, so the one that is stored stays, as any undeclared property does.
    let tag = (model.tag.is_some() && variant.fallback.is_none()).then(|| {
        let info = target.tag_info();
        let name = &variant.name;
        let extends = &variant.extends;
        let root = &model.kind.text;
        let root =
            (model.polymodel.is_some() && root.value() != name.value()).then(|| quote!(#root,));
        quote!(__out.tag(#info, &[#root #(#extends,)* #name])?;)
    });
    let mut bindings = Vec::new();
    let mut writes = Vec::new();
    for field @ Field { member, ty, .. } in variant.stored() {
        let value = format_ident!("__field{}", target.position(field));
        let info = target.info(field);
        bindings.push(quote!(#member: #value));
        let method = if field.with.is_some() { quote!(field_with) } else { quote!(field) };
        writes.push(quote!(__out.#method::<#ty>(#info, #value)?;));
    }
    if let Some(Field { member, ty, .. }) = variant.fields.iter().find(|it| it.rest.is_some()) {
        let declared = declared(target, variant);
        let value = format_ident!("__rest", span = ty.span());
        bindings.push(quote!(#member: #value));
        writes.push(quote!(__out.rest(#declared, #value)?;));
    }
    let path = path_of(variant);
    quote!(#path { #(#bindings,)* .. } => { #tag #(#writes)* })
}

/// The properties of a variant that do not go into its `rest` field.
fn declared(target: &ImplTarget, variant: &Variant) -> TokenStream {
    // A fallback's tag is not its own, so it travels with the value.
    let tag = (target.model.tag.is_some() && variant.fallback.is_none()).then(|| target.tag_info());
    let infos = variant.stored().map(|field| target.info(field)).chain(tag);
    quote!(&[#(#infos),*])
}

fn read_variant(target: &ImplTarget, variant: &Variant) -> TokenStream {
    let values = variant.fields.iter().map(|field @ Field { member, ty, default, .. }| {
        if field.rest.is_some() {
            let declared = declared(target, variant);
            return quote!(#member: __entity.rest(#declared)?);
        }
        if field.skip {
            let default = default
                .clone()
                .unwrap_or(quote_spanned!(ty.span()=> ::core::default::Default::default));
            return quote!(#member: #default());
        }
        let info = target.info(field);
        let position = target.position(field);
        let default = optional(default_of(field));
        let method = if field.with.is_some() { quote!(field_with) } else { quote!(field) };
        quote!(#member: __entity.#method::<#ty>(#info, __found[#position], #default)?)
    });
    let path = path_of(variant);
    quote!(#path { #(#values),* })
}
