//! Hints about memory. They change speed only, and do nothing where they are not supported.

use std::collections::TryReserveError;

/// Starts loading the cache line at the start of `value`.
#[inline(always)]
pub fn prefetch<T>(value: &T) {
    let line = std::ptr::from_ref(value).cast::<i8>();
    #[cfg(all(target_arch = "x86_64", not(dripgate_portable)))]
    // SAFETY: SSE is part of x86_64, and a prefetch neither faults nor changes any value.
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T0 }>(line);
    }
    let _ = line;
}

/// A slice of `len` values, on huge pages if it can be. Every page is touched now, so that no
/// later access faults.
pub fn large_slice<T>(len: usize, make: impl FnMut() -> T) -> Result<Box<[T]>, TryReserveError> {
    let mut values = Vec::new();
    values.try_reserve_exact(len)?;
    #[cfg(all(target_os = "linux", not(dripgate_portable)))]
    advise_huge_pages(values.spare_capacity_mut());
    values.resize_with(len, make);
    Ok(values.into_boxed_slice())
}

/// Random access to tens of megabytes otherwise misses the TLB nearly every time.
#[cfg(all(target_os = "linux", not(dripgate_portable)))]
fn advise_huge_pages<T>(memory: &mut [std::mem::MaybeUninit<T>]) {
    const HUGE_PAGE: usize = 2 << 20;
    let start = memory.as_mut_ptr().cast::<u8>();
    let skip = start.addr().next_multiple_of(HUGE_PAGE) - start.addr();
    let len = size_of_val(memory).saturating_sub(skip) / HUGE_PAGE * HUGE_PAGE;
    if len > 0 {
        // SAFETY: the range lies inside `memory`, which we borrow exclusively, and this advice
        // changes neither its contents nor its protection. A refusal leaves ordinary pages.
        unsafe { libc::madvise(start.wrapping_add(skip).cast(), len, libc::MADV_HUGEPAGE) };
    }
}
