//! A serde adapter that rejects NaN and infinities, which `serde_json` would write as `null`.

use std::fmt::Display;

use serde::ser::{self, Error, Serialize, Serializer};

/// Wraps a value, a serializer or a compound serializer, and wraps everything nested in it in turn.
pub(super) struct FiniteFloats<T>(pub T);

impl<T: Serialize> Serialize for FiniteFloats<T> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.0.serialize(FiniteFloats(serializer))
    }
}

fn check_finite<E: Error>(number: f64) -> Result<(), E> {
    if number.is_finite() {
        Ok(())
    } else {
        Err(E::custom(format_args!("a JSON number must be finite, got {number}")))
    }
}

macro_rules! forward_scalars {
    ($($method:ident($($name:ident: $kind:ty),*);)*) => {$(
        fn $method(self, $($name: $kind),*) -> Result<S::Ok, S::Error> {
            self.0.$method($($name),*)
        }
    )*};
}

macro_rules! forward_wrappers {
    ($($method:ident($($name:ident: $kind:ty),*);)*) => {$(
        fn $method<T>(self, $($name: $kind,)* value: &T) -> Result<S::Ok, S::Error>
        where
            T: Serialize + ?Sized,
        {
            self.0.$method($($name,)* &FiniteFloats(value))
        }
    )*};
}

macro_rules! forward_compounds {
    ($($method:ident($($name:ident: $kind:ty),*) -> $compound:ident;)*) => {$(
        type $compound = FiniteFloats<S::$compound>;

        fn $method(self, $($name: $kind),*) -> Result<Self::$compound, S::Error> {
            self.0.$method($($name),*).map(FiniteFloats)
        }
    )*};
}

impl<S: Serializer> Serializer for FiniteFloats<S> {
    type Ok = S::Ok;
    type Error = S::Error;

    fn serialize_f32(self, number: f32) -> Result<S::Ok, S::Error> {
        check_finite(number.into())?;
        self.0.serialize_f32(number)
    }

    fn serialize_f64(self, number: f64) -> Result<S::Ok, S::Error> {
        check_finite(number)?;
        self.0.serialize_f64(number)
    }

    fn collect_str<T: Display + ?Sized>(self, value: &T) -> Result<S::Ok, S::Error> {
        self.0.collect_str(value)
    }

    forward_scalars! {
        serialize_bool(value: bool);
        serialize_i8(value: i8);
        serialize_i16(value: i16);
        serialize_i32(value: i32);
        serialize_i64(value: i64);
        serialize_i128(value: i128);
        serialize_u8(value: u8);
        serialize_u16(value: u16);
        serialize_u32(value: u32);
        serialize_u64(value: u64);
        serialize_u128(value: u128);
        serialize_char(value: char);
        serialize_str(value: &str);
        serialize_bytes(value: &[u8]);
        serialize_none();
        serialize_unit();
        serialize_unit_struct(name: &'static str);
        serialize_unit_variant(name: &'static str, index: u32, variant: &'static str);
    }

    forward_wrappers! {
        serialize_some();
        serialize_newtype_struct(name: &'static str);
        serialize_newtype_variant(name: &'static str, index: u32, variant: &'static str);
    }

    forward_compounds! {
        serialize_seq(len: Option<usize>) -> SerializeSeq;
        serialize_tuple(len: usize) -> SerializeTuple;
        serialize_tuple_struct(name: &'static str, len: usize) -> SerializeTupleStruct;
        serialize_tuple_variant(name: &'static str, index: u32, variant: &'static str, len: usize)
            -> SerializeTupleVariant;
        serialize_map(len: Option<usize>) -> SerializeMap;
        serialize_struct(name: &'static str, len: usize) -> SerializeStruct;
        serialize_struct_variant(name: &'static str, index: u32, variant: &'static str, len: usize)
            -> SerializeStructVariant;
    }
}

macro_rules! impl_compounds {
    ($($compound:ident: $($method:ident($($key:ident)?)),+;)*) => {$(
        impl<S: ser::$compound> ser::$compound for FiniteFloats<S> {
            type Ok = S::Ok;
            type Error = S::Error;

            $(fn $method<T>(&mut self, $($key: &'static str,)? value: &T) -> Result<(), S::Error>
            where
                T: Serialize + ?Sized,
            {
                self.0.$method($($key,)? &FiniteFloats(value))
            })+

            fn end(self) -> Result<S::Ok, S::Error> {
                self.0.end()
            }
        }
    )*};
}

impl_compounds! {
    SerializeSeq: serialize_element();
    SerializeTuple: serialize_element();
    SerializeTupleStruct: serialize_field();
    SerializeTupleVariant: serialize_field();
    SerializeMap: serialize_key(), serialize_value();
    SerializeStruct: serialize_field(key);
    SerializeStructVariant: serialize_field(key);
}
