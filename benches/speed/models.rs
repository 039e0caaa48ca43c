//! The entities, as native structs.

use std::time::{Duration, SystemTime};

use typed_datastore::{Entity, Property, Root, Writable};

use crate::hand_written::convert::{Properties, Record, set, take};

pub trait Model: Root + Writable<Entity = Self> + Record + Clone {
    /// What is written, and what the server returns.
    fn sample() -> Self;

    /// Changes one property.
    fn edit(&mut self);
}

/// Declares a struct, with the field-by-field conversions that one would write by hand.
macro_rules! record {
    ($(#[$doc:meta])* $derive:ident $name:ident { $($field:ident: $type:ty = $sample:expr),* $(,)? }) => {
        $(#[$doc])*
        #[derive(Clone, $derive)]
        pub struct $name { $(pub $field: $type),* }

        impl $name {
            fn filled() -> Self {
                Self { $($field: $sample),* }
            }
        }

        impl Record for $name {
            fn to_properties(&self) -> Properties {
                let mut properties = Properties::with_capacity([$(stringify!($field)),*].len());
                $(set(&mut properties, stringify!($field), &self.$field);)*
                properties
            }

            fn from_properties(mut properties: Properties) -> Self {
                Self { $($field: take(&mut properties, stringify!($field))),* }
            }
        }
    };
}

/// A record that is a kind. Its first field is the one that `edit` changes.
macro_rules! model {
    ($(#[$doc:meta])* $name:ident { $counter:ident: $($fields:tt)* }) => {
        record!($(#[$doc])* Entity $name { $counter: $($fields)* });

        impl Model for $name {


            fn sample() -> Self {
                Self::filled()
            }

            fn edit(&mut self) {
                self.$counter += 1;
            }
        }
    };
}

model! {
    /// The usual entity, of 10 properties. The drivers in `benches/peers` write the same one.
    Task {
        points: i64 = 1_234_567,
        priority: i64 = 4,
        title: String = "Write the quarterly report".into(),
        owner: String = "user-12345".into(),
        status: String = "in-progress".into(),
        notes: String = "n".repeat(200),
        progress: f64 = 0.625,
        done: bool = false,
        created: SystemTime = SystemTime::UNIX_EPOCH + Duration::from_millis(1_700_000_000_123),
        tags: Vec<String> = ["work", "finance", "urgent"].map(String::from).into(),
    }
}

model! { Pair { count: i64 = 42, name: String = "a short name".into() } }

model! { Large { count: i64 = 42, body: String = "b".repeat(500_000) } }

model! {
    /// Lists of structs within a list of structs.
    Order { total: i64 = 12_990, lines: Vec<Line> = vec![Line::filled(); 10] }
}

record! {
    Property Line {
        product: String = "sku-0012345".into(),
        quantity: i64 = 3,
        discounts: Vec<Discount> = vec![Discount::filled(); 3],
    }
}

record! { Property Discount { code: String = "SPRING".into(), rate: f64 = 0.15 } }

model! {
    /// The server holds 48 more properties for it.
    Partial { count: i64 = 42, name: String = "a short name".into() }
}

/// Half integers and half strings.
macro_rules! wide {
    ($($number:ident $text:ident)*) => {
        model! { Wide { $($number: i64 = 123_456, $text: String = "some text".into()),* } }
    };
}

wide! {
    p000 p001 p002 p003 p004 p005 p006 p007 p008 p009 p010 p011 p012 p013 p014 p015 p016 p017
    p018 p019 p020 p021 p022 p023 p024 p025 p026 p027 p028 p029 p030 p031 p032 p033 p034 p035
    p036 p037 p038 p039 p040 p041 p042 p043 p044 p045 p046 p047 p048 p049 p050 p051 p052 p053
    p054 p055 p056 p057 p058 p059 p060 p061 p062 p063 p064 p065 p066 p067 p068 p069 p070 p071
    p072 p073 p074 p075 p076 p077 p078 p079 p080 p081 p082 p083 p084 p085 p086 p087 p088 p089
    p090 p091 p092 p093 p094 p095 p096 p097 p098 p099 p100 p101 p102 p103 p104 p105 p106 p107
    p108 p109 p110 p111 p112 p113 p114 p115 p116 p117 p118 p119 p120 p121 p122 p123 p124 p125
    p126 p127 p128 p129 p130 p131 p132 p133 p134 p135 p136 p137 p138 p139 p140 p141 p142 p143
    p144 p145 p146 p147 p148 p149 p150 p151 p152 p153 p154 p155 p156 p157 p158 p159 p160 p161
    p162 p163 p164 p165 p166 p167 p168 p169 p170 p171 p172 p173 p174 p175 p176 p177 p178 p179
    p180 p181 p182 p183 p184 p185 p186 p187 p188 p189 p190 p191 p192 p193 p194 p195 p196 p197
    p198 p199
}
