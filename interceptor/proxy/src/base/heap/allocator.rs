//! A global allocator that charges each large allocation to the sandbox whose task made it.

#![expect(unsafe_code, reason = "`GlobalAlloc` is an unsafe trait")]

use std::alloc::{GlobalAlloc, Layout};
use std::cell::Cell;
use std::hint::black_box;
use std::ptr;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

/// Most allocations are smaller, and their number is proportional to that of the larger ones.
const MIN_METERED_BYTES: usize = 256;
pub(super) const MAX_OWNERS: usize = 1 << 17;

/// Aligned so that two owners share no cache line.
#[repr(align(64))]
struct ByteCounter(AtomicUsize);

/// Indexed by owner. It is static because an allocation can outlive its sandbox.
static BYTE_COUNTERS: [ByteCounter; MAX_OWNERS] =
    [const { ByteCounter(AtomicUsize::new(0)) }; MAX_OWNERS];

thread_local! {
    static CURRENT_OWNER: Cell<HeapOwner> = const { Cell::new(HeapOwner::NONE) };
    /// The net bytes that this thread has allocated for owners since its lowest point or a reset.
    pub(super) static GROWTH_BYTES: Cell<usize> = const { Cell::new(0) };
}

/// Identifies the counter to which an allocation is charged.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct HeapOwner(pub(super) u32);

impl HeapOwner {
    /// The owner of memory that belongs to no sandbox. It is not counted.
    pub const NONE: Self = Self(0);

    pub(super) fn get_bytes(self) -> usize {
        BYTE_COUNTERS[self.0 as usize].0.load(Relaxed)
    }

    fn add_bytes(self, bytes: usize) {
        if self != Self::NONE {
            BYTE_COUNTERS[self.0 as usize].0.fetch_add(bytes, Relaxed);
            GROWTH_BYTES.set(GROWTH_BYTES.get().saturating_add(bytes));
        }
    }

    fn subtract_bytes(self, bytes: usize) {
        if self != Self::NONE {
            BYTE_COUNTERS[self.0 as usize].0.fetch_sub(bytes, Relaxed);
            GROWTH_BYTES.set(GROWTH_BYTES.get().saturating_sub(bytes));
        }
    }
}

/// Charges this thread's later allocations to `owner`.
pub fn set_owner(owner: HeapOwner) {
    CURRENT_OWNER.set(owner);
}

/// Returns the result of `function`, whose allocations are charged to `owner`.
pub fn run_as_owner<T>(owner: HeapOwner, function: impl FnOnce() -> T) -> T {
    struct OwnerGuard(HeapOwner);
    impl Drop for OwnerGuard {
        fn drop(&mut self) {
            set_owner(self.0);
        }
    }
    let _guard = OwnerGuard(CURRENT_OWNER.replace(owner));
    function()
}

/// Wraps the allocator `A`. A block of at least 256 bytes is followed by its [`HeapOwner`], so it
/// can be freed on any thread.
pub struct MeteredAllocator<A>(pub A);

/// Returns the layout of the inner allocation for `size` bytes, or `None` if it is too large.
#[inline]
fn extend_layout(size: usize, align: usize) -> Option<Layout> {
    let trailer_bytes = usize::from(size >= MIN_METERED_BYTES) * size_of::<HeapOwner>();
    Layout::from_size_align(size + trailer_bytes, align).ok()
}

/// Charges `block` to the current owner, and returns it.
///
/// # Safety
/// `block` must be null, or allocated with the layout that [`extend_layout`] returns for `size`.
#[inline]
unsafe fn charge_block(block: *mut u8, size: usize) -> *mut u8 {
    if size >= MIN_METERED_BYTES && !block.is_null() {
        let owner = CURRENT_OWNER.get();
        block.expose_provenance();
        // SAFETY: the extended layout has room for the trailer.
        unsafe { block.add(size).cast::<HeapOwner>().write_unaligned(owner) };
        owner.add_bytes(size);
    }
    block
}

