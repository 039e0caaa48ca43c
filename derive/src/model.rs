//! What a type and its attributes say, as plain data.

use heck::ToSnakeCase;
use proc_macro2::{Group, Span, TokenStream, TokenTree};
use quote::{ToTokens, quote, quote_spanned};
use syn::ext::IdentExt;
use syn::meta::ParseNestedMeta;
use syn::spanned::Spanned;
use syn::{Data, DeriveInput, Fields, Ident, LitInt, LitStr, Member, Visibility};

use crate::attributes::{self, Case, Errors, each_option, function, has_list, has_value, text};
use crate::with::With;

const DEFAULT_EXPIRY_SHARDS: u16 = 16;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Role {
    Entity,
    Property,
}

pub struct Model<'a> {
    pub input: &'a DeriveInput,
    pub role: Role,
    pub shape: Shape,
    pub kind: StoredName,
    pub parents: Vec<TokenStream>,
    pub shared: bool,
    pub secret: bool,
    pub validate: Option<TokenStream>,
    pub after_read: Option<TokenStream>,
    pub before_write: Option<TokenStream>,
    /// The property that names the variant, for [`Shape::Tagged`].
    pub tag: Option<LitStr>,
    pub polymodel: Option<Span>,
    /// Set if an enum without data is stored as its discriminant.
    pub integer: Option<Span>,
    /// A struct counts as one variant.
    pub variants: Vec<Variant>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Shape {
    Struct,
    /// Stored as its one field.
    Newtype,
    /// An enum without data, stored as a string. Its fallback holds any other string.
    Names,
    /// An enum without data, stored as its discriminant.
    Integer,
    /// An enum stored as an entity with a tag.
    Tagged,
}

pub struct StoredName {
    pub text: LitStr,
    pub legacy: bool,
}

pub struct Variant {
    pub ident: Option<Ident>,
    pub name: LitStr,
    pub extends: Vec<LitStr>,
    /// Set if it stands for every stored name that the enum does not list.
    pub fallback: Option<Span>,
    pub fields: Vec<Field>,
}

pub struct Field {
    pub member: Member,
    /// The name of its handle.
    pub ident: Ident,
    pub visibility: Visibility,
    /// The type that is a `Property`. With `with`, that wraps the field's own.
    pub ty: TokenStream,
    pub with: Option<With>,
    pub name: StoredName,
    pub aliases: Vec<LitStr>,
    pub default: Option<TokenStream>,
    pub skip: bool,
    /// Set for the field that holds the undeclared properties.
    pub rest: Option<Span>,
    pub index: Option<IndexOption>,
    pub unindexed: Option<Span>,
    pub unique: Option<UniqueOption>,
    pub dotted: Option<Span>,
    pub created: Option<Span>,
    pub updated: Option<Span>,
    /// The attribute, and the number of shards of the expiry index. That is `None` if the service's
    /// TTL policy does the deleting.
    pub expires: Option<(Span, Option<u16>)>,
}

pub struct IndexOption {
    pub span: Span,
    pub unsharded: bool,
    pub shards: Option<u16>,
    pub scope: Option<Ident>,
}

pub struct UniqueOption {
    pub span: Span,
    pub ignore_case: Option<Span>,
    pub scope: Vec<Ident>,
}

impl IndexOption {
    pub fn has_companion(&self) -> bool {
        self.shards.is_some() || self.scope.is_some()
    }
}

impl<'a> Model<'a> {
    pub fn parse(input: &'a DeriveInput, role: Role, errors: &mut Errors) -> Self {
        let mut model = Self {
            input,
            role,
            shape: Shape::Struct,
            kind: StoredName { text: stored_name(&input.ident, None), legacy: false },
            parents: Vec::new(),
            shared: false,
            secret: false,
            validate: None,
            after_read: None,
            before_write: None,
            tag: None,
            polymodel: None,
            integer: None,
            variants: Vec::new(),
        };
        let case = model.parse_options(errors);
        match &input.data {
            Data::Struct(data) => model.parse_struct(&data.fields, case, errors),
            Data::Enum(data) => model.parse_enum(data, case, errors),
            Data::Union(data) => {
                errors.at(data.union_token.span, "a union cannot be stored: use an enum")
            }
        }
        model
    }

