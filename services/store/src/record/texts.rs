//! Several short strings in two allocations.

pub struct Texts {
    joined: Box<str>,
    ends: Box<[u32]>,
}

impl Texts {
    pub fn get(&self, position: usize) -> Option<&str> {
        let start = position.checked_sub(1).and_then(|before| self.ends.get(before)).map_or(0, |end| *end);
        self.joined.get(start as usize..*self.ends.get(position)? as usize)
    }
}

impl<T: AsRef<str>> FromIterator<T> for Texts {
    fn from_iter<I: IntoIterator<Item = T>>(texts: I) -> Self {
        let mut joined = String::with_capacity(256);
        let append = |text: T| {
            joined.push_str(text.as_ref());
            joined.len() as u32
        };
        let ends = texts.into_iter().map(append).collect();
        Self { joined: joined.as_str().into(), ends }
    }
}