/// Returns the owner of `block`.
///
/// # Safety
/// `block` must be live, and have been passed to [`charge_block`] with `size`.
#[inline]
unsafe fn read_owner(block: *mut u8, size: usize) -> HeapOwner {
    if size < MIN_METERED_BYTES {
        return HeapOwner::NONE;
    }
    // The caller's pointer covers only `size` bytes, so a read past them through it is undefined, and
    // the optimizer removes the code before it. `black_box` keeps it from deriving that pointer again.
    let trailer = ptr::with_exposed_provenance::<HeapOwner>(black_box(block.addr() + size));
    // SAFETY: `charge_block` has written the trailer, and exposed the provenance of the whole block.
    unsafe { trailer.read_unaligned() }
}

// SAFETY: each block comes from `A` with the caller's alignment and at least the caller's size, and
// is returned to `A` with the same extended layout. The counters neither allocate nor panic.
unsafe impl<A: GlobalAlloc> GlobalAlloc for MeteredAllocator<A> {
    #[inline]
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        let Some(extended) = extend_layout(layout.size(), layout.align()) else {
            return ptr::null_mut();
        };
        // SAFETY: `extended` is no smaller than `layout`, whose size is not zero.
        unsafe { charge_block(self.0.alloc(extended), layout.size()) }
    }

    #[inline]
    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        let Some(extended) = extend_layout(layout.size(), layout.align()) else {
            return ptr::null_mut();
        };
        // SAFETY: as in `alloc`.
        unsafe { charge_block(self.0.alloc_zeroed(extended), layout.size()) }
    }

    #[inline(never)]
    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        // SAFETY: this allocator returned `block` for `layout`, so extending that succeeds.
        unsafe {
            let extended = extend_layout(layout.size(), layout.align()).unwrap_unchecked();
            read_owner(block, layout.size()).subtract_bytes(layout.size());
            self.0.dealloc(block, extended);
        }
    }

    #[inline(never)]
    unsafe fn realloc(&self, block: *mut u8, layout: Layout, new_size: usize) -> *mut u8 {
        let Some(new_extended) = extend_layout(new_size, layout.align()) else {
            return ptr::null_mut();
        };
        // SAFETY: as in `dealloc`, and `new_extended` is a valid layout whose size is not zero.
        unsafe {
            let extended = extend_layout(layout.size(), layout.align()).unwrap_unchecked();
            let owner = read_owner(block, layout.size());
            let new_block = self.0.realloc(block, extended, new_extended.size());
            if !new_block.is_null() {
                owner.subtract_bytes(layout.size());
            }
            charge_block(new_block, new_size)
        }
    }
}

#[cfg(test)]
mod tests {
    use std::alloc::System;

    use super::*;

    #[global_allocator]
    static ALLOCATOR: MeteredAllocator<System> = MeteredAllocator(System);

    #[test]
    fn block_is_charged_to_its_owner_until_any_thread_frees_it() {
        let [first, second] = [1, 2].map(|offset| HeapOwner(MAX_OWNERS as u32 - offset));
        let mut block = run_as_owner(first, || vec![7_u8; MIN_METERED_BYTES - 1]);
        assert_eq!(first.get_bytes(), 0);
        run_as_owner(first, || block.reserve_exact(1));
        assert_eq!(first.get_bytes(), MIN_METERED_BYTES);
        run_as_owner(second, || block.reserve_exact(100_000 - block.len()));
        assert_eq!((first.get_bytes(), second.get_bytes()), (0, 100_000));
        run_as_owner(second, || block.shrink_to_fit());
        assert_eq!(second.get_bytes(), 0);
        assert_eq!(block, [7; MIN_METERED_BYTES - 1]);

        let zeroed = run_as_owner(first, || vec![0_u8; 4096]);
        assert_eq!((first.get_bytes(), &zeroed[..]), (4096, &[0; 4096][..]));
        std::thread::spawn(move || drop(zeroed)).join().unwrap();
        assert_eq!(first.get_bytes(), 0);
    }
}
