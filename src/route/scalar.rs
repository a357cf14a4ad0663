//! Postgres's text for numbers, times and arrays, read and written as Java would.

use std::borrow::Cow;

const MICROS_PER_DAY: i64 = 86_400_000_000;

/// `Double.toString`, or `Float.toString`.
pub fn java_float<F: std::fmt::LowerExp + std::str::FromStr + PartialEq>(float: F) -> String {
    let shortest = format!("{float:e}");
    // Of two nearest forms Java takes the even one, as Rust does only when given a precision.
    let decimals = shortest.bytes().take_while(|&b| b != b'e').filter(u8::is_ascii_digit).count();
    let even = format!("{float:.*e}", decimals.saturating_sub(1));
    let scientific =
        if even.parse::<F>().is_ok_and(|read| read == float) { even } else { shortest };
    let Some((mantissa, exponent)) = scientific.split_once('e') else {
        return scientific.replace("inf", "Infinity");
    };
    let (sign, mantissa) = split_sign(mantissa);
    let digits = mantissa.replace('.', "");
    let or_zero = |digits: &str| if digits.is_empty() { "0".to_owned() } else { digits.to_owned() };
    match exponent.parse::<i32>().unwrap_or(0) {
        exponent @ -3..=-1 => format!("{sign}0.{}{digits}", "0".repeat((-exponent - 1) as usize)),
        exponent @ 0..=6 => {
            let width = exponent as usize + 1;
            let digits = format!("{digits:0<width$}");
            format!("{sign}{}.{}", &digits[..width], or_zero(&digits[width..]))
        }
        exponent => format!("{sign}{}.{}E{exponent}", &digits[..1], or_zero(&digits[1..])),
    }
}

fn split_sign(number: &str) -> (&str, &str) {
    number.split_at(usize::from(number.starts_with('-')))
}

/// `BigDecimal.toString`, which turns to an exponent below 0.000001.
pub fn java_decimal(plain: &str) -> Cow<'_, str> {
    let (sign, magnitude) = split_sign(plain);
    let Some(fraction) = magnitude.strip_prefix("0.") else { return plain.into() };
    let zeros = fraction.bytes().take_while(|&b| b == b'0').count();
    let (first, rest) = fraction[zeros.min(fraction.len() - 1)..].split_at(1);
    match fraction.len() - rest.len() {
        ..=6 => plain.into(),
        exponent if rest.is_empty() => format!("{sign}{first}E-{exponent}").into(),
        exponent => format!("{sign}{first}.{rest}E-{exponent}").into(),
    }
}

/// The digits without their point, in the fewest big-endian two's-complement bytes.
pub fn unscaled(plain: &str) -> Vec<u8> {
    let mut bytes = vec![0u8];
    let multiply_add = |bytes: &mut Vec<u8>, factor: u64, mut carry: u64| {
        for byte in bytes.iter_mut() {
            carry += u64::from(*byte) * factor;
            (*byte, carry) = (carry as u8, carry >> 8);
        }
        carry
    };
    let digits: Vec<u64> =
        plain.bytes().filter(u8::is_ascii_digit).map(|b| (b - b'0').into()).collect();
    for chunk in digits.chunks(15) {
        let value = chunk.iter().fold(0, |value, digit| value * 10 + digit);
        let carry = multiply_add(&mut bytes, 10u64.pow(chunk.len() as u32), value);
        bytes.extend(&carry.to_le_bytes()[..8 - carry.leading_zeros() as usize / 8]);
    }
    bytes.push(0);
    if plain.starts_with('-') {
        bytes.iter_mut().for_each(|byte| *byte = !*byte);
        multiply_add(&mut bytes, 1, 1);
    }
    while let [.., below, top] = bytes[..]
        && top == if below >= 0x80 { 0xff } else { 0 }
    {
        bytes.pop();
    }
    bytes.reverse();
    bytes
}

fn number(digits: &[u8]) -> Option<i64> {
    let digit = |byte: &u8| byte.is_ascii_digit().then(|| i64::from(byte - b'0'));
    digits.iter().take(9).try_fold(0, |sum, byte| Some(sum * 10 + digit(byte)?))
}

/// Microseconds since midnight, from `10:15:30.5`.
pub fn time_micros(text: &[u8]) -> Option<i64> {
    let Some((clock, rest)) = text.split_first_chunk::<8>() else { return Some(0) };
    let seconds = number(&clock[..2])? * 3600 + number(&clock[3..5])? * 60 + number(&clock[6..])?;
    let fraction = rest.get(1..).unwrap_or_default();
    Some(
        seconds * 1_000_000
            + number(fraction)? * 10i64.pow(6usize.checked_sub(fraction.len())? as u32),
    )
}

