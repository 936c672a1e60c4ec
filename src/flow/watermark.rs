//! For sources that acknowledge by position: how far everything is safe, when messages become safe
//! in any order.

use std::collections::VecDeque;

use crate::message::Settled;

#[derive(Default)]
pub struct Watermark {
    /// Rising positions, gaps allowed, and whether each is safe. The first never is.
    open: VecDeque<(u64, bool)>,
    reached: Option<u64>,
}

impl Watermark {
    pub fn track(&mut self, position: u64) {
        // The source has gone back, as Kafka does after a truncation.
        self.forget_from(position);
        self.open.push_back((position, false));
    }

    pub fn settle(&mut self, position: u64) {
        // Without gaps, the position says where to look.
        let guess = self
            .open
            .front()
            .and_then(|first| usize::try_from(position.checked_sub(first.0)?).ok());
        let guess =
            guess.filter(|&index| self.open.get(index).is_some_and(|entry| entry.0 == position));
        if let Some(index) =
            guess.or_else(|| self.open.binary_search_by_key(&position, |entry| entry.0).ok())
        {
            self.open[index].1 = true;
        }
        while let Some((position, _)) = self.open.pop_front_if(|entry| entry.1) {
            self.reached = Some(position);
        }
    }

    pub fn settle_safe(&mut self, outcomes: &[Settled]) {
        outcomes
            .iter()
            .filter(|outcome| outcome.safe)
            .for_each(|safe| self.settle(safe.ticket.position));
    }

    pub fn forget_from(&mut self, position: u64) {
        while self.open.pop_back_if(|entry| entry.0 >= position).is_some() {}
    }

    /// The highest position that is safe along with all before it.
    pub fn reached(&self) -> Option<u64> {
        self.reached
    }

    pub fn is_settled(&self) -> bool {
        self.open.is_empty()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn never_passes_an_open_position() {
        let mut watermark = Watermark::default();
        [3, 4, 9, 10].into_iter().for_each(|position| watermark.track(position));
        for (settled, reached) in [(10, None), (3, Some(3)), (9, Some(3)), (4, Some(10))] {
            watermark.settle(settled);
            assert_eq!(watermark.reached(), reached);
        }
        assert!(watermark.is_settled());
    }
}
