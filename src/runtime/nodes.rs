//! Takes up what operators have done through other nodes of a shared store.

use std::sync::Arc;

use super::{Pauses, Runtime};
use crate::flow::Phase;
use crate::store::{Op, POLL, Store};

const LAST_EDIT: &str = "last edit";

/// To be committed with an operator's change to stored messages.
pub fn edit_notice(store: &Store) -> Option<Op> {
    let mark = || store.rank(0).sequence.to_be_bytes().to_vec().into();
    store.is_shared().then(|| Op::Set(LAST_EDIT.into(), mark()))
}

impl Runtime {
    pub(super) async fn follow_other_nodes(self: Arc<Self>) {
        let mut known_edit = Vec::new();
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
            let Ok(edit) = self.context.store.values(LAST_EDIT.into()).await else { return };
            if std::mem::replace(&mut known_edit, edit) != known_edit {
                self.notice_store_edit();
            }
            tokio::time::sleep(2 * POLL).await;
        }
    }
}
