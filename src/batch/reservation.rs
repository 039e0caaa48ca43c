//! Places in the lines of keys, taken before there is anything to put there.

use std::future::poll_fn;
use std::sync::Arc;
use std::task::Poll;

use super::backpressure::{Entrance, Room};
use super::key_order::{KeyHashes, Ticket};
use super::queue::BatchQueue;
use super::writes::PendingWrite;
use crate::error::{Error, Result};
use crate::rpc::call::Call;
use crate::transport::Rpc;

/// Later writes to its keys wait until it is filled or dropped.
pub(crate) struct Reservation {
    queue: Arc<BatchQueue<PendingWrite>>,
    pub(super) first: Ticket,
}

impl BatchQueue<PendingWrite> {
    /// Takes a place for each of a call's writes. There must be one at least.
    pub fn reserve(self: &Arc<Self>, places: Vec<KeyHashes>, room: Room) -> Reservation {
        let running = self.service.tasks.enter();
        let first = self.change(|waiting| waiting.reserve(places, room, running));
        Reservation { queue: self.clone(), first }
    }

    /// Takes the places of a call's writes, and waits until they can be encoded. `None` if it was
    /// not polled meanwhile, and so must start again.
    pub async fn wait_for_room(
        self: &Arc<Self>,
        call: &Call,
        places: Vec<KeyHashes>,
        room: Room,
    ) -> Result<Option<Reservation>> {
        let reservation = self.reserve(places, room);
        let has_room = poll_fn(|cx| {
            match self.change(|waiting| waiting.backpressure.poll(reservation.first, cx.waker())) {
                Entrance::Open => Poll::Ready(true),
                Entrance::Evicted => Poll::Ready(false),
                Entrance::Full => Poll::Pending,
            }
        });
        match self.service.wait_before(call, Rpc::Commit, has_room).await {
            Some(has_room) => Ok(has_room.then_some(reservation)),
            None => Err(Error::timeout("while the queue was full")),
        }
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        // It counts as running until the writes behind it have their task.
        let _waiter = self.queue.change(|waiting| waiting.cancel_reservation(self.first));
    }
}
