//! Walks `#[datastore(..)]` attributes, and gathers every mistake for one report.

use std::fmt::Display;

use heck::{ToKebabCase, ToLowerCamelCase, ToShoutySnakeCase, ToSnakeCase, ToUpperCamelCase};
use proc_macro2::{Span, TokenStream};
use quote::ToTokens;
use syn::meta::ParseNestedMeta;
use syn::{Attribute, ExprPath, LitStr, Token};

#[derive(Default)]
pub struct Errors(Option<syn::Error>);

impl Errors {
    pub fn at(&mut self, span: Span, message: impl Display) {
        self.push(syn::Error::new(span, message));
    }

    pub fn push(&mut self, error: syn::Error) {
        match &mut self.0 {
            Some(first) => first.combine(error),
            None => self.0 = Some(error),
        }
    }

    pub fn finish(self) -> syn::Result<()> {
        self.0.map_or(Ok(()), Err)
    }
}

/// The options that may be given more than once.
const REPEATABLE: &[&str] = &["alias", "parent", "extends"];

/// Calls `visit` with each option that is among `known`, and reports the others.
pub fn each_option(
    attributes: &[Attribute],
    known: &[&str],
    errors: &mut Errors,
    mut visit: impl FnMut(&str, &ParseNestedMeta) -> syn::Result<()>,
) {
    let mut seen = Vec::new();
    for attribute in attributes.iter().filter(|attribute| attribute.path().is_ident("datastore")) {
        let parsed = attribute.parse_nested_meta(|meta| {
            let name = known_name(&meta, known)?;
            if seen.contains(&name) && !REPEATABLE.contains(&name.as_str()) {
                return Err(meta.error(format!("`{name}` is given twice: keep one")));
            }
            visit(&name, &meta)?;
            seen.push(name);
            Ok(())
        });
        if let Err(error) = parsed {
            errors.push(error);
        }
    }
}

/// The option's name, or an error that offers the nearest known one.
pub fn known_name(meta: &ParseNestedMeta, known: &[&str]) -> syn::Result<String> {
    let name = meta.path.to_token_stream().to_string();
    if known.contains(&name.as_str()) {
        return Ok(name);
    }
    let nearest = known.iter().map(|it| (strsim::damerau_levenshtein(it, &name), it)).min();
    let advice = match nearest {
        None => "no option applies".to_owned(),
        Some((..=2, nearest)) => format!("did you mean `{nearest}`?"),
        Some(_) => format!("use one of `{}`", known.join("`, `")),
    };
    Err(syn::Error::new_spanned(&meta.path, format!("`{name}` is not an option here: {advice}")))
}

pub fn text(meta: &ParseNestedMeta) -> syn::Result<LitStr> {
    meta.value()?.parse()
}

/// A function's path, bare or in quotes as serde takes it.
pub fn function(meta: &ParseNestedMeta) -> syn::Result<TokenStream> {
    let value = meta.value()?;
    let path: ExprPath = match value.parse::<Option<LitStr>>()? {
        Some(quoted) => quoted.parse()?,
        None => value.parse()?,
    };
    Ok(path.into_token_stream())
}

pub fn has_value(meta: &ParseNestedMeta) -> bool {
    meta.input.peek(Token![=])
}

pub fn has_list(meta: &ParseNestedMeta) -> bool {
    meta.input.peek(syn::token::Paren)
}

pub type Case = fn(&str) -> String;

pub fn case(meta: &ParseNestedMeta) -> syn::Result<Case> {
    const CASES: [(&str, Case); 7] = [
        ("camelCase", str::to_lower_camel_case),
        ("PascalCase", str::to_upper_camel_case),
        ("snake_case", str::to_snake_case),
        ("SCREAMING_SNAKE_CASE", str::to_shouty_snake_case),
        ("kebab-case", str::to_kebab_case),
        ("lowercase", str::to_lowercase),
        ("UPPERCASE", str::to_uppercase),
    ];
    let name = text(meta)?;
    let found = CASES.iter().find(|(known, _)| *known == name.value());
    found.map(|(_, case)| *case).ok_or_else(|| {
        let known = CASES.map(|(known, _)| known).join("\", \"");
        syn::Error::new(name.span(), format!("unknown case: use one of \"{known}\""))
    })
}
