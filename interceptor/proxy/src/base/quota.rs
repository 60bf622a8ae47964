//! Counting quotas, with reservations that are released on drop.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use super::refusal::{Reason, Refusal};

/// A shared counter of reserved units. Clones refer to the same counter.
#[derive(Clone, Default)]
pub struct Quota(Arc<AtomicUsize>);

/// An amount reserved from a [`Quota`] until this value is dropped.
#[must_use]
pub struct Reservation {
    quota: Quota,
    amount: usize,
}

impl Quota {
    /// Returns the total of all live reservations.
    pub fn used(&self) -> usize {
        self.0.load(Ordering::Relaxed)
    }

    /// Reserves `amount`, or returns `None` if the total would exceed `limit`. The limit is a
    /// parameter because a policy update can change it.
    pub fn try_reserve(&self, amount: usize, limit: usize) -> Option<Reservation> {
        let mut reservation = self.empty_reservation();
        reservation.grow_to(amount, limit).then_some(reservation)
    }

    /// Returns a reservation of zero units.
    pub fn empty_reservation(&self) -> Reservation {
        Reservation {
            quota: self.clone(),
            amount: 0,
        }
    }
}

impl Reservation {
    /// Increases the reservation to `amount`. Returns false, and changes nothing, if the quota's
    /// total would exceed `limit`.
    pub fn grow_to(&mut self, amount: usize, limit: usize) -> bool {
        let increase = amount.saturating_sub(self.amount);
        let add_within_limit =
            |used: usize| used.checked_add(increase).filter(|total| *total <= limit);
        let is_reserved = self
            .quota
            .0
            .fetch_update(Ordering::Relaxed, Ordering::Relaxed, add_within_limit)
            .is_ok();
        if is_reserved {
            self.amount += increase;
        }
        is_reserved
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.quota.0.fetch_sub(self.amount, Ordering::Relaxed);
    }
}

/// A sandbox's quota within the engine's. Clones refer to the same counters.
#[derive(Clone)]
pub struct NestedQuota {
    pub own: Quota,
    pub global: Quota,
    pub limits: NestedLimits,
}

/// The limits of a [`NestedQuota`].
#[derive(Clone, Copy)]
pub struct NestedLimits {
    pub own: usize,
    pub global: usize,
    /// While the sandbox uses no more than this, `global` does not apply to it.
    pub guaranteed: usize,
}

/// The limit of a [`NestedQuota`] that a reservation would exceed, with its value.
#[derive(Debug, PartialEq, Eq)]
pub enum ExceededLimit {
    Own(usize),
    Global(usize),
}

/// An amount reserved from both counters of a [`NestedQuota`] until this value is dropped.
#[must_use]
pub struct NestedReservation {
    own: Reservation,
    global: Reservation,
    limits: NestedLimits,
}

impl NestedQuota {
    /// Returns a reservation of zero units.
    pub fn into_reservation(self) -> NestedReservation {
        let [own, global] = [self.own, self.global].map(|quota| Reservation { quota, amount: 0 });
        NestedReservation {
            own,
            global,
            limits: self.limits,
        }
    }
}

impl NestedReservation {
    /// Increases the reservation to `amount`. On an error, nothing changes.
    pub fn grow_to(&mut self, amount: usize) -> Result<(), ExceededLimit> {
        self.grow_within(amount, self.limits)
    }

    fn grow_within(&mut self, amount: usize, limits: NestedLimits) -> Result<(), ExceededLimit> {
        if !self.own.grow_to(amount, limits.own) {
            return Err(ExceededLimit::Own(limits.own));
        }
        let global_limit = match self.own.quota.used() <= limits.guaranteed {
            true => usize::MAX,
            false => limits.global,
        };
        if !self.global.grow_to(amount, global_limit) {
            let increase = self.own.amount - self.global.amount;
            self.own.quota.0.fetch_sub(increase, Ordering::Relaxed);
            self.own.amount -= increase;
            return Err(ExceededLimit::Global(limits.global));
        }
        Ok(())
    }
}

/// A reservation of buffered bytes.
pub struct MemoryReservation(pub NestedReservation);

impl MemoryReservation {
    /// Increases the reservation to `bytes` for an optimization. Returns false if a quota would
    /// exceed half of its limit, so that required reservations can still succeed.
    pub fn try_grow_optional(&mut self, bytes: usize) -> bool {
        let limits = NestedLimits {
            own: self.0.limits.own / 2,
            global: self.0.limits.global / 2,
            guaranteed: 0,
        };
        self.0.grow_within(bytes, limits).is_ok()
    }

    /// Increases the reservation to `bytes`, or returns a refusal that names the exceeded limit.
    pub fn grow_to(&mut self, bytes: usize) -> Result<(), Refusal> {
        let (setting, limit) = match self.0.grow_to(bytes) {
            Ok(()) => return Ok(()),
            Err(ExceededLimit::Own(limit)) => ("limits.buffered_bytes", limit),
            Err(ExceededLimit::Global(limit)) => ("--max-buffered-bytes", limit),
        };
        let message = format!("buffering {bytes} bytes would exceed {setting} = {limit}");
        Err(Reason::LimitExceeded.with_message(message))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reservation_respects_limit_and_releases_on_drop() {
        let quota = Quota::default();
        let mut first = quota.try_reserve(6, 10).unwrap();
        assert!(quota.try_reserve(5, 10).is_none());
        assert!(!first.grow_to(11, 10));
        assert!(first.grow_to(10, 10));
        assert_eq!(quota.used(), 10);
        drop(first);
        assert_eq!(quota.used(), 0);
    }

    #[test]
    fn guaranteed_amount_is_exempt_from_global_limit() {
        let global = Quota::default();
        let [mut first, mut second] = [(); 2].map(|()| {
            let limits = NestedLimits {
                own: 10,
                global: 10,
                guaranteed: 3,
            };
            NestedQuota {
                own: Quota::default(),
                global: global.clone(),
                limits,
            }
            .into_reservation()
        });
        assert_eq!(first.grow_to(11), Err(ExceededLimit::Own(10)));
        assert_eq!(first.grow_to(10), Ok(()));
        assert_eq!(second.grow_to(4), Err(ExceededLimit::Global(10)));
        assert_eq!(second.grow_to(3), Ok(()));
        assert_eq!(global.used(), 13);
    }
}