    fn parse_options(&mut self, errors: &mut Errors) -> Option<Case> {
        let mut known = vec!["rename_all", "shared"];
        let is_enum = matches!(self.input.data, Data::Enum(_));
        if is_enum {
            known.push("tag");
            if self.role == Role::Property {
                known.push("integer");
            }
        }
        if self.role == Role::Entity {
            known.extend([
                "kind",
                "legacy_kind",
                "parent",
                "secret_key",
                "validate",
                "after_read",
                "before_write",
            ]);
            if is_enum {
                known.push("polymodel");
            }
        }
        let input = self.input;
        let mut case = None;
        each_option(&input.attrs, &known, errors, |option, meta| {
            match option {
                "kind" | "legacy_kind" => {
                    self.kind = StoredName { text: text(meta)?, legacy: option != "kind" }
                }
                "parent" => {
                    let parent: syn::TypePath = meta.value()?.parse()?;
                    self.parents.push(without_self(parent.into_token_stream(), input));
                }
                "rename_all" => case = Some(attributes::case(meta)?),
                "shared" => self.shared = true,
                "secret_key" => self.secret = true,
                "validate" => self.validate = Some(function(meta)?),
                "after_read" => self.after_read = Some(function(meta)?),
                "before_write" => self.before_write = Some(function(meta)?),
                "integer" => self.integer = Some(meta.path.span()),
                "tag" => self.tag = Some(text(meta)?),
                _ => self.polymodel = Some(meta.path.span()),
            }
            Ok(())
        });
        case
    }

    fn parse_struct(&mut self, fields: &Fields, case: Option<Case>, errors: &mut Errors) {
        if let Fields::Unnamed(unnamed) = fields {
            self.shape = Shape::Newtype;
            if self.role == Role::Entity || unnamed.unnamed.len() != 1 {
                errors
                    .at(unnamed.span(), "properties need names: write a struct with named fields");
            }
        }
        let fields = self.parse_fields(fields, &self.input.ident, case, errors);
        self.variants = vec![Variant {
            ident: None,
            name: self.kind.text.clone(),
            extends: Vec::new(),
            fallback: None,
            fields,
        }];
    }

    fn parse_enum(&mut self, data: &syn::DataEnum, case: Option<Case>, errors: &mut Errors) {
        if data.variants.is_empty() {
            errors
                .at(self.input.ident.span(), "an enum with no variants cannot be stored: add one");
        }
        self.shape = Shape::Tagged;
        let mut known = vec!["rename", "rename_all", "fallback"];
        if self.polymodel.is_some() {
            known.push("extends");
        }
        for variant in &data.variants {
            let mut name = stored_name(&variant.ident, case);
            let mut extends = Vec::new();
            let mut field_case = None;
            let mut fallback = None;
            each_option(&variant.attrs, &known, errors, |option, meta| {
                match option {
                    "rename" => name = text(meta)?,
                    "fallback" => fallback = Some(meta.path.span()),
                    "extends" => extends.push(text(meta)?),
                    _ => field_case = Some(attributes::case(meta)?),
                }
                Ok(())
            });
            if matches!(&variant.fields, Fields::Unnamed(fields) if fields.unnamed.len() > 1) {
                errors.at(
                    variant.fields.span(),
                    "properties need names: give this variant named fields",
                );
            }
            let fields = self.parse_fields(&variant.fields, &variant.ident, field_case, errors);
            self.variants.push(Variant {
                ident: Some(variant.ident.clone()),
                name,
                extends,
                fallback,
                fields,
            });
        }
        self.choose_enum_shape();
    }

    fn choose_enum_shape(&mut self) {
        let has_data = self.variants.iter().any(|it| !it.fields.is_empty() && !it.holds_name());
        if has_data || self.role == Role::Entity || self.tag.is_some() {
            let name = if self.polymodel.is_some() { "class" } else { "type" };
            self.tag.get_or_insert(LitStr::new(name, self.input.ident.span()));
        } else {
            self.shape = if self.integer.is_some() { Shape::Integer } else { Shape::Names };
        }
    }

