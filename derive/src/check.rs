//! The rules that can be checked without knowing a field's type. The rules for types and for names
//! are in the library, and `expand::rules` has the compiler apply them.

use std::collections::{HashMap, HashSet};

use syn::spanned::Spanned;

use crate::attributes::Errors;
use crate::model::{Field, Model, Role, Shape};

/// `get_by` takes tuples of up to one more.
const MAX_UNIQUE_SCOPE: usize = 3;

pub fn model(model: &Model, errors: &mut Errors) {
    if let Some(lifetime) = model.input.generics.lifetimes().next() {
        errors.at(
            lifetime.span(),
            "a stored type owns its data: drop the lifetime, and use `String` for `&str`",
        );
    }
    unique_names(model, errors);
    variants_agree(model, errors);
    enum_options(model, errors);
    for field in model.variants.iter().flat_map(|variant| &variant.fields) {
        options_agree(field, errors);
        companions(model, field, errors);
        unique_option(model, field, errors);
        if model.shared && !field.skip && field.rest.is_none() && model.shape != Shape::Newtype {
            shared(field, errors);
        }
    }
    for variant in &model.variants {
        for span in variant.fields.iter().filter_map(|field| field.rest).skip(1) {
            errors.at(span, "only one field can hold the undeclared properties: keep one `rest`");
        }
    }
    for (span, _) in model.fields().iter().filter_map(|field| field.expires).skip(1) {
        errors.at(span, "only one field can say when an entity expires: keep one `expires`");
    }
}

fn enum_options(model: &Model, errors: &mut Errors) {
    if let Some(span) = model.integer.filter(|_| model.shape != Shape::Integer) {
        errors.at(span, "only an enum without data or `tag` can be stored as an integer");
    }
    let fallbacks = model.variants.iter().filter_map(|it| Some((it, it.fallback?)));
    for (position, (variant, span)) in fallbacks.enumerate() {
        if position > 0 {
            errors.at(span, "an enum has one `fallback`: keep one");
        } else if model.shape == Shape::Integer {
            errors.at(span, "an `integer` enum cannot have a `fallback`: store it by name");
        } else if model.shape == Shape::Names && !variant.holds_name() {
            errors.at(span, "the fallback must keep the stored name, so that a save does not lose it: give it a `String`, as in `Other(String)`");
        }
    }
}

fn unique_names(model: &Model, errors: &mut Errors) {
    let mut variants = HashSet::new();
    for variant in &model.variants {
        if !variants.insert(variant.name.value()) {
            let message =
                format!("two variants are stored as {:?}: `rename` one", variant.name.value());
            errors.at(variant.name.span(), message);
        }
        let mut owners: HashMap<_, _> =
            model.tag.iter().map(|tag| (tag.value(), "the enum's tag".to_owned())).collect();
        for field in variant.stored() {
            for name in [&field.name.text].into_iter().chain(&field.aliases) {
                if let Some(owner) = owners.insert(name.value(), format!("`{}`", field.ident)) {
                    let message = format!(
                        "the property {:?} belongs to {owner} already: `rename` one of them",
                        name.value()
                    );
                    errors.at(name.span(), message);
                }
            }
        }
    }
}

/// Variants share one kind, so a property means one thing in all of them.
fn variants_agree(model: &Model, errors: &mut Errors) {
    let meaning = |field: &Field| {
        let index = field.index.as_ref().map(|index| (index.shards, index.scope.clone()));
        let aliases: Vec<_> = field.aliases.iter().map(syn::LitStr::value).collect();
        let marks =
            [field.unindexed, field.dotted, field.created, field.updated].map(|it| it.is_some());
        let module = field.with.as_ref().map(|with| &with.module);
        let code =
            [Some(&field.ty), field.default.as_ref(), module].map(|it| it.map(ToString::to_string));
        (
            field.ident.clone(),
            field.property(),
            code,
            index,
            aliases,
            marks,
            field.expires.map(|it| it.1),
            field.unique.as_ref().map(|it| (it.ignore_case.is_some(), it.scope.clone())),
        )
    };
    for (at, variant) in model.variants.iter().enumerate() {
        for field in variant.stored() {
            let mut earlier = model.variants[..at].iter().flat_map(|variant| variant.stored());
            let counterpart =
                earlier.find(|it| it.ident == field.ident || it.property() == field.property());
            if counterpart.is_some_and(|counterpart| meaning(counterpart) != meaning(field)) {
                let message = "another variant has this field or property with another type or other \
                               attributes: make them the same, or give it another name";
                errors.at(field.ident.span(), message);
            }
        }
    }
}

