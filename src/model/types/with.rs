//! Fields of another crate's type, which a module of the user's stores.

use std::marker::PhantomData;

use crate::model::codec::read::{EntityReader, Located};
use crate::model::codec::write::EntityWriter;
use crate::model::entity::FieldInfo;
use crate::model::{Form, Property, ValueError, ValueReader, ValueWriter};

/// The items of a `with` module, which the derive gives to a type of its own.
#[doc(hidden)]
pub trait Conversion<T> {
    const FORM: Form;

    fn write(value: &T, out: ValueWriter<'_>) -> Result<(), ValueError>;

    fn read(value: ValueReader<'_>) -> Result<T, ValueError>;
}

/// What a handle calls the type of a field with `#[datastore(with = ..)]`. Its operands are plain `T`s.
pub struct With<T, C>(T, PhantomData<fn() -> C>);

impl<T, C: Conversion<T>> Property for With<T, C> {
    const FORM: Form = C::FORM;

    fn write(&self, out: ValueWriter<'_>) -> Result<(), ValueError> {
        C::write(&self.0, out)
    }

    fn read(value: ValueReader<'_>) -> Result<Self, ValueError> {
        C::read(value).map(Self::from_plain)
    }
}

/// A [`With`], also inside `Option`s and `Vec`s.
#[doc(hidden)]
#[diagnostic::on_unimplemented(
    message = "this field of the model has no `with`",
    note = "drop `#[datastore(with)]` from it here"
)]
pub trait Wrapper: Property {
    /// The type that the user's field has.
    type Plain;

    fn from_plain(plain: Self::Plain) -> Self;

    fn into_plain(self) -> Self::Plain;

    fn write_plain(plain: &Self::Plain, out: ValueWriter<'_>) -> Result<(), ValueError>;
}

impl<T, C: Conversion<T>> Wrapper for With<T, C> {
    type Plain = T;

    fn from_plain(plain: T) -> Self {
        Self(plain, PhantomData)
    }

    fn into_plain(self) -> T {
        self.0
    }

    fn write_plain(plain: &T, out: ValueWriter<'_>) -> Result<(), ValueError> {
        C::write(plain, out)
    }
}

impl<W: Wrapper> Wrapper for Option<W> {
    type Plain = Option<W::Plain>;

    fn from_plain(plain: Self::Plain) -> Self {
        plain.map(W::from_plain)
    }

    fn into_plain(self) -> Self::Plain {
        self.map(W::into_plain)
    }

    fn write_plain(plain: &Self::Plain, out: ValueWriter<'_>) -> Result<(), ValueError> {
        match plain {
            Some(plain) => W::write_plain(plain, out),
            None => Self::None.write(out),
        }
    }
}

impl<W: Wrapper> Wrapper for Vec<W> {
    type Plain = Vec<W::Plain>;

    fn from_plain(plain: Self::Plain) -> Self {
        plain.into_iter().map(W::from_plain).collect()
    }

    fn into_plain(self) -> Self::Plain {
        self.into_iter().map(W::into_plain).collect()
    }

    fn write_plain(plain: &Self::Plain, out: ValueWriter<'_>) -> Result<(), ValueError> {
        out.list(plain, W::write_plain)
    }
}

/// A borrowed plain value, which is written as a `W` would be.
pub(crate) struct Plain<'a, W: Wrapper>(pub &'a W::Plain);

impl<W: Wrapper> Property for Plain<'_, W> {
    const FORM: Form = W::FORM;

    fn write(&self, out: ValueWriter<'_>) -> Result<(), ValueError> {
        W::write_plain(self.0, out)
    }

    fn read(_: ValueReader<'_>) -> Result<Self, ValueError> {
        Err(ValueError::custom("a borrowed value cannot be read"))
    }
}

impl EntityWriter<'_> {
    pub fn field_with<W: Wrapper>(
        &mut self,
        info: &FieldInfo,
        plain: &W::Plain,
    ) -> Result<(), ValueError> {
        self.field(info, &Plain::<W>(plain))
    }
}

impl<'a> EntityReader<'a> {
    pub fn field_with<W: Wrapper>(
        self,
        info: &FieldInfo,
        found: Located<'a>,
        default: Option<fn() -> W>,
    ) -> Result<W::Plain, ValueError> {
        self.field(info, found, default).map(W::into_plain)
    }

    /// Like [`refresh`](Self::refresh).
    pub fn refresh_with<W: Wrapper>(self, info: &FieldInfo, plain: &mut W::Plain) {
        let written = self.locate_one(info).and_then(|it| self.field_with::<W>(info, it, None));
        if let Ok(written) = written {
            *plain = written;
        }
    }
}