    /// An unnamed field takes its name from `owner`.
    fn parse_fields(
        &self,
        fields: &Fields,
        owner: &Ident,
        case: Option<Case>,
        errors: &mut Errors,
    ) -> Vec<Field> {
        let mut known = Vec::new();
        if self.shape != Shape::Newtype {
            known.extend([
                "index",
                "unindexed",
                "rename",
                "legacy_name",
                "alias",
                "default",
                "skip",
                "dotted",
                "rest",
                "with",
            ]);
        }
        if self.role == Role::Entity {
            known.extend(["created", "updated", "expires", "unique"]);
        }
        let parse = |(field, member): (&syn::Field, Member)| {
            let ident = field.ident.clone().unwrap_or_else(|| method_name("", owner));
            let mut parsed = Field {
                member,
                visibility: if self.shape == Shape::Tagged { &self.input.vis } else { &field.vis }
                    .clone(),
                ty: without_self(field.ty.to_token_stream(), self.input),
                name: StoredName { text: stored_name(&ident, case), legacy: false },
                ident,
                with: None,
                aliases: Vec::new(),
                default: None,
                skip: false,
                rest: None,
                index: None,
                unindexed: None,
                unique: None,
                dotted: None,
                created: None,
                updated: None,
                expires: None,
            };
            let mut options = 0;
            each_option(&field.attrs, &known, errors, |option, meta| {
                options += 1;
                parsed.parse_option(option, meta, self.input)
            });
            if let Some(span) = parsed.rest.filter(|_| options > 1) {
                errors.at(span, "a `rest` field is no property, so it takes no other option");
            }
            parsed
        };
        fields.iter().zip(fields.members()).map(parse).collect()
    }

    /// The stored fields of all variants. One that several variants have comes once.
    pub fn fields(&self) -> Vec<&Field> {
        let mut fields = Vec::<&Field>::new();
        for field in self.variants.iter().flat_map(Variant::stored) {
            if !fields.iter().any(|known| known.property() == field.property()) {
                fields.push(field);
            }
        }
        fields
    }

    /// The field that `field` has as its scope.
    pub fn scope_of(&self, field: &Field) -> Option<&Field> {
        self.field(field.index.as_ref()?.scope.as_ref()?)
    }

    /// The stored field with this name.
    pub fn field(&self, ident: &Ident) -> Option<&Field> {
        self.variants.iter().flat_map(Variant::stored).find(|field| field.ident == *ident)
    }
}

impl Variant {
    /// Whether it has the form of the fallback of an enum that is stored by name.
    pub fn holds_name(&self) -> bool {
        self.fallback.is_some()
            && matches!(self.fields[..], [Field { member: Member::Unnamed(_), .. }])
    }
    pub fn stored(&self) -> impl Iterator<Item = &Field> {
        self.fields.iter().filter(|field| !field.skip && field.rest.is_none())
    }
}

impl Field {
    pub fn property(&self) -> String {
        self.name.text.value()
    }

    fn parse_option(
        &mut self,
        option: &str,
        meta: &ParseNestedMeta,
        input: &DeriveInput,
    ) -> syn::Result<()> {
        let span = meta.path.span();
        match option {
            "rename" | "legacy_name" => {
                self.name = StoredName { text: text(meta)?, legacy: option != "rename" }
            }
            "alias" => self.aliases.push(text(meta)?),
            "default" if has_value(meta) => {
                self.default = Some(without_self(function(meta)?, input))
            }
            "default" => {
                self.default = Some(quote_spanned!(span=> ::core::default::Default::default))
            }
            "with" => {
                let (with, wrapped) = With::new(function(meta)?, &self.ident, &self.ty)?;
                self.with = Some(with);
                self.ty = wrapped;
            }
            "skip" => self.skip = true,
            "rest" => self.rest = Some(span),
            "index" => self.index = Some(parse_index(meta)?),
            "unindexed" => self.unindexed = Some(span),
            "unique" => self.unique = Some(parse_unique(meta)?),
            "dotted" => self.dotted = Some(span),
            "created" => self.created = Some(span),
            "updated" => self.updated = Some(span),
            _ => self.expires = Some((span, parse_expiry(meta)?)),
        }
        Ok(())
    }
}