fn options_agree(field: &Field, errors: &mut Errors) {
    if field.index.is_some()
        && let Some(span) = field.unindexed
    {
        errors.at(span, "a field cannot be both `index` and `unindexed`: keep one");
    }
    if field.created.is_some()
        && let Some(span) = field.updated
    {
        errors.at(span, "a field cannot be both `created` and `updated`: keep one");
    }
    if let Some(index) = field.index.as_ref().filter(|it| it.unsharded && it.has_companion()) {
        errors.at(index.span, "`unsharded` rules out `sharded` and `scope`: keep one");
    }
    let index = field.index.as_ref().map(|index| index.span);
    let unique = field.unique.as_ref().map(|unique| unique.span);
    let with = field.with.as_ref().map(|with| with.module.span());
    let stored_only =
        [index, unique, with, field.created, field.updated, field.expires.map(|it| it.0)];
    if field.skip
        && let Some(span) = stored_only.into_iter().flatten().next()
    {
        errors.at(span, "a `skip` field is not stored: drop this, or drop `skip`");
    }
}

fn companions(model: &Model, field: &Field, errors: &mut Errors) {
    let Some(index) = field.index.as_ref().filter(|index| index.has_companion()) else { return };
    if model.role == Role::Property {
        errors.at(index.span, "only an entity's own field can have a sharded or scoped index: move it there, or write `index(unsharded)`");
    }
    let Some(scope) = &index.scope else { return };
    match model.scope_of(field) {
        None => errors.at(
            scope.span(),
            format!("there is no stored field `{scope}`: name another field of this model"),
        ),
        Some(other) if other.ident == field.ident => {
            errors.at(scope.span(), "a field cannot be its own scope: name another")
        }
        Some(other) if other.property().contains('~') => {
            errors.at(scope.span(), "a scope's property name cannot hold `~`: `rename` it")
        }
        Some(_) => {}
    }
}

fn unique_option(model: &Model, field: &Field, errors: &mut Errors) {
    let Some(unique) = &field.unique else { return };
    if model.shared {
        errors.at(unique.span, "other languages would not keep a field unique: in a `shared` model, query for the value in the transaction that writes it");
    }
    for (position, scope) in unique.scope.iter().enumerate() {
        if model.field(scope).is_none() {
            let message =
                format!("there is no stored field `{scope}`: name another field of this model");
            errors.at(scope.span(), message);
        } else if *scope == field.ident || unique.scope[..position].contains(scope) {
            errors.at(
                scope.span(),
                format!("`{scope}` is part of this unique value already: drop this"),
            );
        } else if position == MAX_UNIQUE_SCOPE {
            errors.at(
                scope.span(),
                "a unique value has at most four fields: join some in one of their own",
            );
        }
    }
}

fn shared(field: &Field, errors: &mut Errors) {
    match &field.index {
        None if field.unindexed.is_none() => errors.at(
            field.ident.span(),
            "other languages index by default, so each field of a `shared` model must say which it \
             is: add `#[datastore(index)]` or `#[datastore(unindexed)]`",
        ),
        Some(index) if index.has_companion() => errors.at(
            index.span,
            "other languages would not keep a sharded or scoped index current: in a `shared` model, \
             write plain `index`",
        ),
        _ => {}
    }
    if let Some((span, Some(_))) = field.expires {
        errors.at(span, "other languages would not keep the expiry index current: in a `shared` model, write `expires(ttl_policy)`");
    }
    for alias in &field.aliases {
        errors.at(alias.span(), "an `alias` removes a property that other languages still read: in a `shared` model, use `rename`");
    }
}
