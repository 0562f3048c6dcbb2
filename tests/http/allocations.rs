//! What an admitted request allocates.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

use dripgate::http::{Charge, ClientIp, Gate, Verdict, per_client};
use dripgate::{Bucket, ManualClock};
use futures_util::FutureExt;
use http::Response;

use crate::support::*;

thread_local!(static ALLOCATIONS: Cell<usize> = const { Cell::new(0) });

struct Counting;

// SAFETY: every call goes to the system allocator unchanged.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: the caller's duties are the same.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: the caller's duties are the same.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

#[test]
fn a_known_client_passes_two_limits_with_no_allocation_and_no_runtime() {
    let gate = Gate::builder(frozen(every(10, 100)), per_client)
        .and(Bucket::with_clock(every(1, 9_999), ManualClock::new()), |_| Ok(Charge::to(())))
        .client_ip(ClientIp::x_forwarded_for().trust(BOB).unwrap())
        .build();
    let (request, ()) = from(BOB).header("x-forwarded-for", ALICE).body(()).unwrap().into_parts();
    let allocations = || {
        let mut response = Response::builder().header("server", "test").body(()).unwrap();
        let before = ALLOCATIONS.get();
        let Some(Verdict::Pass { fields, .. }) = gate.check(&request, None).now_or_never() else {
            panic!("not admitted at once")
        };
        fields.write(&mut response);
        assert_eq!(response.headers().len(), 4);
        ALLOCATIONS.get() - before
    };
    assert!(allocations() > 0, "a new key allocates");
    assert_eq!(allocations(), 0);
}