fn parse_index(meta: &ParseNestedMeta) -> syn::Result<IndexOption> {
    let mut index =
        IndexOption { span: meta.path.span(), unsharded: false, shards: None, scope: None };
    if has_list(meta) {
        meta.parse_nested_meta(|meta| {
            match attributes::known_name(&meta, &["sharded", "scope", "unsharded"])?.as_str() {
                "sharded" => index.shards = Some(parse_shards(&meta)?),
                "scope" => index.scope = Some(meta.value()?.parse()?),
                _ => index.unsharded = true,
            }
            Ok(())
        })?;
    }
    Ok(index)
}

fn parse_unique(meta: &ParseNestedMeta) -> syn::Result<UniqueOption> {
    let mut unique = UniqueOption { span: meta.path.span(), ignore_case: None, scope: Vec::new() };
    if has_list(meta) {
        meta.parse_nested_meta(|meta| {
            match attributes::known_name(&meta, &["ignore_case", "scope"])?.as_str() {
                "scope" => unique.scope.push(meta.value()?.parse()?),
                _ => unique.ignore_case = Some(meta.path.span()),
            }
            Ok(())
        })?;
    }
    Ok(unique)
}

fn parse_expiry(meta: &ParseNestedMeta) -> syn::Result<Option<u16>> {
    let mut shards = Some(DEFAULT_EXPIRY_SHARDS);
    if has_list(meta) {
        meta.parse_nested_meta(|meta| {
            let sharded = attributes::known_name(&meta, &["sharded", "ttl_policy"])? == "sharded";
            shards = if sharded { Some(parse_shards(&meta)?) } else { None };
            Ok(())
        })?;
    }
    Ok(shards)
}

fn parse_shards(meta: &ParseNestedMeta) -> syn::Result<u16> {
    if !has_value(meta) {
        return Err(meta.error("say how many shards, as in `sharded = 16`"));
    }
    let count: LitInt = meta.value()?.parse()?;
    let valid = count.base10_parse().ok().filter(|count| (1..=256).contains(count));
    valid.ok_or_else(|| syn::Error::new(count.span(), "the number of shards must be from 1 to 256"))
}

fn stored_name(ident: &Ident, case: Option<Case>) -> LitStr {
    let name = ident.unraw().to_string();
    LitStr::new(&case.map_or(name.clone(), |case| case(&name)), ident.span())
}

/// A variant's name in snake case, as an identifier even where that is a keyword.
pub fn method_name(prefix: &str, variant: &Ident) -> Ident {
    let name = format!("{prefix}{}", variant.unraw().to_string().to_snake_case());
    let mut spellings =
        [name.clone(), format!("r#{name}"), format!("{name}_"), format!("_{name}")].into_iter();
    let mut ident =
        spellings.find_map(|it| syn::parse_str::<Ident>(&it).ok()).unwrap_or(variant.clone());
    ident.set_span(variant.span());
    ident
}

/// Spells out `Self`, so that the tokens mean the same outside the model's own impls.
fn without_self(tokens: TokenStream, input: &DeriveInput) -> TokenStream {
    let replace = |token| match token {
        TokenTree::Ident(ident) if ident == "Self" => {
            let name = &input.ident;
            let (_, generics, _) = input.generics.split_for_impl();
            let generics = generics.as_turbofish();
            quote!(#name #generics)
        }
        TokenTree::Group(group) => {
            let mut inner = Group::new(group.delimiter(), without_self(group.stream(), input));
            inner.set_span(group.span());
            inner.into_token_stream()
        }
        other => other.into_token_stream(),
    };
    tokens.into_iter().map(replace).collect()
}
