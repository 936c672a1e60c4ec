//! Takes up what operators have done through other nodes of a shared store.

use std::sync::Arc;

use super::{Pauses, Runtime};
use crate::flow::Phase;
use crate::store::POLL;

impl Runtime {
    pub(super) async fn follow_other_nodes(self: Arc<Self>) {
        let mut known_stranded = Vec::new();
        while self.context.signals.borrow().phase == Phase::Running {
            let before = self.state.lock().pauses.clone();
            let Ok(stored) = Pauses::load(&self.context.store).await else { return };
            {
                let state = &mut *self.state.lock();
                // A pause made here meanwhile is newer than what was read.
                if stored != before && state.pauses == before {
                    state.pauses = stored;
                    state.pauses.publish(&state.plan, &self.context);
                }
            }
            // A replay or a move makes a queue that nothing here is releasing yet.
            let stranded = Vec::from_iter(self.stranded().into_iter().map(|(queue, _)| queue));
            if stranded.iter().any(|queue| !known_stranded.contains(queue)) {
                self.notice_store_edit();
            }
            known_stranded = stranded;
            tokio::time::sleep(2 * POLL).await;
        }
    }
}