/// Microseconds since 1970, from a date or a timestamp as a UTC session prints it.
pub fn epoch_micros(text: &[u8]) -> Option<i64> {
    let before_christ = text.strip_suffix(b" BC");
    let text = before_christ.unwrap_or(text);
    let text = text.strip_suffix(b"+00").unwrap_or(text);
    let (year, rest) = text.split_at(text.iter().position(|&byte| byte == b'-')?);
    let (date, time) = (rest.first_chunk::<6>()?, rest.get(7..).unwrap_or_default());
    let (year, month, day) = (number(year)?, number(&date[1..3])?, number(&date[4..])?);
    let year = if before_christ.is_some() { 1 - year } else { year };
    // Counting years from March puts the leap day last.
    let (year, month) = if month <= 2 { (year - 1, month + 9) } else { (year, month - 3) };
    let leap_days = year.div_euclid(4) - year.div_euclid(100) + year.div_euclid(400);
    let days = year * 365 + leap_days + (153 * month + 2) / 5 + day - 719_469;
    days.checked_mul(MICROS_PER_DAY)?.checked_add(time_micros(time)?)
}

pub fn epoch_days(text: &[u8]) -> Option<i64> {
    Some(epoch_micros(text)?.div_euclid(MICROS_PER_DAY))
}

/// From `2024-03-05 10:15:30.1234+00`. `None` for what RFC 3339 cannot express, such as `infinity`.
pub fn rfc3339(text: &[u8]) -> Option<[u8; 27]> {
    let text = text.strip_suffix(b"+00").unwrap_or(text);
    let mut stamp = *b"0000-00-00T00:00:00.000000Z";
    if !(19..=26).contains(&text.len()) || text[10] != b' ' || text.ends_with(b"BC") {
        return None;
    }
    stamp[..text.len()].copy_from_slice(text);
    stamp[10] = b'T';
    Some(stamp)
}

/// The elements of `{red,"a \"b\"",NULL}`. `None` for an array of several dimensions.
pub fn array_elements(text: &[u8]) -> Option<Vec<Option<Vec<u8>>>> {
    let start = text.iter().position(|&b| b == b'{')?;
    let mut bytes = text[start + 1..].strip_suffix(b"}")?.iter().copied().peekable();
    let mut elements = Vec::new();
    while bytes.peek().is_some() {
        let quoted = bytes.next_if_eq(&b'"').is_some();
        let mut element = Vec::new();
        while let Some(byte) = bytes.next() {
            match byte {
                b'\\' => element.extend(bytes.next()),
                b'"' if quoted => {
                    bytes.next();
                    break;
                }
                b',' if !quoted => break,
                b'{' if !quoted => return None,
                byte => element.push(byte),
            }
        }
        elements.push((quoted || element != b"NULL").then_some(element));
    }
    Some(elements)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn numbers_read_as_in_java() {
        let floats =
            [0.0, -0.0, 100.0, 0.001, 0.00012, 9999999.5, 1e7, f64::NEG_INFINITY, f64::NAN];
        let texts = floats.map(java_float).join(" ");
        assert_eq!(texts, "0.0 -0.0 100.0 0.001 1.2E-4 9999999.5 1.0E7 -Infinity NaN");
        let decimals = ["0.000001", "-0.00000012", "0.00000000", "0.00", "10.0000000"];
        assert_eq!(decimals.map(java_decimal).join(" "), "0.000001 -1.2E-7 0E-8 0.00 10.0000000");
    }

    proptest! {
        #![proptest_config(crate::seeded(2_000))]

        #[test]
        fn unscaled_bytes_are_minimal_twos_complement(wide in any::<i128>(), shift in 0..128u32) {
            let number: i128 = wide >> shift;
            let bits = 129 - if number < 0 { number.leading_ones() } else { number.leading_zeros() };
            let expected = &number.to_be_bytes()[16 - bits.div_ceil(8) as usize..];
            prop_assert_eq!(unscaled(&number.to_string()), expected);
        }

        #[test]
        fn times_agree_with_jiff(micros in -62_135_596_800_000_000i64..253_402_000_000_000_000) {
            let time = jiff::Timestamp::from_microsecond(micros).unwrap();
            let printed = time.to_string().replace('T', " ").replace('Z', "+00");
            prop_assert_eq!(epoch_micros(printed.as_bytes()), Some(micros));
            let stamp = rfc3339(printed.as_bytes()).unwrap();
            prop_assert_eq!(str::from_utf8(&stamp).unwrap(), format!("{time:.6}"));
        }
    }
}
