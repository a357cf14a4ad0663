//! Which transactions a snapshot sees. The log can show a commit before other connections do.

/// A `pg_snapshot`, cut to the 32 bits that the stream gives of a transaction's id.
pub struct Visibility {
    first_unseen: u32,
    running: Vec<u32>,
}

impl std::str::FromStr for Visibility {
    type Err = std::num::ParseIntError;

    fn from_str(text: &str) -> Result<Visibility, Self::Err> {
        let mut ids = text.split([':', ',']).skip(1).filter(|id| !id.is_empty());
        let low_bits = |id: &str| id.parse::<u64>().map(|id| id as u32);
        let first_unseen = low_bits(ids.next().unwrap_or_default())?;
        Ok(Visibility { first_unseen, running: ids.map(low_bits).collect::<Result<_, _>>()? })
    }
}

impl Visibility {
    pub fn sees(&self, xid: u32) -> bool {
        (xid.wrapping_sub(self.first_unseen) as i32) < 0 && !self.running.contains(&xid)
    }
}

#[cfg(test)]
mod tests {
    use super::Visibility;

    #[test]
    fn ids_compare_across_a_wraparound() {
        let snapshot: Visibility = "4294967290:4294967306:4294967290,4294967300".parse().unwrap();
        let seen = [4_294_967_289, 4_294_967_290, 3, 4, 9, 10, 11].map(|xid| snapshot.sees(xid));
        assert_eq!(seen, [true, false, true, false, true, false, false]);
        assert!("7:7:".parse::<Visibility>().unwrap().sees(6));
    }
}
