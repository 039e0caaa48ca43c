//! The field types that hold other field types.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::hash::{BuildHasher, Hash};

use crate::model::codec::write::WriteContext;
use crate::model::entity::Index;
use crate::model::form::Base;
use crate::model::{Form, Property, ValueError, ValueReader, ValueWriter};
use crate::wire::raw::Data;

impl<T: Property> Property for Option<T> {
    const FORM: Form = T::FORM.optional();

    #[inline]
    fn write(&self, out: ValueWriter<'_>) -> Result<(), ValueError> {
        match self {
            Some(value) => value.write(out),
            None => out.scalar(Data::Null),
        }
    }

    #[inline]
    fn read(value: ValueReader<'_>) -> Result<Self, ValueError> {
        if matches!(value.raw.data, Data::Null) { Ok(None) } else { T::read(value).map(Some) }
    }

    fn missing() -> Option<Self> {
        Some(None)
    }
}

impl<T: Property> Property for Box<T> {
    const FORM: Form = T::FORM;

    fn write(&self, out: ValueWriter<'_>) -> Result<(), ValueError> {
        T::write(self, out)
    }

    fn read(value: ValueReader<'_>) -> Result<Self, ValueError> {
        T::read(value).map(Self::new)
    }

    fn missing() -> Option<Self> {
        T::missing().map(Self::new)
    }
}

#[inline]
fn read_list<T: Property, C: Default + Extend<T>>(value: ValueReader<'_>) -> Result<C, ValueError> {
    let mut items = C::default();
    value.list(
        #[inline(always)]
        |element| T::read(element).map(|item| items.extend([item])),
    )?;
    Ok(items)
}

/// An array, except that `Vec<u8>` is a byte string.
impl<T: Property> Property for Vec<T> {
    const FORM: Form = if T::BYTES.is_some() { Form::of(Base::Bytes) } else { T::FORM.in_list() };

    #[inline]
    fn write(&self, out: ValueWriter<'_>) -> Result<(), ValueError> {
        match T::BYTES {
            Some(bytes) => out.scalar(Data::Blob((bytes.as_bytes)(self))),
            None => out.list(self, T::write),
        }
    }

    #[inline]
    fn read(value: ValueReader<'_>) -> Result<Self, ValueError> {
        match T::BYTES {
            Some(bytes) => Ok((bytes.from_bytes)(value.bytes("bytes")?.into_owned())),
            None => read_list(value),
        }
    }

    fn missing() -> Option<Self> {
        T::BYTES.is_none().then(Self::new)
    }
}

impl<T: Property + Ord> Property for BTreeSet<T> {
    const FORM: Form = T::FORM.in_set();

    fn write(&self, out: ValueWriter<'_>) -> Result<(), ValueError> {
        out.list(self, T::write)
    }

    fn read(value: ValueReader<'_>) -> Result<Self, ValueError> {
        read_list(value)
    }

    fn missing() -> Option<Self> {
        Some(Self::new())
    }
}

impl<T: Property + Eq + Hash, S: BuildHasher + Default> Property for HashSet<T, S> {
    const FORM: Form = T::FORM.in_set();

    fn write(&self, out: ValueWriter<'_>) -> Result<(), ValueError> {
        // Equal sets must be written alike, whatever their hashers did.
        let context = WriteContext::for_merge(out.partition());
        let mut items = Vec::from_iter(self);
        items.sort_by_cached_key(|item| context.value(*item, Index::Yes).unwrap_or_default());
        out.list(items, T::write)
    }

    fn read(value: ValueReader<'_>) -> Result<Self, ValueError> {
        read_list(value)
    }

    fn missing() -> Option<Self> {
        Some(Self::default())
    }
}

fn write_map<'m, T: Property + 'm>(
    entries: impl IntoIterator<Item = (&'m String, &'m T)>,
    out: ValueWriter<'_>,
) -> Result<(), ValueError> {
    out.entity(None, |out| {
        let mut entries = entries.into_iter();
        entries.try_for_each(|(name, value)| out.entry(name, Index::Yes, |out| value.write(out)))
    })
}

fn read_map<T: Property, C: Default + Extend<(String, T)>>(
    value: ValueReader<'_>,
) -> Result<C, ValueError> {
    let mut map = C::default();
    if !matches!(value.raw.data, Data::Null) {
        value.entity()?.entries(|name, value| {
            T::read(value).map(|value| map.extend([(name.to_owned(), value)]))
        })?;
    }
    Ok(map)
}

/// An embedded entity whose property names are the map's keys, under the rules for such names.
impl<T: Property> Property for BTreeMap<String, T> {
    const FORM: Form = Form::map_of::<T>();

    fn write(&self, out: ValueWriter<'_>) -> Result<(), ValueError> {
        write_map(self, out)
    }

    fn read(value: ValueReader<'_>) -> Result<Self, ValueError> {
        read_map(value)
    }

    fn missing() -> Option<Self> {
        Some(Self::new())
    }
}

/// Stored like a `BTreeMap`.
impl<T: Property, S: BuildHasher + Default> Property for HashMap<String, T, S> {
    const FORM: Form = Form::map_of::<T>();

    fn write(&self, out: ValueWriter<'_>) -> Result<(), ValueError> {
        write_map(BTreeMap::from_iter(self), out)
    }

    fn read(value: ValueReader<'_>) -> Result<Self, ValueError> {
        read_map(value)
    }

    fn missing() -> Option<Self> {
        Some(Self::default())
    }
}
