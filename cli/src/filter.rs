//! The filters and orders of the command line.

use std::str::FromStr;
use std::time::{Duration, UNIX_EPOCH};

use typed_datastore::{Filter, Order, Record, Value};

use crate::{key_path, show};

type Flaw = Box<dyn std::error::Error + Send + Sync>;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Operator {
    Eq,
    Ne,
    Lt,
    Le,
    Gt,
    Ge,
}

/// One that starts another comes after it.
const OPERATORS: [(&str, Operator); 7] = {
    use Operator::*;
    [("==", Eq), ("=", Eq), ("!=", Ne), ("<=", Le), ("<", Lt), (">=", Ge), (">", Gt)]
};

#[derive(Clone)]
pub struct Condition {
    property: String,
    operator: Operator,
    /// The service never compares an integer with a double, so a number is both.
    operands: Vec<Value>,
}

#[derive(Clone)]
pub enum SortOrder {
    Ascending(String),
    Descending(String),
}

impl Condition {
    pub fn filter(&self) -> Filter<Record> {
        let field = Record::field(&self.property);
        let any = |compare: &dyn Fn(&Value, [Value; 2]) -> _| {
            Filter::any(self.operands.iter().filter_map(|it| Some(compare(it, extremes(it)?))))
        };
        match self.operator {
            Operator::Eq => field.is_in(&self.operands),
            Operator::Ne => field.not_in(&self.operands),
            Operator::Lt => any(&|it, [least, _]| field.ge(least).and(field.lt(it))),
            Operator::Le => any(&|it, [least, _]| field.ge(least).and(field.le(it))),
            Operator::Gt => any(&|it, [_, most]| field.gt(it).and(field.le(most))),
            Operator::Ge => any(&|it, [_, most]| field.ge(it).and(field.le(most))),
        }
    }
}

impl Operator {
    fn is_range(self) -> bool {
        !matches!(self, Self::Eq | Self::Ne)
    }
}

/// The least and the greatest value of its type that an index can hold. The service sorts all types
/// into one order, so a range that they do not close would run on into other types.
fn extremes(value: &Value) -> Option<[Value; 2]> {
    Some(match value {
        Value::Integer(_) => [i64::MIN, i64::MAX].map(Value::from),
        Value::Double(_) => [f64::NEG_INFINITY, f64::INFINITY].map(Value::from),
        Value::String(_) => [String::new(), char::MAX.to_string().repeat(375)].map(Value::from),
        Value::Timestamp(_) => {
            // The years 1 to 9999, as far as this platform's clock goes back.
            let first = UNIX_EPOCH.checked_sub(Duration::from_secs(62_135_596_800));
            let last = UNIX_EPOCH + Duration::from_micros(253_402_300_799_999_999);
            [first.unwrap_or(UNIX_EPOCH), last].map(Value::from)
        }
        _ => return None,
    })
}

impl FromStr for Condition {
    type Err = Flaw;

    fn from_str(text: &str) -> Result<Self, Flaw> {
        const FORM: &str = "a filter is a property, one of = != < <= > >=, and a value";
        let (property, rest) = match key_path::quoted(text.trim_start()).transpose()? {
            Some(quoted) => quoted,
            None => {
                let (property, rest) = text.split_at(text.find(['=', '!', '<', '>']).ok_or(FORM)?);
                (property.trim().to_owned(), rest)
            }
        };
        let split = |(sign, operator)| Some((operator, rest.trim_start().strip_prefix(sign)?));
        let split = OPERATORS.into_iter().find_map(split).filter(|_| !property.is_empty());
        let (operator, operand) = split.ok_or(FORM)?;
        let operands = operands(operand.trim(), operator)?;
        if operator.is_range() && operands.iter().any(|it| extremes(it).is_none()) {
            return Err("< and > compare numbers, times and strings".into());
        }
        Ok(Self { property, operator, operands })
    }
}

fn operands(text: &str, operator: Operator) -> Result<Vec<Value>, Flaw> {
    let is_number = text.starts_with(|it: char| it.is_ascii_digit() || it == '-');
    if let Ok(integer) = text.parse::<i64>() {
        // Beyond 2^53 the nearest double is another number, which no equality may find.
        let is_exact = integer as f64 as i128 == i128::from(integer);
        let double = (is_exact || operator.is_range()).then_some(Value::Double(integer as f64));
        return Ok([integer.into()].into_iter().chain(double).collect());
    }
    if let Some(double) = text.parse::<f64>().ok().filter(|it| is_number && it.is_finite()) {
        let integer = match operator {
            Operator::Eq | Operator::Ne => Some(double).filter(|it| it.fract() == 0.0),
            Operator::Lt | Operator::Ge => Some(double.ceil()),
            Operator::Le | Operator::Gt => Some(double.floor()),
        };
        let integer =
            integer.filter(|it| operator.is_range() || i64::try_from(*it as i128).is_ok());
        return Ok(integer
            .map(|it| (it as i64).into())
            .into_iter()
            .chain([double.into()])
            .collect());
    }
    single(text).map(|value| vec![value])
}

fn single(text: &str) -> Result<Value, Flaw> {
    if let Some((string, rest)) = key_path::quoted(text).transpose()? {
        return if rest.is_empty() {
            Ok(string.into())
        } else {
            Err("text follows the quote".into())
        };
    }
    Ok(match (text, text.split_once(':')) {
        ("null", _) => Value::Null,
        ("true", _) => true.into(),
        ("false", _) => false.into(),
        (_, Some(("int", number))) => number.parse::<i64>()?.into(),
        (_, Some(("double", number))) => match number.parse::<f64>()? {
            double if double.is_nan() => {
                return Err("no filter finds NaN: look for it in the output of --json".into());
            }
            double => double.into(),
        },
        (_, Some(("key", path))) => key_path::parse(path)?.into(),
        _ => match show::parse_time(text) {
            Ok(time) => time.into(),
            Err(_) => bare_string(text)?,
        },
    })
}

/// Refuses text that is more likely a slip than a string, since it would silently find nothing.
fn bare_string(text: &str) -> Result<Value, Flaw> {
    let is_digits = |part: &str| !part.is_empty() && part.bytes().all(|it| it.is_ascii_digit());
    let date = Vec::from_iter(text.split(['T', ' ']).take(1).flat_map(|it| it.split('-')));
    let flaw = if text.starts_with(['=', '<', '>']) {
        "the operators are = != < <= > >="
    } else if date.len() == 3 && date[0].len() == 4 && date.into_iter().all(is_digits) {
        "this is no valid time, such as 2024-05-31 or 2024-05-31T17:30:00Z"
    } else if text.contains(|it: char| it.is_ascii_digit())
        && text.parse().is_ok_and(f64::is_infinite)
    {
        "this number is too large"
    } else {
        return Ok(text.into());
    };
    Err(format!("{flaw}. If you mean a string, put it in double quotes").into())
}

impl SortOrder {
    pub fn order(&self) -> Order<Record> {
        match self {
            Self::Ascending(property) => Record::field(property).asc(),
            Self::Descending(property) => Record::field(property).desc(),
        }
    }
}

impl From<&str> for SortOrder {
    fn from(text: &str) -> Self {
        match text.rsplit_once(':') {
            Some((property, "desc")) => Self::Descending(property.to_owned()),
            Some((property, "asc")) => Self::Ascending(property.to_owned()),
            _ => Self::Ascending(text.to_owned()),
        }
    }
}
